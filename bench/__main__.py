"""Measures forefetch's pinned engine and its peers against the floor, on a real GPU."""

import argparse
import math
import signal
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from bench import cases, console, metrics, paired, runs, saved_models
from bench.build import add_build_option
from bench.runner import WorkerError
from bench.suite import Suite

_Value = TypeVar("_Value")
_GROUPS = {"headline": cases.HEADLINES, "runtimes": tuple(cases.GRAPHS_AND_RUNTIMES)}


def _explained(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """argparse would replace a ValueError's message with the function's name."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _list_of(parse: Callable[[str], _Value]) -> Callable[[str], list[_Value]]:
    return _explained(lambda text: [] if text == "none" else list(map(parse, text.split(","))))


def _subset(what: str, choices: Collection[str]) -> dict[str, Any]:
    """The type and help of an option that lists some of `choices`."""

    def parse(name: str) -> str:
        if name not in choices:
            raise ValueError(f"'{name}' is not one of {', '.join(choices)}")
        return name

    return {"type": _list_of(parse), "help": f"{what}: none, or of {', '.join(choices)}"}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add_build_option(parser)
    add("--name", required=True, help="results go to NAME.json")
    add("--out", type=Path, default=runs.FOLDER, help="folder for results")
    choices = [*_GROUPS, *cases.WORKLOADS]
    add("--only", default=list(cases.WORKLOADS), **_subset("workloads", choices))
    add("--peers", **_subset("peers", cases.PEERS))
    add("--extras", **_subset("further cases", cases.EXTRAS))
    add("--paired", default=[], **_subset("overheads to measure in turns", paired.CASES))
    add("--starts", type=int, help="process starts of each headline workload (5)")
    add(
        "--sweep",
        type=_list_of(cases.parse_ratio),
        help="ratios for prefill, decode (1.1,1.3,2,3)",
    )
    add("--quick", action="store_true", help="no peers, extras, starts or sweep unless named")
    add("--steps", type=int, help="the most steps that a case takes")
    add("--counters", action="store_true", help="print forefetch's counters, by step and in all")
    add(
        "--variant",
        type=_explained(cases.parse_variant),
        action="append",
        default=[],
        metavar="WORKLOAD:LABEL[:KEY=VALUE]...",
        help="one more forefetch case; a key is ratio, steps, build or an environment variable",
    )
    add(
        "--env",
        type=_explained(cases.parse_setting),
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for every forefetch case",
    )
    add("--seconds", type=float, default=math.inf, help="start no case after this long")
    add("--tiny", action="store_true", help="check the harness with tiny models on the CPU")
    arguments = parser.parse_args()
    full = {"peers": cases.PEERS, "extras": cases.EXTRAS, "starts": 5, "sweep": [1.1, 1.3, 2, 3]}
    quick = {"peers": [], "extras": [], "starts": 1, "sweep": []}
    for name, default in (quick if arguments.quick else full).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    grouped = [name for group in arguments.only for name in _GROUPS.get(group, ())]
    arguments.only = [*grouped, *(name for name in arguments.only if name not in _GROUPS)]
    if arguments.starts < 1:
        parser.error(f"a case cannot have {arguments.starts} starts")
    if not (arguments.only or arguments.variant or arguments.paired):
        parser.error("--only none leaves nothing to run without --variant or --paired")
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"a case cannot have {arguments.steps} steps")
    if Path(arguments.name).name != arguments.name:
        parser.error("--name is a file's name; give its folder with --out")
    if not (arguments.build / "bin/forefetch").is_file():
        parser.error(f"{arguments.build} has no bin/forefetch; run make, or pass --build")
    return arguments


def _installed(names: list[str]) -> list[str]:
    """Each workload once, less those whose libraries are missing."""
    missing = {name: cases.missing_packages(name) for name in names}
    for name, packages in missing.items():
        if packages:
            console.print_missing(name, packages)
    return [name for name, packages in missing.items() if not packages]


def main() -> int:
    arguments = _parse_arguments()
    # A run that is stopped still removes its saved models.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    comparisons = [paired.CASES[name] for name in dict.fromkeys(arguments.paired)]
    dependent = [case for case in arguments.variant + comparisons if case.needs]
    names = [*arguments.only, *(case.workload for case in dependent)]
    planned = cases.plan(
        _installed(names),
        peers=arguments.peers,
        extras=arguments.extras,
        starts=arguments.starts,
        sweep=arguments.sweep,
        variants=arguments.variant,
        most_steps=arguments.steps,
    )
    if not (planned or comparisons):
        print("bench: nothing is left to run", file=sys.stderr)
        return 1
    arguments.out.mkdir(parents=True, exist_ok=True)
    stem = arguments.out / arguments.name
    with (
        tempfile.TemporaryDirectory(prefix="forefetch-bench-") as scratch,
        saved_models.temporary_folder() as models,
    ):
        suite = Suite(
            build=arguments.build,
            stem=stem,
            scratch=Path(scratch),
            models=Path(models),
            environment=dict(arguments.env),
            tiny=arguments.tiny,
            counters=arguments.counters,
        )
        try:
            results = suite.run(planned, comparisons, arguments.seconds)
        except WorkerError as error:
            print(f"bench: {error}", file=sys.stderr)
            return 1
    good = sum(map(metrics.is_correct, results))
    total = len(planned) + len(comparisons)
    print(f"{good} of {total} cases ran and matched. Wrote {stem}.json and {stem}.log.")
    print(f"Next: python -m bench.chart {stem}.json")
    return int(good != total)


if __name__ == "__main__":
    sys.exit(main())
