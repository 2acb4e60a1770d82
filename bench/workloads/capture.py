"""Turns a function into a CUDA graph, in the way that PyTorch's documentation gives."""

from collections.abc import Callable

import torch

_WARM_UP_CALLS = 3


def captured(
    function: Callable[..., torch.Tensor], *examples: torch.Tensor
) -> Callable[..., torch.Tensor]:
    """Each call copies its arguments in and replays. Its result holds until the next call.

    A function of tensors on the CPU is returned as it is.
    """
    if not examples[0].is_cuda:
        return function
    inputs = [example.clone() for example in examples]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_CALLS):
            function(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function(*inputs)

    def replay(*arguments: torch.Tensor) -> torch.Tensor:
        for static, argument in zip(inputs, arguments, strict=True):
            static.copy_(argument)
        graph.replay()
        return output

    return replay
