"""Runs one case of a runtime other than PyTorch, in a process that has not imported PyTorch."""

import dataclasses
import hashlib
import pkgutil
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from bench.events import Events
from bench.runtimes.job import Job


def measure(request: dict[str, Any], file: TextIO) -> None:
    """Runs the request's program, which is named as MODULE:FUNCTION."""
    program = pkgutil.resolve_name(request["program"])
    events = Events(file, request.get("library"))
    outputs: list[NDArray[Any]] = []

    def on_step(output: NDArray[Any]) -> None:
        outputs.append(output)
        events.emit("step", stats=events.stats())

    job = Job(
        steps=request["steps"],
        on_loaded=lambda: events.emit("loaded", stats=events.stats()),
        on_step=on_step,
        tiny=request["tiny"],
        folder=Path(request.get("folder", "")),
    )
    if request.get("peer"):
        job.budget, job.overflow = request["budget"], request["overflow"]
    events.emit("started")
    report = program(job)
    events.emit(
        "done",
        hashes=[hashlib.sha256(output.tobytes()).hexdigest()[:12] for output in outputs],
        finite=all(np.isfinite(output).all() for output in outputs),
        **dataclasses.asdict(report),
    )
