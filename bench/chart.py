"""Rewrites the chart and the tables of docs/performance.md, and the README's, from results.

Where several files have the same case, the last one's counts.
"""

import argparse
from pathlib import Path

from bench import job_tables, packing_tables, runs, runtime_tables, step_tables
from bench.cases import FAR_ONLY, FOREFETCH, NGL_SPLIT, WORKLOADS
from bench.cells import having
from bench.markdown import DOCS, fill
from bench.runs import Results

_PAGE = DOCS / "performance.md"
_COLOURS = {
    FOREFETCH: "#1f6fb2",
    "accelerate": "#d9822b",
    "accelerate-pinned": "#e8b878",
    FAR_ONLY: "#8a8f98",
    "group-offload": "#3f9b6b",
    "group-offload-partial": "#9ccfb0",
    "offload-leaf": "#3f9b6b",
    "offload-block": "#9ccfb0",
    "offload-model": "#7b5ea7",
    NGL_SPLIT: "#b5483f",
}


def draw(results: Results, title: str, path: Path) -> None:
    """A bar for each way of running each workload."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = [
        (name, variant, ratio)
        for name in WORKLOADS
        for variant in _COLOURS
        if (ratio := results.get((name, variant), {}).get("floor_ratio"))
    ]
    groups = list(dict.fromkeys(name for name, _, _ in bars))
    rows = [index + 0.6 * groups.index(name) for index, (name, _, _) in enumerate(bars)]
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        rows, [ratio for *_, ratio in bars], color=[_COLOURS[variant] for _, variant, _ in bars]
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
    parser.add_argument(
        "--page",
        type=Path,
        default=_PAGE,
        help="the chart is written beside it, and the README is one folder up",
    )
    arguments = parser.parse_args()
    try:
        shown = runs.read(arguments.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not arguments.page.is_file():
        parser.error(f"there is no page {arguments.page}; copy {_PAGE} there")
    results = runs.by_case(shown)
    if not having(results, FOREFETCH):
        parser.error("these results would empty the page; add a file that has the main cases")
    machine = shown[-1]["hardware"]
    chart = arguments.page.with_suffix(".svg")
    draw(results, f"{machine['gpu']}, pinned engine", chart)
    picture = f"![Step time over the floor, for forefetch and its peers]({chart.name})"
    tables = step_tables.blocks(shown) | job_tables.blocks(results) | packing_tables.blocks(results)
    fill(arguments.page, {"chart": picture} | tables | runtime_tables.blocks(results))
    print(f"Wrote {arguments.page} and {chart}.")
    if (readme := arguments.page.resolve().parent.parent / "README.md").is_file():
        fill(readme, {"headline": job_tables.headline(results)})
        print(f"Wrote {readme}.")


if __name__ == "__main__":
    main()
