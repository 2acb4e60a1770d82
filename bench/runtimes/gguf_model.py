"""Writes a Llama 3 of seeded random Q8_0 weights as a GGUF file."""

import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from bench.runtimes.llama_shape import FILE_NAME, HEAD, LLAMA, TINY, Shape, matrix_bytes

_DEVIATION = 0.02
_PERIOD_BLOCKS = 100_003
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_BLOCK_VALUES, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q8_0]


@dataclass
class _Tape:
    """Quantised normal noise. Each matrix is a window on it, so none takes time to make."""

    blocks: NDArray[np.uint8]

    @classmethod
    def holding(cls, most_bytes: int) -> "_Tape":
        size = (_PERIOD_BLOCKS, _BLOCK_VALUES)
        noise = np.random.default_rng(0).standard_normal(size, dtype=np.float32) * _DEVIATION
        period = gguf.quantize(noise, _Q8_0).reshape(-1)
        return cls(np.tile(period, most_bytes // period.size + 2))

    def matrix(self, name: str, rows: int, columns: int) -> NDArray[np.uint8]:
        start = zlib.crc32(name.encode()) % _PERIOD_BLOCKS * _BLOCK_BYTES
        return self.blocks[start : start + matrix_bytes(rows, columns)].reshape(rows, -1)


def _tensors(shape: Shape) -> dict[str, NDArray[Any]]:
    tape = _Tape.holding(matrix_bytes(max(shape.vocabulary, shape.feed_forward), shape.width))
    norm = np.ones(shape.width, dtype=np.float32)
    tensors: dict[str, NDArray[Any]] = {
        # Llama 3.1 slows its lowest frequencies eightfold.
        "rope_freqs": np.interp(np.arange(HEAD // 2), (28, 35), (1, 8)).astype(np.float32),
        "token_embd": tape.matrix("token_embd", shape.vocabulary, shape.width),
    }
    for layer in range(shape.layers):
        tensors |= {f"blk.{layer}.{name}": norm for name in ("attn_norm", "ffn_norm")}
        for kind, size in shape.layer_matrices.items():
            name = f"blk.{layer}.{kind}"
            tensors[name] = tape.matrix(name, *size)
    tensors["output_norm"] = norm
    tensors["output"] = tape.matrix("output", shape.vocabulary, shape.width)
    return tensors


def write(path: Path, shape: Shape) -> None:
    """The file has no tokenizer, so it is fed token numbers."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(131_072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.width // HEAD)
    writer.add_head_count_kv(shape.key_width // HEAD)
    writer.add_rope_dimension_count(HEAD)
    writer.add_rope_freq_base(500_000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    for name, tensor in _tensors(shape).items():
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=_Q8_0 if tensor.ndim == 2 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1], FILE_NAME), TINY if "--tiny" in sys.argv[2:] else LLAMA)
