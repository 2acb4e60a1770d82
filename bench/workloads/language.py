"""Language models from transformers."""

import os
from dataclasses import replace
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
)

from bench.traffic import Traffic
from bench.workloads.job import Job, random_host_model, random_model, weight_bytes
from bench.workloads.saved import save_weights

_BEYOND_CARD_BYTES = 20 * 10**9
_DISTINCT_LAYERS = 7
_FIRST_PROMPT_TOKENS = 116
_PROMPT_GROWTH = 20
_REPLY_TOKENS = 2
_CHAT_PROMPT_TOKENS = (400, 900, 1700, 2600)
_CHAT_REPLY_TOKENS = 8


def shape(
    job: Job, *, width: int, feed_forward: int, layers: int, vocabulary: int = 128_256
) -> dict[str, Any]:
    """Configuration of a Llama-like decoder with heads of 128 and no end-of-text token."""
    if job.tiny:
        width, feed_forward, layers, vocabulary = 256, 64, min(layers, 9), 512
    return {
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": min(8, width // 128),
        "vocab_size": vocabulary,
        "max_position_embeddings": 16_384,
        "eos_token_id": None,
    }


def random_tokens(job: Job, model: torch.nn.Module, count: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    size = (1, min(count, 16) if job.tiny else count)
    return torch.randint(model.config.vocab_size, size, generator=generator).to(job.device)


def unread_embedding_bytes(model: torch.nn.Module, tokens: torch.Tensor) -> int:
    table = model.get_input_embeddings().weight
    return int((len(table) - len(tokens.cpu().unique())) * table[0].nbytes)


def llama_8b(job: Job) -> torch.nn.Module:
    return LlamaForCausalLM(LlamaConfig(**shape(job, width=4096, feed_forward=14_336, layers=32)))


def _forward_passes(job: Job, model: torch.nn.Module, token_count: int) -> None:
    tokens = random_tokens(job, model, token_count)
    job.traffic.unread_bytes = unread_embedding_bytes(model, tokens)
    job.on_loaded(model)
    with torch.no_grad():
        for _ in range(job.steps):
            job.finish_step(model(tokens, use_cache=False, logits_to_keep=1).logits)


def _reply(
    job: Job, model: torch.nn.Module, prompt: torch.Tensor, steps: int, **settings: object
) -> torch.Tensor:
    """Returns the prompt with `steps` more tokens. A step is a token."""
    # cuDNN's attention builds a plan for each new length, which would outweigh a token's work.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def observe(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        job.finish_step(scores)
        return scores

    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        do_sample=False,
        logits_processor=[observe],
        **settings,
    )


def _generate(job: Job, model: torch.nn.Module) -> None:
    prompt = random_tokens(job, model, 16)
    job.traffic.unread_bytes = unread_embedding_bytes(model, prompt[:, :1])
    job.on_loaded(model)
    _reply(job, model, prompt, job.steps)


def _reply_traffic(
    model: torch.nn.Module, new_tokens: torch.Tensor, length: int, steps: int
) -> list[Traffic]:
    """Of each step of a reply to `length` tokens, of which the cache lacks `new_tokens`."""
    config, weights = model.config, weight_bytes(model)
    head = config.hidden_size // config.num_attention_heads
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * head
    return [
        Traffic(
            held_bytes=weights + (length + step) * values * model.dtype.itemsize,
            unread_bytes=unread_embedding_bytes(model, new_tokens[:, :1] if step else new_tokens),
        )
        for step in range(steps)
    ]


def prefill(job: Job) -> None:
    """An 8B Llama reads 4,096 tokens."""
    _forward_passes(job, random_model(lambda: llama_8b(job), job.device), 4096)


def long_prefill(job: Job) -> None:
    """An 8B Llama, built on the CPU and moved to the GPU, reads 16,384 tokens."""
    _forward_passes(job, random_host_model(lambda: llama_8b(job)).to(job.device), 16_384)


def decode(job: Job) -> None:
    """An 8B Llama generates with a KV cache. A step is a token."""
    _generate(job, random_model(lambda: llama_8b(job), job.device))


def chat(job: Job) -> None:
    """An 8B Llama answers ever longer messages, and keeps its KV cache. A step is a token."""
    model = random_model(lambda: llama_8b(job), job.device)
    turns, length = [], 0
    for turn, first in enumerate(range(0, job.steps, _CHAT_REPLY_TOKENS)):
        count = _CHAT_PROMPT_TOKENS[turn % len(_CHAT_PROMPT_TOKENS)]
        message = random_tokens(job, model, count, seed=turn)
        steps = min(_CHAT_REPLY_TOKENS, job.steps - first)
        turns.append((message, steps))
        job.first_tokens.append(first)
        job.step_traffic += _reply_traffic(model, message, length + message.shape[1], steps)
        length += message.shape[1] + steps
    job.on_loaded(model)
    cache = DynamicCache(config=model.config)
    history: list[torch.Tensor] = []
    for message, steps in turns:
        prompt = torch.cat([*history, message], dim=1)
        history = [_reply(job, model, prompt, steps, past_key_values=cache)]


def save_llama(job: Job) -> None:
    """Saves the model of `prefill` and `decode`."""
    model = random_model(lambda: llama_8b(job), job.device)
    model.config.save_pretrained(job.folder)
    save_weights(model, job.folder, "model")


def _saved_llama(job: Job) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(
        job.folder, dtype=torch.bfloat16, device_map=job.device
    )


def pretrained_prefill(job: Job) -> None:
    """`prefill`, with the model loaded from files by `device_map`."""
    _forward_passes(job, _saved_llama(job), 4096)


def pretrained_decode(job: Job) -> None:
    """`decode`, with the model loaded from files by `device_map`."""
    _generate(job, _saved_llama(job))


def requests(job: Job) -> None:
    """A 3B Llama answers ever longer prompts, the 200th of 4,096 tokens. A step is a request."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in _reply.
    config = LlamaConfig(**shape(job, width=3072, feed_forward=8192, layers=28))
    model = random_model(lambda: LlamaForCausalLM(config), job.device)
    job.on_loaded(model)
    for index in range(job.steps):
        prompt = random_tokens(job, model, _FIRST_PROMPT_TOKENS + index * _PROMPT_GROWTH, index)
        logits = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=_REPLY_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        job.finish_step(torch.cat(logits))
    job.traffic.passes = _REPLY_TOKENS
    job.traffic.unread_bytes = model.get_input_embeddings().weight.nbytes
    if not job.tiny:
        job.traffic.varying_bytes = torch.cuda.max_memory_allocated() - weight_bytes(model)


def mixture_of_experts(job: Job) -> None:
    """A 10 GB decoder that routes each token to 4 of 64 experts reads 4,096 tokens, and replies."""
    config = MixtralConfig(
        **shape(job, width=2048, feed_forward=1024, layers=12, vocabulary=32_000),
        num_local_experts=64,
        num_experts_per_tok=4,
    )
    model = random_model(lambda: MixtralForCausalLM(config), job.device)
    prompt = random_tokens(job, model, 4096)
    experts = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    routed = config.num_experts_per_tok / config.num_local_experts
    dense, *decoding = _reply_traffic(model, prompt, prompt.shape[1], job.steps)
    job.step_traffic = [dense]
    job.step_traffic += [
        replace(each, sparse_bytes=experts, sparse_fraction=routed) for each in decoding
    ]
    job.on_loaded(model)
    _reply(job, model, prompt, job.steps)


def beyond_card(job: Job) -> None:
    """Layers of a 70B Llama, 20 GB more of them than the card holds, read 4,096 tokens."""

    def llama(layers: int) -> torch.nn.Module:
        config = shape(job, width=8192, feed_forward=28_672, layers=layers, vocabulary=32_000)
        return LlamaForCausalLM(LlamaConfig(**config))

    with torch.device("meta"):
        layer_bytes = weight_bytes(llama(1).to(torch.bfloat16).model.layers[0])
    card_bytes = 0 if job.tiny else torch.cuda.get_device_properties(0).total_memory
    model = random_model(
        lambda: llama((card_bytes + _BEYOND_CARD_BYTES) // layer_bytes),
        job.device,
        distinct_layers=_DISTINCT_LAYERS,
        reuse_layers=job.reuse_layers,
    )
    held = {weight.data_ptr(): weight.nbytes for weight in model.parameters()}
    job.traffic.shared_bytes = weight_bytes(model) - sum(held.values())
    _forward_passes(job, model, 4096)


def train(job: Job) -> None:
    """A 1B Llama learns 2,048 new tokens a step with AdamW, deterministically."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    config = LlamaConfig(**shape(job, width=2048, feed_forward=8192, layers=16, vocabulary=32_000))
    model = random_model(lambda: LlamaForCausalLM(config), job.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = [random_tokens(job, model, 2048, seed) for seed in range(job.steps)]
    job.on_loaded(model)
    for tokens in batches:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        job.finish_step(loss)
