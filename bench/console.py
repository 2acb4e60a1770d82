"""The suite's progress: a row a case, then its steps."""

import math
from pathlib import Path
from typing import Any

from bench.cases import NGL_SPLIT, RESIDENT, Case
from bench.floors import Result
from bench.runner import Outcome

_SHOWN_STEPS = 14
_SHOWN_FLOORS = 10
_SHOWN_LOG = 400
_NAME_WIDTH = 30
_SHOWN_COUNTERS = {
    "bytes_to_gpu": ("in MB", 1e6),
    "bytes_to_host": ("out MB", 1e6),
    "misses": ("misses", 1),
    "drains": ("drains", 1),
    "resyncs": ("resyncs", 1),
    "graph_launches": ("graphs", 1),
    "graph_slices": ("slices", 1),
    "graphs_leased": ("leased graphs", 1),
    "stall_ns": ("stall ms", 1e6),
    "bytes_discarded": ("discarded MB", 1e6),
    "bytes_unpacked": ("unpacked MB", 1e6),
    "packed_device_bytes": ("packed on the card MB", 1e6),
    "host_bytes": ("host MB", 1e6),
}
# Title, key, divisor, decimals.
_COLUMNS = (
    ("ms", "step_ms", 1, 1),
    ("floor", "floor_ms", 1, 1),
    ("ratio", "floor_ratio", 1, 3),
    ("job", "job_ratio", 1, 3),
    ("worst", "worst_step_ratio", 1, 2),
    ("steady", "steps_until_steady", 1, 0),
    ("budget", "gpu_budget", 1e9, 2),
    ("card", "peak_card_bytes", 1e9, 2),
    ("host", "peak_host_bytes", 1e9, 1),
    ("load", "load_s", 1, 1),
    ("bound", "load_bound_s", 1, 1),
    ("total", "total_s", 1, 1),
    ("wall", "wall_s", 1, 1),
)


def _series(values: list[float], divisor: float = 1) -> str:
    """A long series is sampled evenly, up to its last value."""
    stride = math.ceil(len(values) / _SHOWN_STEPS)
    shown = " ".join(f"{value / divisor:.0f}" for value in values[::-stride][::-1])
    return shown if stride == 1 else f"{shown} (one step in {stride})"


def print_header(hardware: dict[str, Any], seconds: float) -> None:
    link = hardware["link_bytes_per_second"] / 1e9
    pinning = hardware["pin_bytes_per_second"] / 1e9
    print(
        f"{hardware['gpu']}, link {link:.1f} GB/s, pinning {pinning:.1f} GB/s,",
        f"ready in {seconds:.0f} s. Sizes are GB.",
    )
    print(f"{'':{_NAME_WIDTH}}", *(f"{title:>6}" for title, *_ in _COLUMNS), "output", flush=True)


def print_skipped(case: Case, reason: str) -> None:
    print(f"{case.workload}/{case.variant} skipped: {reason}", flush=True)


def print_missing(workload: str, packages: list[str]) -> None:
    print(f"{workload} skipped: it needs `pip install {' '.join(packages)}`, with CUDA support")


def print_saved(folder: Path, seconds: float, outcome: Outcome) -> None:
    if outcome.error:
        print(f"Saving {folder} FAILED, {outcome.error}: {outcome.log.strip()[-_SHOWN_LOG:]}")
    else:
        print(f"Saved {folder} in {seconds:.0f} s.", flush=True)


def _print_steps(result: Result) -> None:
    """The first steps, each first token and the worst step. One that follows a gap is numbered."""
    times, floors = result["steps_ms"], result["step_floors_ms"]
    opening = range(min(_SHOWN_FLOORS, len(times)))
    shown = sorted({*opening, *result.get("first_tokens", []), result["worst_step"]})
    cells = (
        f"{'' if step in opening else f'#{step + 1}:'}{times[step]:.0f}/{floors[step]:.0f}"
        for step in shown
    )
    print("  ms/floor", *cells)
    verdicts = [
        f"{title} {each['measured']:.2f} {'<=' if each['measured'] <= each['limit'] else 'OVER'}"
        f" {each['limit']:g}"
        for title, each in result["targets"].items()
    ]
    if verdicts:
        print("  " + "; ".join(verdicts))


def _print_counters(result: Result) -> None:
    series = result["per_step"] | result["after_step"]
    print("  ms", _series(result["steps_ms"]))
    for name, (title, divisor) in _SHOWN_COUNTERS.items():
        if any(series[name]):
            print(f"  {title}", _series(series[name], divisor))
    cells = [
        f"{name}={value / 1e6:.0f}M" if "bytes" in name else f"{name}={value}"
        for name, value in result["summary"].items()
        if value and not name.startswith("engine") and not name.endswith("budget")
    ]
    print("  summary", *cells)


def print_result(result: Result, log: str, *, counters: bool) -> None:
    cells = [
        f"{'-':>6}" if result.get(key) is None else f"{result[key] / divisor:6.{decimals}f}"
        for _, key, divisor, decimals in _COLUMNS
    ]
    verdict = {True: "same", False: "DIFFERS", None: "-"}[result.get("identical")]
    if result.get("finite") is False:
        verdict = "NOT FINITE"
    elif "gpu_layers" in result and result["variant"] == NGL_SPLIT:
        verdict = f"finite, at -ngl {result['gpu_layers']} with {result['threads']} threads"
    print(f"{result['workload'] + '/' + result['variant']:{_NAME_WIDTH}}", *cells, verdict)
    if result["job_ratio"] and result["variant"] != RESIDENT:
        _print_steps(result)
    elif "steps_ms" in result and result["error"]:
        print("  ms", _series(result["steps_ms"]))
    if "host_bound_bytes" in result:
        print(
            f"  host {result['peak_host_bytes'] / 1e9:.2f}, against a bound of",
            f"{result['host_bound_bytes'] / 1e9:.2f} for a live overflow of",
            f"{result['live_overflow_bytes'] / 1e9:.2f}",
        )
    if counters and "per_step" in result:
        _print_counters(result)
    for key in ("simulated_step_ms", "simulate_error"):
        if key in result:
            print(f"  {key}: {result[key]}")
    if result["error"]:
        print(f"  FAILED, {result['error']}: {log.strip()[-_SHOWN_LOG:]}")
    print(end="", flush=True)


def print_comparison(result: Result, *logs: str) -> None:
    name = f"{result['workload']}/{result['variant']}"
    if result["error"]:
        tails = (log.strip()[-_SHOWN_LOG:] for log in logs)
        print(f"{name} FAILED, {result['error']}", *tails, sep="\n  ", flush=True)
        return
    low, high = result["interval"]
    print(
        f"{name:{_NAME_WIDTH}} {result['floor_ratio']:.3f} times plain ({low:.3f} to {high:.3f}),",
        f"{result['total_ratio']:.3f} in total time, in {result['wall_s']:.0f} s,",
        "same" if result["identical"] else "DIFFERS",
    )
    print("  starts", *(f"{ratio:.3f}" for ratio in result["start_ratios"]), flush=True)
