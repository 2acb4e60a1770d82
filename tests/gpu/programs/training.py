"""Fine-tunes a small Llama in the way that the argument names, in a footprint of 2 to 4 GB.

Where forefetch's library is in the process, each step's counters are printed too.
"""

import json
import sys
from typing import Any

import models
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import forefetch

STEPS = 16
TOKENS = 512
MICRO_BATCHES = 3
OPTIMIZERS = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "plain": {"foreach": False},
    "accumulation": {"foreach": True},
    "checkpointing": {"foreach": True},
    "lora": {"foreach": True},
}


def llama(layers: int) -> PreTrainedModel:
    """Weights of 72 MB a layer."""
    config = LlamaConfig(
        hidden_size=1536,
        intermediate_size=5760,
        num_hidden_layers=layers,
        num_attention_heads=12,
        vocab_size=8192,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def build(way: str) -> torch.nn.Module:
    if way == "lora":
        import peft

        return peft.get_peft_model(llama(22), peft.LoraConfig(target_modules="all-linear"))
    model = llama(8)
    if way == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def counters() -> dict[str, Any] | None:
    try:
        return forefetch.stats()
    except forefetch.Error:
        return None


def main(way: str) -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = build(way).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, **OPTIMIZERS[way])
    parts = MICRO_BATCHES if way == "accumulation" else 1
    seen = [counters()]

    def step(index: int) -> torch.Tensor:
        losses = []
        for part in range(parts):
            batch = models.tokens(index * parts + part, TOKENS) % model.config.vocab_size
            loss = model(batch, labels=batch, use_cache=False).loss / parts
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        result = torch.stack(losses).cpu()
        seen.append(counters())
        return result

    models.run(step, torch.cuda.max_memory_allocated, STEPS)
    print(json.dumps({"counters": seen}))


main(sys.argv[1])
