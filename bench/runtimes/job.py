"""What a workload without PyTorch is told, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from bench.traffic import Traffic


@dataclass
class Job:
    """One run of a workload."""

    steps: int
    on_loaded: Callable[[], None]  # Called with the device idle, before the first step.
    on_step: Callable[[NDArray[Any]], None]  # Called with each step's output, which it keeps.
    tiny: bool = False  # Shrinks the model to run on a CPU, for checking the harness.
    folder: Path = Path()  # Holds the saved model of a workload that loads one.
    # For a peer: the device memory that it may use, and how much more the whole model needs.
    budget: int | None = None
    overflow: int = 0


@dataclass
class Report:
    peak_live_bytes: int  # The footprint.
    peak_reserved_bytes: int  # What the runtime's allocator took from the driver.
    traffic: Traffic
    details: dict[str, object] = field(default_factory=dict)  # Kept in the result as they are.
