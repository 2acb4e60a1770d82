"""The dimensions of the models that llama.cpp runs, and the bytes that follow from them."""

import math
from dataclasses import dataclass

FILE_NAME = "llama-q8_0.gguf"
HEAD = 128
_QUERIES_A_KEY = 4
_CACHE_VALUE_BYTES = 2


def matrix_bytes(rows: int, columns: int) -> int:
    """Q8_0 keeps 32 values and their scale in 34 bytes."""
    return rows * columns // 32 * 34


@dataclass(frozen=True)
class Shape:
    width: int
    feed_forward: int
    layers: int
    vocabulary: int

    @property
    def key_width(self) -> int:
        return self.width // _QUERIES_A_KEY

    @property
    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """Rows and columns, by the name that GGUF gives each."""
        return {
            "attn_q": (self.width, self.width),
            "attn_k": (self.key_width, self.width),
            "attn_v": (self.key_width, self.width),
            "attn_output": (self.width, self.width),
            "ffn_gate": (self.feed_forward, self.width),
            "ffn_up": (self.feed_forward, self.width),
            "ffn_down": (self.width, self.feed_forward),
        }

    def most_gpu_layers(self, overflow: int, context: int) -> int:
        """The highest -ngl that frees `overflow` bytes of weights and KV cache.

        llama.cpp counts the output head as a layer, and it is the last to leave the GPU.
        """
        weights = sum(matrix_bytes(*size) for size in self.layer_matrices.values())
        cache = 2 * context * self.key_width * _CACHE_VALUE_BYTES
        return max(0, self.layers + 1 - math.ceil(overflow / (weights + cache)))


# Llama 3 8B with 24 of its 32 layers: 6.1 GB for the GPU, and an embedding of 0.6 GB.
LLAMA = Shape(width=4096, feed_forward=14_336, layers=24, vocabulary=128_256)
TINY = Shape(width=512, feed_forward=256, layers=4, vocabulary=512)
