"""JAX multiplies through 1.6 GB of matrices."""

import os

# Tuning would let two runs differ.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import jax
import numpy as np
import steps
from steps import WIDTH

(device,) = jax.devices("gpu")
noise = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), dtype=np.float32) / WIDTH**0.5
weights = [jax.device_put(noise * (1 + layer / 64), device) for layer in range(24)]
layer = jax.jit(lambda x, weight: jax.numpy.tanh(x @ weight))


def step(index):
    x = jax.device_put(noise[index : index + 256], device)
    for weight in weights:
        x = layer(x, weight)
    return np.asarray(x)


steps.run(step, lambda: device.memory_stats()["peak_bytes_in_use"])
