"""Language models that run as CUDA graphs. Warming up and compiling count as loading."""

import itertools

import torch
from transformers import AttentionInterface, CompileConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from bench.workloads.capture import captured
from bench.workloads.job import Job, random_model
from bench.workloads.language import llama_8b, random_tokens, unread_embedding_bytes

# The prompt's token, then one each to compile, to record the graph and to replay it.
_WARM_UP_TOKENS = 4


def _replays(job: Job, token_count: int) -> None:
    model = random_model(lambda: llama_8b(job), job.device)
    # During a capture, transformers would build a dense mask and so choose slower kernels. It
    # builds none for an attention function that is registered without one.
    AttentionInterface.register("causal", sdpa_attention_forward)
    model.set_attn_implementation("causal")
    tokens = random_tokens(job, model, token_count)
    job.traffic.unread_bytes = unread_embedding_bytes(model, tokens)
    with torch.no_grad():
        forward = captured(lambda ids: model(ids, use_cache=False, logits_to_keep=1).logits, tokens)
        job.on_loaded(model)
        for _ in range(job.steps):
            job.finish_step(forward(tokens))


def captured_prefill(job: Job) -> None:
    """`prefill`, captured. A step is a replay."""
    _replays(job, 4096)


def captured_short_pass(job: Job) -> None:
    """The same over 16 tokens: a replay so short that any cost of launching it shows."""
    _replays(job, 16)


def compiled_decode(job: Job) -> None:
    """`decode`, with a static cache and torch.compile. A step is a token.

    Every process uses Inductor's usual cache folder, so only the first compiles kernels.
    """
    from torch._inductor import config as inductor

    # Kernels chosen by timing could differ between runs.
    inductor.deterministic = True
    inductor.triton.autotune_pointwise = False
    inductor.compile_threads = 1  # A pool of compilers would still be starting during the steps.
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in `decode`.
    model = random_model(lambda: llama_8b(job), job.device)
    prompt = random_tokens(job, model, 16)
    job.traffic.unread_bytes = unread_embedding_bytes(model, prompt[:, :1])
    counter = itertools.count(1)

    def observe(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (made := next(counter)) == _WARM_UP_TOKENS:
            job.on_loaded(model)
        elif made > _WARM_UP_TOKENS:
            job.finish_step(scores)
        return scores

    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_WARM_UP_TOKENS + job.steps,
        do_sample=False,
        logits_processor=[observe],
        cache_implementation="static",
        compile_config=CompileConfig(mode="reduce-overhead"),
    )
