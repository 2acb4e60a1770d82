"""A Q8_0 Llama in llama.cpp. Given a budget, it splits the layers as -ngl does."""

import math
from contextlib import closing

import llama_cpp
import numpy as np

from bench.runtimes.job import Job, Report
from bench.runtimes.llama_model import Model, physical_cores
from bench.runtimes.llama_shape import FILE_NAME, LLAMA, TINY, Shape, matrix_bytes
from bench.traffic import Traffic

_PROMPT_TOKENS = 1024
_SHORT_PROMPT_TOKENS = 16
_DEFAULT_CONTEXT = 512


def _shape(job: Job) -> Shape:
    return TINY if job.tiny else LLAMA


def _random_tokens(job: Job, count: int, seed: int) -> list[int]:
    return list(map(int, np.random.default_rng(seed).integers(_shape(job).vocabulary, size=count)))


def _load(job: Job, context: int) -> tuple[Model, int]:
    """The model, warmed up, and its -ngl. A split's larger compute buffer may cost it a layer."""
    for layers in range(_shape(job).most_gpu_layers(job.overflow, context), -1, -1):
        model = Model(job.folder / FILE_NAME, context=context, gpu_layers=layers)
        if not (model.device_bytes or job.tiny):
            raise RuntimeError("llama.cpp used no GPU; build llama-cpp-python with -DGGML_CUDA=ON")
        if job.budget is None or model.device_bytes <= job.budget:
            model.warm_up()
            return model, layers
        model.close()
    raise RuntimeError(f"no split fits in {job.budget} bytes")


def _report(model: Model, gpu_layers: int, traffic: Traffic) -> Report:
    details = {
        "runtime": f"llama-cpp-python {llama_cpp.__version__}",
        "gpu_layers": gpu_layers,
        "threads": physical_cores(),
    }
    return Report(model.device_bytes, model.device_bytes, traffic, details)


def prompt(job: Job) -> Report:
    """A step reads a new prompt of 1,024 tokens."""
    prompts = [_random_tokens(job, _PROMPT_TOKENS, seed) for seed in range(job.steps)]
    model, gpu_layers = _load(job, _PROMPT_TOKENS)
    with closing(model):
        job.on_loaded()
        for tokens in prompts:
            model.forget()
            job.on_step(model.evaluate(tokens))
        # Each micro-batch reads every layer, and only the last reads the output head.
        passes = math.ceil(_PROMPT_TOKENS / model.micro_batch)
        head = matrix_bytes(_shape(job).vocabulary, _shape(job).width)
        traffic = Traffic(passes=passes, sparse_bytes=head, sparse_fraction=1 / passes)
        return _report(model, gpu_layers, traffic)


def token(job: Job) -> Report:
    """Replies greedily to a short prompt. A step is a token."""
    tokens = _random_tokens(job, _SHORT_PROMPT_TOKENS, seed=0)
    model, gpu_layers = _load(job, max(_DEFAULT_CONTEXT, len(tokens) + job.steps))
    with closing(model):
        job.on_loaded()
        for _ in range(job.steps):
            logits = model.evaluate(tokens)
            job.on_step(logits)
            tokens = [int(logits.argmax())]
        return _report(model, gpu_layers, Traffic())
