"""Reads from llama.cpp's log how much device memory it has allocated."""

import re

_BUFFER = re.compile(r"\bCUDA\d+ +(\w+) buffer size = +([\d.]+) MiB")


def device_bytes(log: str) -> int:
    """Of the weights, the KV cache and the compute buffer, which may be reserved anew.

    The few megabytes of the scratch pool are not logged, and so not counted.
    """
    buffers = [(kind, float(size)) for kind, size in _BUFFER.findall(log)]
    lasting = sum(size for kind, size in buffers if kind != "compute")
    return round((lasting + dict(buffers).get("compute", 0)) * 2**20)
