"""Two CUDA graphs that share a pool replay 1.6 GB of weights, with a side stream and copies."""

import models
import torch

torch.set_grad_enabled(False)
model = models.blocks(48)
trunk, left, right, tail = model[:12], model[12:22], model[22:32], model[32:]
source = models.activations(0)
middle = torch.empty_like(source)
sums = torch.empty(source.shape[1], dtype=torch.float32, pin_memory=True)
side = torch.cuda.Stream()


def first():
    """Forks after the trunk, and joins before it copies its result."""
    x = trunk(source)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        beside = right(x.clone())
    own = left(x)
    torch.cuda.current_stream().wait_stream(side)
    middle.copy_(own + beside)


def second():
    sums.copy_(tail(middle.clone()).float().sum(dim=0), non_blocking=True)


capturing = torch.cuda.Stream()
capturing.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(capturing):
    first()
    second()
torch.cuda.synchronize()

graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
with torch.cuda.graph(graphs[0], stream=capturing):
    first()
with torch.cuda.graph(graphs[1], stream=capturing, pool=graphs[0].pool()):
    second()


def step(index):
    source.copy_(models.activations(index))
    for graph in graphs:
        graph.replay()
    torch.cuda.current_stream().synchronize()
    return sums.clone()


models.run(step)
