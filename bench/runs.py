"""The file in which a run's results are kept."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.floors import Result

FOLDER = Path(__file__).parent / "results"

Run = dict[str, Any]
Results = dict[tuple[str, str], Result]


def write(path: Path, hardware: dict[str, Any], results: Iterable[Result]) -> None:
    """Replaces the file in one step, with a result on each line."""
    rows = ",\n".join(map(json.dumps, results))
    draft = path.with_suffix(".tmp")
    draft.write_text(
        f'{{"hardware": {json.dumps(hardware)},\n"engine": "pinned",\n"results": [\n{rows}\n]}}\n'
    )
    draft.replace(path)


def _read_one(path: Path) -> Run:
    with contextlib.suppress(ValueError):
        run = json.loads(path.read_text())
        if isinstance(run, dict) and run.keys() >= {"engine", "hardware", "results"}:
            return run
    raise ValueError(f"{path} was not written by `python -m bench`")


def read(paths: Sequence[Path]) -> list[Run]:
    """Reads runs of one kind of card. Raises OSError or ValueError."""
    runs = list(map(_read_one, paths))
    if len({run["hardware"]["gpu"] for run in runs}) > 1:
        raise ValueError("these results come from different GPUs")
    return runs


def by_case(runs: Sequence[Run]) -> Results:
    """Each result by its workload and variant. The last run that has a case gives it."""
    return {(row["workload"], row["variant"]): row for run in runs for row in run["results"]}


def link_rates(runs: Sequence[Run]) -> list[float]:
    """Every rate on which a floor rests, in rising order. A merged run has several."""
    key = "link_bytes_per_second"
    rates = {row[key] for run in runs for row in run["results"] if key in row}
    return sorted(rates or {run["hardware"][key] for run in runs})
