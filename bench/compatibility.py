"""Rewrites the tables of docs/compatibility.md and docs/python.md from the GPU tests' findings.

Where a program or a way of loading appears more than once, the last finding counts. A table for
which there is no finding is left as it is.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

from bench.markdown import DOCS, fill, table
from bench.metrics import steady

_WAYS = {
    "preload": "`forefetch run`",
    "install": "`install()`",
    "preload+install": "Both",
    "memory_pool": "Inside `memory_pool()`",
}
_FEATURES = {
    "oversubscription": "More than the budget",
    "out_of_memory": "Running out raises, and the program goes on",
    "statistics": "PyTorch's memory statistics",
    "empty_cache": "`empty_cache` returns memory",
    "cudnn_benchmark": "cuDNN benchmark mode",
    "torch_compile": "`torch.compile`",
    "graphs": "CUDA graphs",
    "backward_threads": "Covers backward threads",
    "wait_stream": "Other streams, with `wait_stream`",
    "record_stream": "Other streams, with `record_stream`",
}


def _streams(finding: dict[str, Any]) -> bool:
    """Whether it fetched ahead, and moved at least half of its overflow in an average step."""
    overflow = finding["footprint"] - finding["gpu_budget"]
    moved = finding["summary"]["bytes_to_gpu"] / len(finding["steps_ms"])
    return bool(finding["summary"]["prefetches"] > 0 and moved >= overflow / 2)


def _program_row(finding: dict[str, Any], link_rate: float) -> list[str]:
    resident_ms = statistics.median(steady(finding["resident_steps_ms"]))
    step_ms = statistics.median(steady(finding["steps_ms"]))
    link_ms = (finding["footprint"] - finding["gpu_budget"]) / link_rate * 1e3
    return [
        finding["program"],
        "identical" if finding["identical"] else "**not identical**",
        "streams" if _streams(finding) else "placed",
        f"{resident_ms:.1f}",
        f"{step_ms:.1f}",
        f"{step_ms / max(resident_ms, link_ms):.1f}",
    ]


def _programs_table(programs: dict[str, dict[str, Any]], link_rate: float) -> str:
    rows = [_program_row(programs[name], link_rate) for name in sorted(programs)]
    return table(["Program", "Results", "Data", "Resident, ms", "forefetch, ms", "÷ floor"], rows)


def _features_table(ways: dict[str, dict[str, str]]) -> str:
    rows = [
        [title, *(ways.get(way, {}).get(name, "not run").partition(":")[0] for way in _WAYS)]
        for name, title in _FEATURES.items()
    ]
    return table(["On a real GPU, pinned engine", *_WAYS.values()], rows)


def _read_findings(path: Path) -> list[dict[str, Any]]:
    try:
        return [dict(json.loads(line)) for line in path.read_text().splitlines()]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a gpu-tests.jsonl: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.compatibility", description=__doc__)
    parser.add_argument("findings", type=Path, nargs="+", help="gpu-tests.jsonl")
    parser.add_argument("--link", type=float, required=True, help="the link's rate in GB/s")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the two pages")
    arguments = parser.parse_args()
    if not 0 < arguments.link < math.inf:
        parser.error(f"--link is a rate in GB/s, not {arguments.link}")
    try:
        findings = [each for path in arguments.findings for each in _read_findings(path)]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    programs = {each["program"]: each for each in findings if "program" in each}
    # A program that was told not to stream says nothing about compatibility.
    programs = {name: each for name, each in programs.items() if not each.get("opted_out")}
    ways = {each["way"]: each["features"] for each in findings if "way" in each}
    if not (programs or ways):
        parser.error("these files have no finding about a program or a way of loading")
    if programs:
        page = arguments.docs / "compatibility.md"
        fill(page, {"programs": _programs_table(programs, arguments.link * 1e9)})
        quiet = sum(bool(each.get("quiet_card")) for each in programs.values())
        print(f"Wrote {page}. {quiet} of {len(programs)} programs were timed on a quiet card.")
    if ways:
        page = arguments.docs / "python.md"
        fill(page, {"features": _features_table(ways)})
        print(f"Wrote {page}.")


if __name__ == "__main__":
    main()
