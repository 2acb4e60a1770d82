"""A model whose weights cannot be packed."""

import torch

from bench.workloads.job import Job

_ROWS = 32
_FOLDS = 7


def multiply(job: Job) -> None:
    """Each layer is an integer product with a matrix of uniformly random bytes."""
    width, layers = (64, 4) if job.tiny else (4096, 96)
    generator = torch.Generator(job.device).manual_seed(0)

    def draw(rows: int) -> torch.Tensor:
        empty = torch.empty((rows, width), dtype=torch.int8, device=job.device)
        return empty.random_(-128, 128, generator=generator)

    weights = [draw(_FOLDS * width) for _ in range(layers)]
    values = draw(_ROWS)
    job.on_loaded(torch.nn.Module())
    for _ in range(job.steps):
        for weight in weights:
            products = torch._int_mm(values, weight.t())
            values = (products.view(_ROWS, _FOLDS, width).sum(1) >> 8).to(torch.int8)
        job.finish_step(values)
