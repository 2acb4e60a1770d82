"""What a workload says about its reads, from which its floor follows."""

from dataclasses import dataclass


@dataclass
class Traffic:
    """How a step's reads differ from "the whole footprint, once"."""

    unread_bytes: int = 0  # Never read, such as most rows of an embedding.
    sparse_bytes: int = 0  # Of which a step reads `sparse_fraction`, a different part each time.
    sparse_fraction: float = 1.0
    shared_bytes: int = 0  # Weights that this run saved by reusing layers.
    passes: int = 1  # How often a step reads the model.
    varying_bytes: int = 0  # Needed by the largest step, but not by every one.
    held_bytes: int = 0  # The step's weights and cache, where they stand in for the footprint.
