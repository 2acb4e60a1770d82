"""The tables of whole jobs. A figure is the median over a case's process starts."""

import statistics
from collections.abc import Iterable, Iterator

from bench.cases import FITTING, FOREFETCH, HEADLINES, PLACING_PEERS, TIGHT, WORKLOADS
from bench.cells import (
    cell,
    each_start,
    output,
    over_forefetch,
    ratio_cell,
    summary,
    values,
    with_range,
)
from bench.floors import Result
from bench.markdown import table
from bench.runs import Results

_TIGHT_VARIANT = f"{TIGHT:g}x"
_DESCRIPTIONS = {
    "prefill": "8B Llama, 4,096 tokens",
    "decode": "8B Llama, a token of `generate`",
    "denoise": "Video diffusion transformer",
    "pipeline": "Text encoder, video transformer and decoder",
    "image": "Flux-shaped pipeline, three images",
    "chat": "8B Llama, a chat of four turns",
    "moe": "Mixture of experts, a long prompt and its reply",
    "train": "1B Llama, an AdamW step",
}


def _cases(results: Results, names: Iterable[str]) -> Iterator[tuple[str, str, list[Result]]]:
    """Each case's workload, what sets it apart from the usual one, and its starts."""
    for name in names:
        if starts := each_start(results, name):
            yield name, "", starts
        if name == "decode" and (starts := each_start(results, name, _TIGHT_VARIANT)):
            yield name, f", at {TIGHT:g} times the budget", starts


def _outputs(starts: list[Result]) -> str:
    return ", ".join(dict.fromkeys(map(output, starts)))


def _verdict(measured: list[float], limit: float) -> str:
    return "yes" if statistics.median(measured) <= limit else "**no**"


def _jobs(results: Results) -> str:
    rows = [
        [
            f"`{name}`{note}",
            len(starts[0].get("steps_ms", [])),
            *(summary(starts, key, 0) for key in ("job_floor_ms", "job_ms")),
            *(summary(starts, key) for key in ("job_ratio", "floor_ratio", "worst_step_ratio")),
            _outputs(starts),
        ]
        for name, note, starts in _cases(results, WORKLOADS)
        if any("job_ratio" in start for start in starts)
    ]
    ratios = ["Whole job ÷ floor", "Steady step ÷ floor", "Worst step ÷ floor"]
    titles = ["Workload", "Steps", "Floor, ms", "Whole job, ms", *ratios, "Output"]
    return table(titles, rows)


def _targets(results: Results) -> str:
    rows = []
    for name, note, starts in _cases(results, WORKLOADS):
        found = [start.get("targets", {}) for start in starts if not start["error"]]
        limits = {title: each["limit"] for targets in found for title, each in targets.items()}
        for title, limit in limits.items():
            ratios = [targets[title]["measured"] for targets in found if title in targets]
            cells = [with_range(ratios), f"{limit:.2f}", _verdict(ratios, limit)]
            rows.append([f"`{name}`{note}", title.capitalize(), *cells])
    titles = ["Workload", "Measure", "÷ floor", "Target", "Met"]
    return table(titles, rows)


def _starts(results: Results) -> str:
    rows = [
        [
            f"`{name}`{note}",
            f"{len(values(starts, 'floor_ratio'))} of {len(starts)}",
            with_range(values(starts, "step_ms"), 1),
            *(with_range(values(starts, key)) for key in ("floor_ratio", "job_ratio")),
        ]
        for name, note, starts in _cases(results, HEADLINES)
        if len(starts) > 1
    ]
    ratios = ["Steady step ÷ floor", "Whole job ÷ floor"]
    return table(["Workload", "Starts that finished", "Step, ms", *ratios], rows)


def _loading(results: Results) -> str:
    rows = [
        [
            f"`{name}`{note}",
            summary(starts, "resident_load_s"),
            f"{statistics.median(values(starts, 'pin_bytes_per_second')) / 1e9:.1f}",
            summary(starts, "load_bound_s"),
            with_range(values(starts, "load_s")),
            _verdict(values(starts, "load_s"), statistics.median(bounds)),
        ]
        for name, note, starts in _cases(
            results, (name for name in WORKLOADS if name not in FITTING)
        )
        if (bounds := values(starts, "load_bound_s"))
    ]
    titles = ["Workload", "Resident load, s", "Pinning, GB/s", "Bound, s", "Load, s", "Met"]
    return table(titles, rows)


def _fits(peer: Result) -> bool:
    """By its live tensors, since PyTorch's cache would shrink on a smaller card."""
    return bool(peer["peak_live_bytes"] <= peer["gpu_budget"])


def _image_row(title: str, starts: list[Result], ratio: float | None) -> list[str]:
    finished = [start["steps_ms"] for start in starts if not start["error"]]
    images = (f"{statistics.median(each) / 1e3:.2f}" for each in zip(*finished, strict=False))
    return [
        title,
        summary(starts, "load_s"),
        ", ".join(images) or "failed",
        with_range(values(starts, "total_s")),
        ratio_cell(ratio),
        cell(starts[0], "peak_card_bytes", 2, 1e9),
        _outputs(starts),
    ]


def _image(results: Results) -> str:
    own = each_start(results, "image")
    rows = [_image_row(FOREFETCH, own, 1)] if values(own, "total_s") else []
    for name in PLACING_PEERS:
        if peer := results.get(("image", name)):
            over = not peer["error"] and not _fits(peer)
            title = f"{name} (over the budget)" if over else name
            rows.append(_image_row(title, [peer], over_forefetch(results, peer, "total_s")))
    times = ["Load, s", "Each image, s", "Load and job, s", "÷ forefetch on that machine"]
    return table(["`image`", *times, "Peak on the card, GB", "Output"], rows)


def _best_alternative(results: Results, name: str) -> str:
    key, what = ("total_s", ", loading included") if name == "image" else ("step_ms", "")
    ratios = [
        (ratio, variant)
        for variant in WORKLOADS[name].peers
        if (peer := results.get((name, variant)))
        and (ratio := over_forefetch(results, peer, key))
        and (name != "image" or _fits(peer))
    ]
    if not ratios:
        return "Not measured"
    ratio, variant = min(ratios)
    return f"{ratio:.2f} times as long{what} ({variant})"


def headline(results: Results) -> str:
    """The README's table."""
    rows = [
        [
            _DESCRIPTIONS[name] + note,
            summary(starts, "step_ms", 0) + (" ms" if values(starts, "step_ms") else ""),
            *(with_range(values(starts, key)) for key in ("floor_ratio", "job_ratio")),
            "Not measured" if note else _best_alternative(results, name),
        ]
        for name, note, starts in _cases(results, HEADLINES)
    ]
    titles = ["Workload", "Steady step", "Step ÷ floor", "Whole job ÷ floor", "Best alternative"]
    return table(titles, rows)


def blocks(results: Results) -> dict[str, str]:
    """The performance page's tables, each by the name of its marker."""
    return {
        "jobs": _jobs(results),
        "targets": _targets(results),
        "starts": _starts(results),
        "loading": _loading(results),
        "image": _image(results),
    }
