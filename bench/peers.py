"""Other ways to run a model in less GPU memory.

Each of PEERS takes a model that is on the GPU and the bytes by which its footprint exceeds the
budget. Each of PLACERS takes an image pipeline in pageable host memory, and stands in for moving it
to the device.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from accelerate import cpu_offload_with_hook, dispatch_model
from diffusers.hooks import apply_group_offloading

from bench.workloads.job import weight_bytes


def _move_to_host(module: torch.nn.Module, *, pinned: bool) -> None:
    for parameter in module.parameters():
        pin = pinned and parameter.is_cuda
        host = torch.empty(parameter.shape, dtype=parameter.dtype, pin_memory=pin)
        parameter.data = host.copy_(parameter.data)


def accelerate(model: torch.nn.Module, overflow: int, *, pinned: bool) -> None:
    """A `device_map` that offloads as few layers as the budget allows.

    accelerate keeps offloaded weights in pageable memory; `pinned` pins them for it beforehand.
    """
    device = model.device.index if model.device.type == "cuda" else "cpu"
    layers = model.model.layers
    in_flight = max(weight.nbytes for weight in layers[0].parameters())
    kept = max(0, len(layers) - math.ceil((overflow + in_flight) / weight_bytes(layers[0])))
    device_map = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), device
    )
    device_map |= {f"model.layers.{i}": device if i < kept else "cpu" for i in range(len(layers))}
    _move_to_host(layers[kept:], pinned=pinned)
    dispatch_model(model, device_map, main_device=device, skip_keys="past_key_values")


def group_offload(model: torch.nn.Module, _overflow: int) -> None:
    """diffusers' fastest documented setting. It streams every weight, whatever the budget."""
    device = model.device
    streams = device.type == "cuda"
    _move_to_host(model, pinned=True)
    apply_group_offloading(
        model, device, offload_type="leaf_level", use_stream=streams, record_stream=streams
    )


def partial_group_offload(model: torch.nn.Module, overflow: int) -> None:
    """Group offloading of evenly spaced blocks, as few as the budget allows.

    diffusers has no setting for this, so the blocks that stay are hidden while it adds its hooks.
    """
    device = model.device
    blocks = model.blocks
    in_flight = 2
    count = min(len(blocks), math.ceil(overflow / weight_bytes(blocks[0])) + in_flight)
    chosen = torch.nn.ModuleList(blocks[(i + 1) * len(blocks) // count - 1] for i in range(count))
    _move_to_host(chosen, pinned=True)
    children, model._modules = model._modules, {"blocks": chosen}
    apply_group_offloading(
        model,
        device,
        offload_type="block_level",
        num_blocks_per_group=1,
        use_stream=device.type == "cuda",
    )
    model._modules = children


def offload_groups(pipeline: torch.nn.Module, device: str, *, level: str) -> None:
    """What a pipeline's `enable_group_offload` does with a stream, the small VAE excluded."""
    streams = device == "cuda"
    for model in (pipeline.text_encoder, pipeline.transformer):
        apply_group_offloading(
            model,
            torch.device(device),
            offload_type=level,
            num_blocks_per_group=1 if level == "block_level" else None,
            use_stream=streams,
            record_stream=streams,
        )
    pipeline.vae.to(device)


def offload_models(pipeline: torch.nn.Module, device: str) -> None:
    """What a pipeline's `enable_model_cpu_offload` does: each model displaces the one before."""
    hook = None
    for model in (pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        _, hook = cpu_offload_with_hook(model, torch.device(device, 0), prev_module_hook=hook)


PLACERS: dict[str, Callable[[torch.nn.Module, str], None]] = {
    "offload-leaf": partial(offload_groups, level="leaf_level"),
    "offload-block": partial(offload_groups, level="block_level"),
    "offload-model": offload_models,
}
PEERS: dict[str, Callable[[torch.nn.Module, int], None]] = {
    "accelerate": partial(accelerate, pinned=False),
    "accelerate-pinned": partial(accelerate, pinned=True),
    "group-offload": group_offload,
    "group-offload-partial": partial_group_offload,
}
