"""PyTorch models with seeded random weights, and the loops that run them."""

import json

import steps
import torch
from steps import WIDTH


class Block(torch.nn.Module):
    """32 MiB of weights."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=torch.bfloat16)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


def blocks(count):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(count)))


def activations(seed, rows=1024):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(rows, WIDTH, generator=generator, device="cuda", dtype=torch.bfloat16)


def llama():
    """1.7 GB."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=WIDTH // 2,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=11,
        num_attention_heads=16,
        eos_token_id=None,
    )
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each new length.
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(seed, count):
    return torch.randint(32_000, (1, count), generator=torch.Generator().manual_seed(seed)).cuda()


def run(step, footprint=torch.cuda.max_memory_reserved, count=steps.STEPS):
    """Runs a step that returns a tensor."""
    steps.run(lambda i: step(i).detach().float().cpu().numpy(), footprint, count)


def run_carved(model, step):
    """Also prints the share of the weights that begin where another ends.

    The footprint counts only live tensors, since a warm-up block may lie unused in the cache.
    """
    weights = list(model.parameters())
    ends = {weight.data_ptr() + weight.nbytes for weight in weights}
    carved = sum(weight.nbytes for weight in weights if weight.data_ptr() in ends)
    print(json.dumps({"carved_share": carved / sum(weight.nbytes for weight in weights)}))
    run(step, torch.cuda.max_memory_allocated)


def train(model, optimizer, loss_of):
    """Runs training steps, each on `loss_of(index)`."""
    torch.use_deterministic_algorithms(True)
    model.train()

    def step(index):
        loss = loss_of(index)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run(step)
