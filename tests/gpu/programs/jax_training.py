"""JAX trains 0.8 GB of donated parameters with momentum, through scans, an FFT and a solve."""

import os
from functools import partial

# Tuning would let two runs differ. Products go to cuBLAS, which is fast without it.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"

import jax
import jax.numpy as jnp
import numpy as np
import steps

WIDTH = 2048
ROWS = 128
STACKS = 8
LAYERS_A_STACK = 6

(device,) = jax.devices("gpu")


@jax.jit
def random_stack(seed):
    size = (LAYERS_A_STACK, WIDTH, WIDTH)
    return jax.random.normal(jax.random.key(seed), size) / WIDTH**0.5


def layer(x, weight):
    return x + jnp.tanh(x @ weight) / 8, None


def loss_of(stacks, batch):
    x = jnp.abs(jnp.fft.fft(batch)) / WIDTH**0.5
    for stack in stacks:
        x, _ = jax.lax.scan(layer, x, stack)
    whitened = jnp.linalg.solve(x @ x.T / WIDTH + jnp.eye(ROWS), x)
    return jnp.mean((whitened - batch) ** 2)


@partial(jax.jit, donate_argnums=0)
def train(state, batch):
    stacks, velocities = state
    loss, gradients = jax.value_and_grad(loss_of)(stacks, batch)
    velocities = jax.tree.map(lambda old, new: 0.9 * old + new, velocities, gradients)
    stacks = jax.tree.map(lambda stack, velocity: stack - velocity, stacks, velocities)
    return (stacks, velocities), loss


def initial_state():
    stacks = [random_stack(seed) for seed in range(STACKS)]
    return stacks, jax.tree.map(jnp.zeros_like, stacks)


state = initial_state()


def step(index):
    """Gives the loss and a row of the first layer, which every gradient has passed to reach."""
    global state
    batch = np.random.default_rng(index).standard_normal((ROWS, WIDTH), dtype=np.float32)
    state, loss = train(state, batch)
    return np.append(np.asarray(state[0][0][0, 0]), np.asarray(loss))


steps.run(step, lambda: device.memory_stats()["peak_bytes_in_use"])
