"""A saved Llama, loaded with `device_map`, reads 1,024 tokens. The first run saves it."""

import gc
from pathlib import Path

import models
import torch
from transformers import AutoModelForCausalLM

if not Path("llama").exists():
    models.llama().save_pretrained("llama")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

torch.backends.cuda.enable_cudnn_sdp(False)
torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.bfloat16, device_map="cuda")
models.run_carved(
    model, lambda i: model(models.tokens(i, 1024), use_cache=False, logits_to_keep=1).logits
)
