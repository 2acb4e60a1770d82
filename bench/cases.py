"""Which cases the suite has, and their order."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from bench.build import another_build

OVERSUBSCRIPTION = 1.5
TIGHT = 1.1  # The ratio at which `decode` is a headline too.
RESIDENT = "resident"
FOREFETCH = "forefetch"
FAR_ONLY = "far-only"
NO_PACK = "no-pack"
NGL_SPLIT = "ngl-split"
GGUF = "gguf"


class Mode(enum.Enum):
    """How a case reaches the GPU."""

    PLAIN = enum.auto()
    PRELOAD = enum.auto()
    ALLOCATOR = enum.auto()
    PEER = enum.auto()


@dataclass(frozen=True)
class Runtime:
    """A library other than PyTorch, which the user may not have installed."""

    packages: dict[str, str]  # By the module that each provides.
    unset: tuple[str, ...]  # Variables that would change its defaults or give it managed memory.
    environment: dict[str, str] = field(default_factory=dict)


_LLAMA_CPP = Runtime(
    {"llama_cpp": "llama-cpp-python", "gguf": "gguf"},
    unset=("GGML_CUDA_ENABLE_UNIFIED_MEMORY", "GGML_CUDA_DISABLE_GRAPHS"),
)
_JAX = Runtime(
    {"jax": "jax"},
    unset=(
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "XLA_PYTHON_CLIENT_ALLOCATOR",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "XLA_CLIENT_MEM_FRACTION",
        "TF_FORCE_UNIFIED_MEMORY",
    ),
    # Tuning would let two runs differ. Products go to cuBLAS, which is fast without it.
    environment={"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"},
)


@dataclass(frozen=True)
class Workload:
    steps: int
    target: float | None  # The highest acceptable ratio of step time to floor.
    peers: tuple[str, ...] = ()
    budgeted: bool = True
    timeout: int = 40
    saved_model: str | None = None  # The model that it loads from files.
    # PyTorch's cache grows far past what it needs, so its footprint counts only live tensors.
    hoards: bool = False
    # Steps of the resident run's rehearsal: enough to have run every kind of kernel.
    rehearsed_steps: int = 4
    steady_step: int | None = None  # Where only one step repeats an earlier one.
    warms_up: bool = False  # Its loading runs the model several times, and so has no bound.
    runtime: Runtime | None = None
    program: str | None = None  # With a runtime: MODULE:FUNCTION in bench.runtimes.


def _llama_cpp(steps: int, target: float, program: str) -> Workload:
    return Workload(
        steps,
        target,
        (NGL_SPLIT,),
        timeout=60,
        saved_model=GGUF,
        runtime=_LLAMA_CPP,
        program=program,
    )


_LLAMA_PEERS = ("accelerate", "accelerate-pinned", FAR_ONLY)
# These are handed the model in host memory, as a user would hand it, so their loading counts.
PLACING_PEERS = ("offload-leaf", "offload-block", "offload-model")
GRAPHS_AND_RUNTIMES = {
    "captured-prefill": Workload(10, 1.15, warms_up=True),
    "captured-denoise": Workload(10, 1.15, warms_up=True),
    # Its rehearsal has every step, since the length of its cache is compiled in.
    "compiled-decode": Workload(24, 0.75, timeout=300, rehearsed_steps=24, warms_up=True),
    "llama-cpp-prompt": _llama_cpp(10, 1.3, "llama:prompt"),
    "llama-cpp-token": _llama_cpp(24, 1.15, "llama:token"),
    "jax": Workload(14, 1.25, timeout=90, runtime=_JAX, program="jax_transformer:forward"),
    "captured-fits": Workload(100, 1.02, budgeted=False, warms_up=True),
}
WORKLOADS = {
    "prefill": Workload(10, 1.10, _LLAMA_PEERS),
    "decode": Workload(14, 1.25, _LLAMA_PEERS),
    "denoise": Workload(10, 1.10, ("group-offload", "group-offload-partial", FAR_ONLY)),
    "train": Workload(14, 1.5),
    "image": Workload(3, None, PLACING_PEERS, timeout=60, hoards=True, steady_step=1),
    "chat": Workload(32, None, hoards=True, rehearsed_steps=32),
    "fits": Workload(200, 1.02, budgeted=False),
    "prefill-16k": Workload(7, 1.15),
    "moe": Workload(24, None, (FAR_ONLY,)),
    "pipeline": Workload(7, 1.25),
    "beyond-card": Workload(7, 1.15, budgeted=False, timeout=90),
    "pretrained": Workload(10, 1.10, timeout=60, saved_model="llama"),
    "pretrained-decode": Workload(14, None, timeout=60, saved_model="llama"),
    "pretrained-denoise": Workload(10, 1.10, timeout=60, saved_model="wan"),
    "requests": Workload(200, None, timeout=150, hoards=True),
    "long-decode": Workload(96, None),
    "random-bytes": Workload(14, None),
    **GRAPHS_AND_RUNTIMES,
}
FITTING = ("fits", "captured-fits")  # Nothing leaves the card in these.
# The workload that runs the same model built tensor by tensor, and the highest acceptable ratio of
# step times.
TWINS = {
    "pretrained": ("prefill", None),
    "pretrained-decode": ("decode", 1.05),
    "pretrained-denoise": ("denoise", None),
}
PEERS = list(dict.fromkeys(peer for workload in WORKLOADS.values() for peer in workload.peers))
HEADLINES = ("prefill", "decode", "denoise", "pipeline", "image", "chat", "moe", "train")
EXTRAS = ("record", "warm", "allocator", "stopped", "noise", NO_PACK)
_SWEPT = ("prefill", "decode")
_RECORDED = ("prefill", "decode", "denoise")


@dataclass(frozen=True)
class Case:
    workload: str
    variant: str
    mode: Mode
    steps: int
    oversubscription: float | None = None  # Footprint over budget; None sets no budget.
    start: int = 0  # Cases with different starts have differently laid out address spaces.
    needs: str | None = RESIDENT  # The variant that must have worked for this one to be worth it.
    environment: dict[str, str] = field(default_factory=dict)
    record_briefly: bool = False  # Starts and stops a recording before the first step.
    cupti_briefly: bool = False  # The same with CUPTI's kernel records alone, and no forefetch.
    build: Path | None = None  # Another build than the run's.


def main_case(name: str) -> Case:
    workload = WORKLOADS[name]
    ratio = OVERSUBSCRIPTION if workload.budgeted else None
    return Case(name, FOREFETCH, Mode.PRELOAD, workload.steps, ratio)


def start_variant(variant: str, start: int) -> str:
    """What a case is called in each process start, counted from 0."""
    if start == 0:
        return variant
    return f"start-{start + 1}" if variant == FOREFETCH else f"{variant}-start-{start + 1}"


def unpacked_variant(variant: str) -> str:
    """What a case is called with packing off."""
    return NO_PACK if variant == FOREFETCH else f"{variant}-{NO_PACK}"


def _unpacked(case: Case) -> Case:
    variant = unpacked_variant(case.variant)
    return replace(case, variant=variant, environment={"FOREFETCH_NO_PACK": "1"})


def missing_packages(name: str) -> list[str]:
    """The optional packages that a workload needs and that are not installed."""
    runtime = WORKLOADS[name].runtime
    packages = runtime.packages if runtime else {}
    return [package for module, package in packages.items() if not find_spec(module)]


def parse_ratio(text: str) -> float:
    if not 1 <= (ratio := float(text)) < math.inf:
        raise ValueError(f"a ratio is at least 1, not {text}")
    return ratio


def parse_setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError(f"'{text}' is not NAME=VALUE")
    return name, value


def parse_variant(text: str) -> Case:
    """Reads WORKLOAD:LABEL[:KEY=VALUE]..., where a key is ratio, steps, build or a variable."""
    name, _, rest = text.partition(":")
    label, *settings = rest.split(":")
    if name not in WORKLOADS:
        raise ValueError(f"'{name}' is not one of {', '.join(WORKLOADS)}")
    if not label.replace("-", "").isalnum() or label in (RESIDENT, FOREFETCH):
        raise ValueError(f"'{text}' needs a label of its own, of letters, digits and hyphens")
    values = dict(map(parse_setting, settings))
    case = replace(main_case(name), variant=label)
    if "ratio" in values:
        case = replace(case, oversubscription=parse_ratio(values.pop("ratio")))
    if "build" in values:
        case = replace(case, build=another_build(values.pop("build")))
    if (steps := int(values.pop("steps", case.steps))) < 1:
        raise ValueError(f"a case cannot have {steps} steps")
    return replace(case, steps=steps, environment=values)


def _peer_case(name: str, peer: str) -> Case:
    """A peer is steady from its second step, and the slow ones would take most of the suite."""
    slow = peer == "accelerate" or (peer == FAR_ONLY and name in ("prefill", "denoise"))
    case = replace(main_case(name), variant=peer)
    case = replace(case, steps=2 if slow else min(case.steps, max(5, case.steps // 2)))
    if peer == FAR_ONLY:
        return replace(case, environment={"FOREFETCH_FAR_ONLY": "1"})
    return replace(case, mode=Mode.PEER)


def _extra_cases(name: str, extras: Sequence[str]) -> Iterator[Case]:
    case = replace(main_case(name), needs=FOREFETCH)
    if name in _RECORDED and ("record" in extras or "warm" in extras):
        yield replace(case, variant="record", environment={"FOREFETCH_RECORD": "{profile}"})
    if name in _SWEPT and "warm" in extras:
        warm = {"FOREFETCH_PROFILE": "{profile}"}
        yield replace(case, variant="warm", needs="record", start=1, environment=warm)
    if name == "train" and "allocator" in extras:
        yield Case(name, "allocator", Mode.ALLOCATOR, case.steps)
    if name == "fits" and "stopped" in extras:
        yield replace(case, variant="stopped", record_briefly=True)
    if name == "fits" and "noise" in extras:
        yield Case(name, "resident-again", Mode.PLAIN, case.steps)


def plan(
    names: Sequence[str],
    *,
    peers: Sequence[str],
    extras: Sequence[str],
    starts: int,
    sweep: Sequence[float],
    variants: Sequence[Case],
    most_steps: int | None = None,
) -> list[Case]:
    """Orders cases by importance, so that a run that is cut short has the main table."""
    cases = []
    for name in names:
        own = [main_case(name), *(case for case in variants if case.workload == name)]
        steps = max(case.steps for case in own)
        cases += [Case(name, RESIDENT, Mode.PLAIN, steps, needs=None), *own]
        if NO_PACK in extras and name not in FITTING:
            cases.append(_unpacked(main_case(name)))
    for name in names:
        cases += _extra_cases(name, extras)
    for name in names:
        cases += [_peer_case(name, peer) for peer in WORKLOADS[name].peers if peer in peers]
    again = {name: replace(main_case(name), needs=FOREFETCH) for name in names}
    swept = [
        replace(again[name], variant=f"{ratio:g}x", oversubscription=ratio)
        for ratio in sweep
        for name in names
        if name in _SWEPT
    ]
    tight = [case for case in swept if (case.workload, case.oversubscription) == ("decode", TIGHT)]
    headlines = [again[name] for name in names if name in HEADLINES] + tight
    cases += tight
    for start in range(1, starts):
        cases += [
            replace(case, variant=start_variant(case.variant, start), start=start)
            for case in headlines
        ]
    cases += [case for case in swept if case not in tight]
    if NO_PACK in extras:
        cases += map(_unpacked, swept)
    return [replace(case, steps=min(case.steps, most_steps or case.steps)) for case in cases]
