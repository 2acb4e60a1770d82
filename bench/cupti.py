"""What CUPTI leaves behind by itself: the floor for a recording that has been stopped."""

import ctypes

import torch

_CONCURRENT_KERNEL = 10


def enable_and_disable() -> None:
    """Uses the CUPTI that PyTorch has loaded. No kernel may be launched meanwhile."""
    major = str(torch.version.cuda).partition(".")[0]
    cupti = ctypes.CDLL(f"libcupti.so.{major}")
    for call in (cupti.cuptiActivityEnable, cupti.cuptiActivityDisable):
        if status := call(_CONCURRENT_KERNEL):
            raise RuntimeError(f"{call.__name__} returned {status}")
