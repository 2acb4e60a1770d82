"""What a workload is told, what it reports, and how it makes its weights."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate import init_empty_weights

from bench.traffic import Traffic

_DTYPE = torch.bfloat16
_DEVIATION = 0.02


@dataclass
class Job:
    """One run of a workload."""

    steps: int
    on_loaded: Callable[[torch.nn.Module], None]  # Called with the model, before the first step.
    on_step: Callable[[torch.Tensor], None]  # Called with each step's output, on the CPU.
    tiny: bool = False  # Shrinks the model to run on a CPU, for checking the harness.
    reuse_layers: bool = False  # Makes a model larger than the card fit, with the same results.
    folder: Path = Path()  # Holds the saved model of a workload that loads one.
    traffic: Traffic = field(default_factory=Traffic)
    step_traffic: list[Traffic] = field(default_factory=list)  # Of each step, where they differ.
    first_tokens: list[int] = field(default_factory=list)  # The steps that begin a chat's reply.
    # Takes a model that was loaded into host memory to the device.
    place: Callable[[torch.nn.Module, str], object] = lambda model, device: model.to(device)

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    def finish_step(self, output: torch.Tensor) -> None:
        """Waits for the step by copying its output to the host."""
        self.on_step(output.detach().cpu())


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def random_model(
    construct: Callable[[], torch.nn.Module],
    device: str,
    *,
    distinct_layers: int | None = None,
    reuse_layers: bool = False,
) -> torch.nn.Module:
    """Builds a model whose weights depend only on their names, directly on `device`.

    With `distinct_layers`, the layers' values repeat with that period, and with `reuse_layers`
    equal layers share one copy.
    """
    generator = torch.Generator(device)
    made: dict[str, torch.Tensor] = {}

    def make(name: str, shape: torch.Size) -> torch.Tensor:
        if period := distinct_layers:
            name = re.sub(r"(?<=layers\.)\d+", lambda index: str(int(index[0]) % period), name)
        if not (reuse_layers and name in made):
            generator.manual_seed(zlib.crc32(name.encode()))
            empty = torch.empty(shape, dtype=_DTYPE, device=device)
            made[name] = empty.normal_(0, _DEVIATION, generator=generator)
        return made[name]

    return _materialize(construct, make, device)


def random_host_model(construct: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Builds a large model on the CPU in a moment: its weights are windows on one random tape."""
    period = 1_000_003
    noise = torch.randn(period, generator=torch.Generator().manual_seed(0)) * _DEVIATION
    tape = noise.to(_DTYPE)

    def make(name: str, shape: torch.Size) -> torch.Tensor:
        nonlocal tape
        start = zlib.crc32(name.encode()) % period
        end = start + shape.numel()
        if end > len(tape):
            tape = tape[:period].repeat(shape.numel() // period + 2)
        return tape[start:end].view(shape)

    return _materialize(construct, make, "cpu")


def _materialize(
    construct: Callable[[], torch.nn.Module],
    make: Callable[[str, torch.Size], torch.Tensor],
    device: str,
) -> torch.nn.Module:
    with init_empty_weights(include_buffers=False):
        model = construct()
    for name, parameter in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        if parameter.dim() == 1:  # A norm's scale, or a bias.
            fill = float(attribute == "weight")
            value = torch.full(parameter.shape, fill, dtype=_DTYPE, device=device)
        else:
            value = make(name, parameter.shape)
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(value))
    return model.to(device).eval()
