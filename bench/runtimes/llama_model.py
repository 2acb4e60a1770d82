"""A model in llama.cpp with the library's default settings, through llama-cpp-python's bindings."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from bench.runtimes.llama_log import device_bytes

ALL_LAYERS = -1
_WARM_UP_TOKENS = (1, 2)  # Its tools evaluate the tokens that begin and end a text.
_log: list[str] = []


def _keep_message(_level: int, text: bytes, _user_data: object) -> None:
    _log.append(text.decode(errors="replace"))
    sys.stderr.write(_log[-1])


_LOG_CALLBACK = llama_cpp.llama_log_callback(_keep_message)


def physical_cores() -> int:
    """The number of threads that llama.cpp's tools choose."""
    files = [
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")
        for cpu in os.sched_getaffinity(0)
    ]
    return len({file.read_text() if file.exists() else file for file in files})


class Model:
    """Holds one sequence of up to `context` tokens. Only one may be open at a time."""

    def __init__(self, path: Path, *, context: int, gpu_layers: int = ALL_LAYERS) -> None:
        _log.clear()
        llama_cpp.llama_log_set(_LOG_CALLBACK, None)
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = gpu_layers
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = context
        settings.n_threads = settings.n_threads_batch = physical_cores()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context of {context} tokens")
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._logits = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self.micro_batch: int = llama_cpp.llama_n_ubatch(self._context)

    @property
    def device_bytes(self) -> int:
        return device_bytes("".join(_log))

    def warm_up(self) -> None:
        """What llama.cpp's tools do after loading."""
        self.evaluate(_WARM_UP_TOKENS)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        llama_cpp.llama_synchronize(self._context)

    def forget(self) -> None:
        """Starts a new sequence, and leaves the cache's bytes as they are."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def evaluate(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends tokens to the sequence, and returns the last one's logits."""
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.array(np.ctypeslib.as_array(logits, (self._logits,)), dtype=np.float32)

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
        # The library may log as the process exits, when Python can no longer be called.
        llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), None)
