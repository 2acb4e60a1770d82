"""Forward passes through 1.6 GB of weights, which the argument says how to lay out."""

import contextlib
import sys

import models
import torch

BLOCKS = 48
BLOCK_BYTES = 32 << 20

layout = contextlib.nullcontext()
if sys.argv[1] == "half":  # diffusers' warm-up.
    torch.empty(BLOCKS * BLOCK_BYTES // 2, dtype=torch.uint8, device="cuda")
elif sys.argv[1] == "contiguous":
    import forefetch

    layout = forefetch.contiguous((BLOCKS + 2) * BLOCK_BYTES)

torch.set_grad_enabled(False)
with layout:
    model = models.blocks(BLOCKS)
models.run_carved(model, lambda index: model(models.activations(index)).float().sum(dim=0))
