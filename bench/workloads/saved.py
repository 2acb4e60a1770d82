"""Saves a model as `save_pretrained` does, but with all its shards written at once."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

_SHARDS = 32
_WRITERS = 8


def save_weights(model: torch.nn.Module, folder: Path, stem: str) -> None:
    """Writes the shards STEM-N-of-M.safetensors and their index."""
    weights = model.state_dict()
    split = split_torch_state_dict_into_shards(
        weights,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=sum(weight.nbytes for weight in weights.values()) // _SHARDS,
    )

    def write(file: str) -> None:
        shard = {name: weights[name].cpu() for name in split.filename_to_tensors[file]}
        save_file(shard, folder / file, metadata={"format": "pt"})

    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write, split.filename_to_tensors))
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
