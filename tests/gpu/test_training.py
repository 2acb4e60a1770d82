"""The usual ways of training give a plain run's losses at 1.5 times their budget, and settle."""

from itertools import pairwise

import pytest

WAYS = ("fused", "foreach", "plain", "accumulation", "checkpointing", "lora")
LATE_STEPS = 4
MISSES_PER_PREFETCH = 0.1
COUNTS = ("launches", "prefetches", "misses", "drains", "resyncs", "plans")
MILLIONS = ("bytes_to_gpu", "bytes_to_host", "bytes_discarded", "stall_ns")


def by_step(output: dict) -> dict[str, list[int]]:
    """What each step added to each counter, its time, and the host memory held after it."""
    seen = output["counters"]
    series = {
        name: [after[name] - before[name] for before, after in pairwise(seen)]
        for name in COUNTS + MILLIONS
    }
    series["host_bytes"] = [each["host_bytes"] for each in seen[1:]]
    series["ms"] = list(map(round, output["steps_ms"]))
    return series


def show(series: dict[str, list[int]]) -> None:
    for name, values in series.items():
        large = name in (*MILLIONS, "host_bytes")
        cells = (f"{value // 10**6 if large else value:5}" for value in values)
        print(f"{name + (' / 1e6' if large else ''):22}", *cells)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_training_settles(gpu, way: str) -> None:
    resident = gpu.plain("programs/training.py", way, queued=True).output
    budget = int(resident["footprint"] / 1.5)
    result = gpu.run("programs/training.py", way, options=("--gpu-budget", budget), queued=True)
    series = by_step(result.output)
    print(f"{way}: a footprint of {resident['footprint'] / 1e9:.2f} GB")
    show(series | {"resident ms": list(map(round, resident["steps_ms"]))})

    assert result.output["results"] == resident["results"]
    assert result.summary["engine"] == "pinned"
    assert result.summary["peak_device_bytes"] <= budget
    assert result.summary["peak_host_bytes"] > resident["footprint"] / 10
    late = {name: values[-LATE_STEPS:] for name, values in series.items()}
    assert all(late["prefetches"])
    assert not any(late["drains"])
    assert sum(late["misses"]) <= MISSES_PER_PREFETCH * sum(late["prefetches"])
    assert max(late["host_bytes"]) <= max(series["host_bytes"][:-LATE_STEPS])
