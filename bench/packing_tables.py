"""The tables that compare runs with and without packing."""

from bench.cases import FOREFETCH, NO_PACK, OVERSUBSCRIPTION, unpacked_variant
from bench.cells import cell, each_start, having, median, ratio_cell, summary
from bench.floors import Result
from bench.markdown import table
from bench.runs import Results

# A steady step's limit, and the time of which that is a multiple.
_TARGETS = {
    ("decode", 1.1): (1.15, "resident"),
    ("decode", 1.3): (1.15, "resident"),
    ("decode", 1.5): (0.60, "floor"),
    ("decode", 2): (0.70, "floor"),
    ("decode", 3): (0.70, "floor"),
    ("prefill", 3): (0.80, "floor"),
}
_MOST_SETTLED_BYTES = 4e9
_MOST_PEAK_BYTES = 6.9e9


def _over(starts: list[Result], other: Result, key: str) -> str:
    own, others = median(starts, key), median([other], key)
    return ratio_cell(own / others if own and others else None)


def _targets(results: Results) -> str:
    rows = []
    for (name, ratio), (limit, base) in _TARGETS.items():
        variant = FOREFETCH if ratio == OVERSUBSCRIPTION else f"{ratio:g}x"
        starts = each_start(results, name, variant)
        step, base_ms = median(starts, "step_ms"), median(starts, f"{base}_ms")
        if not step or not base_ms:
            continue
        measured = step / base_ms
        rows.append(
            [
                f"`{name}`",
                f"{ratio:g}",
                *(summary(starts, key, 1) for key in ("resident_ms", "floor_ms")),
                cell(results.get((name, unpacked_variant(variant))), "step_ms"),
                f"{step:.1f}",
                f"{measured:.2f} × {base}",  # noqa: RUF001
                f"{limit:.2f}",
                "yes" if measured <= limit else "**no**",
            ]
        )
    times = ["Resident, ms", "Floor, ms", "`--no-pack`, ms", "Step, ms"]
    return table(["Workload", "Footprint ÷ budget", *times, "Ratio", "Target", "Met"], rows)


def _jobs(results: Results) -> str:
    rows = [
        [
            f"`{name}`",
            cell(starts[0] | starts[0].get("summary", {}), "peak_packed_bytes", 1, 1e9),
            _over(starts, unpacked, "step_ms"),
            _over(starts, unpacked, "job_ms"),
        ]
        for name, unpacked in having(results, NO_PACK)
        if (starts := each_start(results, name))
    ]
    ratios = ["Steady step ÷ `--no-pack`'s", "Whole job ÷ `--no-pack`'s"]
    return table(["Workload", "Packed at most, GB of raw bytes", *ratios], rows)


def _host(results: Results) -> str:
    found = [results.get(("long-decode", variant)) for variant in (NO_PACK, FOREFETCH)]
    rows = []
    for title, pick, limit in (
        ("At the peak", max, _MOST_PEAK_BYTES),
        ("After the last step", lambda levels: levels[-1], _MOST_SETTLED_BYTES),
    ):
        sizes = [pick(run["after_step"]["host_bytes"]) for run in found if run and not run["error"]]
        if len(sizes) == len(found):
            cells = (f"{size / 1e9:.2f}" for size in (*sizes, limit))
            rows.append([title, *cells, "yes" if sizes[-1] <= limit else "**no**"])
    title = f"Pinned by `long-decode` at {OVERSUBSCRIPTION:g}"
    return table([title, "`--no-pack`, GB", "Packing, GB", "Target, GB", "Met"], rows)


def blocks(results: Results) -> dict[str, str]:
    """Each by the name of its marker."""
    return {
        "packing": _targets(results),
        "packed_jobs": _jobs(results),
        "packed_host": _host(results),
    }
