"""For programs that write figures with tests/programs/measures.h."""

import re

# simgpu is as old as the headers that built it, and managed memory has discards from CUDA 13 on.
CAN_DISCARD = {"SIMGPU_DRIVER_VERSION": 13000}


def measures(result):
    found = re.findall(r"^measure (\w+) (\d+)$", result.stderr, re.MULTILINE)
    return {name: int(value) for name, value in found}


def assert_streams(result, most_bytes):
    """A steady step is prefetched, and no more than `most_bytes` of it come over the link."""
    step = measures(result)
    assert result.summary["replay"], step
    assert step["prefetches"] > 0, step
    assert step["streamed"] > 0, step
    assert 0 < step["to_gpu"] + step["far"] <= most_bytes, step
