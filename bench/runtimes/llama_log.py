"""Reads from llama.cpp's log how much device memory it has allocated."""

import re

_BUFFER = re.compile(r"\b(CUDA\d+) +(\w+) buffer size = +([\d.]+) MiB")


def device_bytes(log: str) -> int:
    """Of the weights, the KV cache and the compute buffer, each as last reported.

    The few megabytes of the scratch pool are not logged, and so not counted.
    """
    buffers = {(device, kind): float(size) for device, kind, size in _BUFFER.findall(log)}
    return round(sum(buffers.values()) * 2**20)
