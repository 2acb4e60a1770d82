"""A Llama-like decoder in plain JAX."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.runtimes.job import Job, Report
from bench.traffic import Traffic

_HEAD = 128
_QUERIES_A_KEY = 4
_DEVIATION = 0.02
_PERIOD = 1_000_003

_Parameters = dict[str, Any]


def _load(width: int, feed_forward: int, layers: int, vocabulary: int) -> _Parameters:
    """Uploads arrays one by one, as from a checkpoint. They are windows on one random tape."""
    noise = np.random.default_rng(0).standard_normal(_PERIOD, dtype=np.float32) * _DEVIATION
    largest = width * max(feed_forward, vocabulary)
    tape = np.tile(noise.astype(jnp.bfloat16), largest // _PERIOD + 2)

    def matrix(name: str, rows: int, columns: int) -> jax.Array:
        start = zlib.crc32(name.encode()) % _PERIOD
        return jax.device_put(tape[start : start + rows * columns].reshape(rows, columns))

    def scale() -> jax.Array:
        return jax.device_put(np.ones(width, dtype=jnp.bfloat16))

    sizes = {
        "query": (width, width),
        "key": (width, width // _QUERIES_A_KEY),
        "value": (width, width // _QUERIES_A_KEY),
        "output": (width, width),
        "gate": (width, feed_forward),
        "up": (width, feed_forward),
        "down": (feed_forward, width),
    }
    return {
        "embedding": matrix("embedding", vocabulary, width),
        "layers": [
            {name: matrix(f"{layer}.{name}", *size) for name, size in sizes.items()}
            | {"attention_norm": scale(), "feed_forward_norm": scale()}
            for layer in range(layers)
        ],
        "norm": scale(),
        "head": matrix("head", width, vocabulary),
    }


def _normalize(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(wide * wide, axis=-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * scale


def _rotate(heads: jax.Array) -> jax.Array:
    frequencies = 500_000.0 ** (-jnp.arange(0, _HEAD, 2) / _HEAD)
    angles = jnp.arange(len(heads))[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    low, high = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(heads.dtype)


def _layer(layer: _Parameters, x: jax.Array) -> jax.Array:
    y = _normalize(x, layer["attention_norm"])
    query, key, value = (
        (y @ layer[name]).reshape(len(x), -1, _HEAD) for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
    x = x + attended.reshape(x.shape) @ layer["output"]
    y = _normalize(x, layer["feed_forward_norm"])
    return x + (jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"])) @ layer["down"]


def _last_logits(parameters: _Parameters, tokens: jax.Array) -> jax.Array:
    x = parameters["embedding"][tokens]
    for layer in parameters["layers"]:
        x = _layer(layer, x)
    return (_normalize(x[-1:], parameters["norm"]) @ parameters["head"]).astype(jnp.float32)


def forward(job: Job) -> Report:
    """Eleven layers of an 8B Llama, 5.3 GB with their embeddings, read 2,048 tokens."""
    device = jax.devices()[0]
    if device.platform != "gpu" and not job.tiny:
        raise RuntimeError("JAX found no GPU; install it with its CUDA plugin")
    width, feed_forward, layers, vocabulary, count = (
        (512, 64, 2, 512, 16) if job.tiny else (4096, 14_336, 11, 32_000, 2048)
    )
    parameters = jax.block_until_ready(_load(width, feed_forward, layers, vocabulary))
    prompt = np.random.default_rng(0).integers(vocabulary, size=count, dtype=np.int32)
    tokens = jax.device_put(prompt)
    compiled = jax.jit(_last_logits).lower(parameters, tokens).compile()
    job.on_loaded()
    for _ in range(job.steps):
        job.on_step(np.array(compiled(parameters, tokens)))
    memory = device.memory_stats() or {}
    live = 0 if job.tiny else memory["peak_bytes_in_use"]
    row_bytes = parameters["embedding"].nbytes // vocabulary
    return Report(
        peak_live_bytes=live,
        peak_reserved_bytes=memory.get("peak_pool_bytes") or memory.get("bytes_limit", live),
        traffic=Traffic(unread_bytes=(vocabulary - len(np.unique(prompt))) * row_bytes),
        details={"runtime": f"JAX {jax.__version__}"},
    )
