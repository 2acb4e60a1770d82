"""The link's sustained rate, for the floor, and the rate of pinning, for the bound on loading."""

import time

import torch

_COPY_BYTES = 1 << 30
_COPIES = 16
_ROUNDS = 4
_PINNINGS = 3


def _sustained(destination: torch.Tensor, source: torch.Tensor) -> float:
    """The best of a few rounds of copies queued back to back. A lone copy finds the link idle."""
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_COPIES - 1):
            destination.copy_(source, non_blocking=True)
        destination.copy_(source)  # Waits for them all.
        seconds.append(time.perf_counter() - start)
    return float(_COPIES * source.nbytes / min(seconds))


def _pinning(size: int, tiny: bool) -> float:
    """The best of a few allocations. All are kept, or PyTorch would reuse the first."""
    kept, seconds = [], []
    for _ in range(_PINNINGS):
        start = time.perf_counter()
        kept.append(torch.empty(size, dtype=torch.uint8, pin_memory=not tiny))
        seconds.append(time.perf_counter() - start)
    return size / min(seconds)


def rates(tiny: bool) -> dict[str, float]:
    """Bytes a second in each direction, between pinned memory and the card, and of pinning."""
    host = torch.empty(_COPY_BYTES >> (10 * tiny), dtype=torch.uint8, pin_memory=not tiny)
    card = torch.ones(len(host), dtype=torch.uint8, device="cpu" if tiny else "cuda")
    # This direction comes first, so that the other finds the link awake and every page written.
    to_host = _sustained(host, card)
    return {
        "link_bytes_per_second": _sustained(card, host),
        "link_to_host_bytes_per_second": to_host,
        "pin_bytes_per_second": _pinning(_COPY_BYTES >> (10 * tiny), tiny),
    }
