"""Weights of three types that the link limits are merged, copied, captured and rewritten."""

import models
import torch

PASSES = 8

model = models.blocks(64).requires_grad_(False)
for block, dtype in zip(model[1::2], [torch.float32, torch.float16] * 16, strict=True):
    block.to(dtype)
    block.register_forward_pre_hook(lambda _, inputs, dtype=dtype: inputs[0].to(dtype))
    block.register_forward_hook(lambda _, __, output: output.bfloat16())
torch.cuda.empty_cache()
torch.cuda.reset_peak_memory_stats()
weights = list(model.parameters())


def passes(x):
    return torch.cat([model(x + each).cpu() for each in range(PASSES)])


def captured(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model[::5](x)
    graph.replay()
    return output.cpu()


def step(index):
    x = models.activations(index, rows=1)
    if index == 3:
        for weight in weights:
            weight[7, 11] += 0.5
    if index == 5:
        weights[3].copy_(weights[20])
        return torch.cat([weight.cpu()[::64].float() for weight in weights[::3]])
    if index == 7:
        return captured(x)
    if index == 9:
        for _ in range(3):
            for weight in weights:
                weight.mul_(0.99)
    return passes(x)


models.run(step)
