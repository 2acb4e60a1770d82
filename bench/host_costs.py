"""Runs the host benchmarks on simgpu, and writes bench/results/host.json and its table."""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from bench.build import BuildError, add_build_option, has_managed_memory, simulated_environment
from bench.markdown import DOCS, fill, table

_REPETITIONS = 5
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6}
_TITLES = {
    "AllocateAndFree/4096": "`cudaMalloc` and `cudaFree`, 4 KiB",
    "AllocateAndFree/20971520": "`cudaMalloc` and `cudaFree`, 20 MiB",
    "AllocateAndFreeInStream/4096": "`cudaMallocAsync` and `cudaFreeAsync`, 4 KiB",
    "AllocateAndFreeInStream/20971520": "`cudaMallocAsync` and `cudaFreeAsync`, 20 MiB",
    "ReportTensor/8192": "PyTorch's two reports of a tensor, 8 KiB",
    "ReportTensor/20971520": "PyTorch's two reports of a tensor, 20 MiB",
    "LaunchBare": "A driver call that does nothing",
    "LaunchWhenAllFits": "A launch when all fits",
    "LaunchWhenReplaying": "A launch while a plan is replayed",
    "FindTheCycle/10000": "Finding a cycle of 10,000 launches",
    "FindTheCycle/100000": "Finding a cycle of 100,000 launches",
    "PlanTheCycle/10000": "Planning 10,000 launches",
    "PlanTheCycle/100000": "Planning 100,000 launches",
}


def _measure(build: Path, engine: str) -> dict[str, float]:
    """The median CPU nanoseconds of each benchmark."""
    reply = subprocess.run(
        [
            build / "bench" / "host_bench",
            "--benchmark_format=json",
            "--benchmark_min_time=0.1",
            f"--benchmark_repetitions={_REPETITIONS}",
        ],
        env=simulated_environment(build) | {"FOREFETCH_ENGINE": engine},
        stdout=subprocess.PIPE,
        check=True,
    )
    return {
        run["run_name"]: round(run["cpu_time"] * _NANOSECONDS[run["time_unit"]], 1)
        for run in json.loads(reply.stdout)["benchmarks"]
        if run.get("aggregate_name") == "median"
    }


def _duration(nanoseconds: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if nanoseconds >= 0.9995 * scale:
            return f"{nanoseconds / scale:.3g} {unit}"
    return f"{nanoseconds:.3g} ns"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_costs", description=__doc__)
    add_build_option(parser)
    build = parser.parse_args().build
    if not (build / "bench" / "host_bench").exists():
        parser.error(f"build it first: cmake --build {build} --target host_bench")
    try:
        engines = ["managed", "pinned"] if has_managed_memory(build) else ["pinned"]
        times = {engine: _measure(build, engine) for engine in engines}
    except BuildError as error:
        parser.error(str(error))

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware: dict[str, Any] = {
        "cpu": model[1] if model else "unknown",
        "cores": os.cpu_count(),
        "load_average": round(os.getloadavg()[0], 1),
    }
    results = [
        {"benchmark": name, "engine": engine, "cpu_ns": times[engine][name]}
        for name in _TITLES
        for engine in engines
    ]
    text = json.dumps({"hardware": hardware, "results": results}, indent=1)
    (Path(__file__).parent / "results" / "host.json").write_text(text + "\n")
    rows = [
        [title, *(_duration(times[e][name]) for e in engines)] for name, title in _TITLES.items()
    ]
    page = table(["CPU time of", *engines], rows)
    page += "\n\n{cpu}, {cores} cores, load average {load_average}.".format(**hardware)
    fill(DOCS / "performance.md", {"host": page})
    print(page)


if __name__ == "__main__":
    main()
