"""Generates with a language model that is larger than the GPU memory it is given.

    forefetch run --gpu-budget 1GiB -- python examples/language_model.py [MODEL]

Nothing here knows about forefetch. MODEL is a Hugging Face name or folder; without one, a 1.7 GB
Llama with random weights stands in.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

NEW_TOKENS = 32

torch.manual_seed(0)
if name := next(iter(sys.argv[1:]), None):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map="cuda")
    prompt = tokenizer("A GPU that is too small", return_tensors="pt").input_ids
else:
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=11)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, 8))

start = time.perf_counter()
output = model.generate(prompt.cuda(), max_new_tokens=NEW_TOKENS, do_sample=False)
tokens = output[0, prompt.shape[1] :].tolist()
print(tokenizer.decode(tokens) if name else tokens)
print(f"{len(tokens) / (time.perf_counter() - start):.1f} tokens a second")
