"""Rewrites the chart and the tables of docs/performance.md from the suite's results.

Where several files have the same case, the last one's counts.
"""

import argparse
import re
import statistics
from pathlib import Path

from bench import paired, runs
from bench.cases import FOREFETCH, PEERS, TWINS, WORKLOADS
from bench.markdown import DOCS, fill, table
from bench.metrics import Result
from bench.runs import Results, Run

_PAGE = DOCS / "performance.md"
_COLOURS = ("#1f6fb2", "#d9822b", "#e8b878", "#8a8f98", "#3f9b6b", "#9ccfb0")
# Each overhead's name in paired.CASES, any variant that measures it in one run, and its title.
_OVERHEADS = (
    ("preload", FOREFETCH, "Decoding under the preload"),
    ("stopped", "stopped", "The same after a recording has been stopped"),
    ("cupti", None, "Decoding with no forefetch, after CUPTI has been turned on and off"),
    ("stopped-prefill", None, "`prefill` after a recording has been stopped"),
    ("noise", "resident-again", "Decoding with no forefetch again (the noise)"),
    ("allocator", "allocator", "Training with the pluggable allocator"),
)


def _cell(result: Result | None, key: str, decimals: int = 1, divisor: float = 1) -> str:
    if result and result["error"]:
        return "failed"
    if result is None or result.get(key) is None:
        return "not measured"
    return f"{result[key] / divisor:,.{decimals}f}"


def _output(result: Result) -> str:
    if result["error"]:
        return "failed"
    return "identical" if result["identical"] else "**not identical**"


def _having(results: Results, variant: str) -> list[tuple[str, Result]]:
    return [(name, results[name, variant]) for name in WORKLOADS if (name, variant) in results]


def _speed(results: Results) -> str:
    titles = ["Workload", "Resident, ms", "Floor, ms", "forefetch, ms", "÷ floor", "Target"]
    rows = [
        [
            f"`{name}`",
            *(_cell(result, key) for key in ("resident_ms", "floor_ms", "step_ms")),
            _cell(result, "floor_ratio", 2),
            f"{target:.2f}" if (target := WORKLOADS[name].target) else "none",
            _cell(result, "step_spread", 2),
            _output(result),
        ]
        for name, result in _having(results, FOREFETCH)
    ]
    return table([*titles, "Slowest ÷ fastest step", "Output"], rows)


def _twins(results: Results) -> str:
    rows = []
    for name, (twin, target) in TWINS.items():
        own, other = results.get((name, FOREFETCH)), results.get((twin, FOREFETCH))
        if own and other:
            ratio = _step_ratio(own, other)
            cells = [_cell(own, "step_ms"), f"`{twin}`", _cell(other, "step_ms"), ratio]
            rows.append([f"`{name}`", *cells, f"{target:.2f}" if target else "none"])
    titles = ["Loaded with `device_map`", "Step, ms", "Built tensor by tensor", "Step, ms"]
    return table([*titles, "Ratio", "Target"], rows) if rows else ""


def _host_bounds(results: Results) -> str:
    sizes = {
        "Reserved by PyTorch, GB": "peak_reserved_bytes",
        "Live overflow, GB": "live_overflow_bytes",
        "Peak on the host, GB": "peak_host_bytes",
        "Target (1.3 times the overflow, plus 1), GB": "host_bound_bytes",
    }
    rows = [
        [f"`{name}`", *(_cell(result, key, 2, 1e9) for key in sizes.values())]
        for name, result in _having(results, FOREFETCH)
        if WORKLOADS[name].hoards
    ]
    return table(["Workload", *sizes], rows) if rows else ""


def _costs(results: Results) -> str:
    sizes = {
        "Footprint, GB": "footprint",
        "Budget, GB": "gpu_budget",
        "Peak on the card, GB": "peak_card_bytes",
        "Peak on the host, GB": "peak_host_bytes",
    }
    rows = [
        [
            f"`{name}`",
            *(_cell(result, key, 2, 1e9) for key in sizes.values()),
            _cell(result, "load_s"),
            _cell(results.get((name, "resident")), "load_s"),
            _cell(result, "steps_until_steady", 0),
        ]
        for name, result in _having(results, FOREFETCH)
        if name != "fits"
    ]
    return table(["Workload", *sizes, "Load, s", "Resident load, s", "Steps until steady"], rows)


def _step_ratio(own: Result, other: Result) -> str:
    if not (own["floor_ratio"] and other.get("floor_ratio")):
        return "not measured"
    return f"{own['step_ms'] / other['step_ms']:.2f}"


def _relative(results: Results, name: str, variant: str, base: str = FOREFETCH) -> str:
    return _step_ratio(results[name, variant], results.get((name, base), {}))


def _peers(results: Results) -> str:
    rows = [
        [
            f"`{name}`",
            peer,
            _cell(results[name, peer], "step_ms"),
            _relative(results, name, peer),
            _cell(results[name, peer], "peak_card_bytes", 2, 1e9),
        ]
        for name in WORKLOADS
        for peer in PEERS
        if (name, peer) in results
    ]
    return table(["Workload", "Peer", "Step, ms", "÷ forefetch", "Peak on the card, GB"], rows)


def _swept(results: Results, name: str) -> list[Result]:
    points = [
        result
        for (workload, variant), result in results.items()
        if workload == name and re.fullmatch(rf"[\d.]+x|{FOREFETCH}", variant)
    ]
    return sorted(points, key=lambda point: point["oversubscription"]) if points[1:] else []


def _sweep(results: Results) -> str:
    rows = [
        [
            f"`{name}`",
            f"{point['oversubscription']:g}",
            _cell(point, "floor_ms"),
            _cell(point, "step_ms"),
            _cell(point, "floor_ratio", 2),
        ]
        for name in WORKLOADS
        for point in _swept(results, name)
    ]
    return table(["Workload", "Footprint ÷ budget", "Floor, ms", "Step, ms", "÷ floor"], rows)


def _each_start(results: Results, name: str) -> list[Result]:
    return [
        result
        for (workload, variant), result in results.items()
        if workload == name and (variant == FOREFETCH or variant.startswith("start-"))
    ]


def _starts(results: Results) -> str:
    rows = []
    for name, _ in _having(results, "start-2"):
        starts = _each_start(results, name)
        times = [start["step_ms"] for start in starts if start["floor_ratio"]]
        spread = f"{max(times) / min(times):.2f}" if times else "not measured"
        rows.append([f"`{name}`", ", ".join(_cell(start, "step_ms") for start in starts), spread])
    return table(["Workload", "Step in each start, ms", "Slowest ÷ fastest"], rows)


def _recording_cells(recorded: Result, starts: list[Result]) -> list[str]:
    """Against the median start, since one slow start would make recording look free."""
    times = [start["step_ms"] for start in starts if start["floor_ratio"]]
    if not (times and recorded["floor_ratio"]):
        return ["not measured", _cell(recorded, "step_ms"), "not measured"]
    usual = statistics.median(times)
    return [f"{usual:,.1f}", _cell(recorded, "step_ms"), f"{recorded['step_ms'] / usual:.2f}"]


def _profiles(results: Results) -> str:
    rows = [
        [
            f"`{name}`",
            *_recording_cells(recorded, _each_start(results, name)),
            _cell(recorded, "simulated_step_ms"),
            _cell(results.get((name, FOREFETCH)), "steps_until_steady", 0),
            _cell(results.get((name, "warm")), "steps_until_steady", 0),
        ]
        for name, recorded in _having(results, "record")
    ]
    titles = ["Workload", "Median start, ms", "Recording, ms", "Ratio", "`simulate` predicts, ms"]
    return table([*titles, "Steps until steady, cold", "Warm"], rows)


def _paired_cells(result: Result) -> list[str]:
    span = "failed" if result["error"] else "{:.3f} to {:.3f}".format(*result["interval"])
    return [_cell(result, "floor_ratio", 3), span, _cell(result, "total_ratio", 3), _output(result)]


def _overhead(results: Results) -> str:
    """A paired comparison takes the place of a single run."""
    singles, pairs = [], []
    for name, variant, title in _OVERHEADS:
        case = paired.CASES[name]
        if result := results.get((case.workload, case.variant)):
            pairs.append([title, *_paired_cells(result)])
        elif variant and (result := results.get((case.workload, variant))):
            ratio = _relative(results, case.workload, variant, base="resident")
            singles.append([title, _cell(result, "step_ms"), ratio])
    tables = (
        (["Case", "Step, ms", "÷ plain PyTorch"], singles),
        (["Case, in turns", "÷ plain PyTorch", "95% interval", "In total time", "Output"], pairs),
    )
    return "\n\n".join(table(titles, rows) for titles, rows in tables if rows) or "Not measured."


def _hardware(shown: list[Run]) -> str:
    machine = shown[-1]["hardware"]
    rates = [rate / 1e9 for rate in runs.link_rates(shown)]
    link = " to ".join(dict.fromkeys((f"{rates[0]:.1f}", f"{rates[-1]:.1f}")))
    return (
        f"{machine['gpu']}, driver {machine['driver']}, CUDA {machine['cuda']}, a link of "
        f"{link} GB/s. PyTorch {machine['torch']}, "
        f"transformers {machine['transformers']}, diffusers {machine['diffusers']}, "
        f"accelerate {machine['accelerate']}."
    )


def draw(results: Results, title: str, path: Path) -> None:
    """A bar for each way of running each workload."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    colours = dict(zip([FOREFETCH, *PEERS], _COLOURS, strict=True))
    bars = [
        (name, variant, ratio)
        for name in WORKLOADS
        for variant in colours
        if (ratio := results.get((name, variant), {}).get("floor_ratio"))
    ]
    groups = list(dict.fromkeys(name for name, _, _ in bars))
    rows = [index + 0.6 * groups.index(name) for index, (name, _, _) in enumerate(bars)]
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        rows, [ratio for *_, ratio in bars], color=[colours[variant] for _, variant, _ in bars]
    )
    axes.bar_label(drawn, fmt="%.2f", padding=3)
    axes.set_yticks(rows, [f"{name}: {variant}" for name, variant, _ in bars])
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="Step time ÷ floor (lower is better)")
    with rc_context({"svg.hashsalt": "forefetch", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="every file that the page is to show")
    parser.add_argument("--page", type=Path, default=_PAGE, help="the chart is written beside it")
    arguments = parser.parse_args()
    try:
        shown = runs.read(arguments.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not arguments.page.is_file():
        parser.error(f"there is no page {arguments.page}; copy {_PAGE} there")
    results = runs.by_case(shown)
    if not _having(results, FOREFETCH):
        parser.error("these results would empty the page; add a file that has the main cases")
    machine = shown[-1]["hardware"]
    chart = arguments.page.with_suffix(".svg")
    draw(results, f"{machine['gpu']}, pinned engine", chart)
    blocks = {
        "hardware": _hardware(shown),
        "chart": f"![Step time over the floor, for forefetch and its peers]({chart.name})",
        "speed": f"{_speed(results)}\n\n{_twins(results)}".rstrip(),
        "costs": f"{_costs(results)}\n\n{_host_bounds(results)}".rstrip(),
        "peers": _peers(results),
        "sweep": _sweep(results),
        "starts": _starts(results),
        "profiles": _profiles(results),
        "overhead": _overhead(results),
    }
    fill(arguments.page, blocks)
    print(f"Wrote {arguments.page} and {chart}.")


if __name__ == "__main__":
    main()
