"""Measures how small trained weights pack, in their own type and converted to others.

It needs no GPU: the codec runs on simgpu. It writes the table in docs/packing.md.
"""

import argparse
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

from bench.build import add_build_option
from bench.markdown import DOCS, fill, table

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
_GROUP = 32

_Array = NDArray[Any]


def _scaled(weights: _Array, highest: float) -> _Array:
    """Each group of values spans the type's range. The scales are left out."""
    groups = weights.astype(np.float32).reshape(-1, _GROUP)
    return np.asarray(groups * highest / np.abs(groups).max(axis=1, keepdims=True).clip(1e-30))


def _nibbles(weights: _Array) -> _Array:
    values = (_scaled(weights, 7).round() + 8).astype(np.uint8).ravel()
    return np.asarray(values[::2] | values[1::2] << 4)


_FORMATS: dict[str, Callable[[_Array], _Array]] = {
    "bf16": lambda weights: weights.astype(ml_dtypes.bfloat16),
    "fp32": lambda weights: weights.astype(np.float32),
    "fp16": lambda weights: weights.astype(np.float16),
    "fp8": lambda weights: _scaled(weights, 448).astype(ml_dtypes.float8_e4m3fn),
    "int8": lambda weights: _scaled(weights, 127).round().astype(np.int8),
    "int4": _nibbles,
}


def _share(build: Path, data: bytes) -> str:
    reply = subprocess.run(
        [build / "sim/codec-check", "--size", "1"],
        input=data,
        env=os.environ | {"LD_LIBRARY_PATH": str(build / "sim")},
        stdout=subprocess.PIPE,
        check=True,
    )
    raw, stored = map(int, reply.stdout.split())
    return f"{stored / raw:.1%}" if stored < raw else "stays raw"


def _row(build: Path, model: str) -> list[str]:
    tensors = load_file(hf_hub_download(model, "model.safetensors"))
    # GPT-2's file also holds attention masks, which are no weights.
    weights = [each for name, each in tensors.items() if not name.endswith(".attn.bias")]
    shares = (
        _share(build, b"".join(convert(each).tobytes() for each in weights))
        for convert in _FORMATS.values()
    )
    return [model, weights[0].dtype.name, *shares]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.packed_size", description=__doc__)
    add_build_option(parser)
    build = parser.parse_args().build
    text = table(["Model", "Stored as", *_FORMATS], [_row(build, model) for model in _MODELS])
    fill(DOCS / "packing.md", {"sizes": text})
    print(text)


if __name__ == "__main__":
    main()
