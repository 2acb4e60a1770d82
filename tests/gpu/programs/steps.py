"""The loop that the sample programs share. Like them, it knows nothing of forefetch."""

import hashlib
import json
import os
import time
from pathlib import Path

import numpy as np

STEPS = 12
WARM_UP_STEPS = 3
WIDTH = 4096


def _wait_for_turn():
    """Programs that run side by side take turns at the steps whose times count; see ../card.py."""
    if (path := os.environ.get("TURN_REQUEST")) and os.environ.get("RANK", "0") == "0":
        Path(path).touch()
        while Path(path).exists():
            time.sleep(0.02)


def run(step, footprint, count=STEPS):
    """Calls `step(index)`, which returns a NumPy array, and prints the results as JSON."""
    outputs, times = [], []
    for index in range(count):
        if index == WARM_UP_STEPS:
            _wait_for_turn()
        start = time.perf_counter()
        outputs.append(step(index))
        times.append(round((time.perf_counter() - start) * 1e3, 2))
    assert all(np.isfinite(output).all() and output.any() for output in outputs)
    results = [hashlib.sha256(output.tobytes()).hexdigest()[:12] for output in outputs]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"results": results, "steps_ms": times, "footprint": footprint()}))
