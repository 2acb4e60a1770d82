"""Joins the parts of a run into one file, named after the card.

Parts may come from different machines. So every row keeps the resident figures and the link rate of
its own part, and is compared with forefetch as that ran there. Where several parts have the same
case, the last one's counts.
"""

import argparse
import re
from pathlib import Path

from bench import runs
from bench.cases import FOREFETCH, PEERS
from bench.cells import figures_beside
from bench.floors import Result


def short_name(gpu: str) -> str:
    """Gives h100 for NVIDIA H100 80GB HBM3."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    return next((word for word in words if re.search(r"\d", word)), "-".join(words))


def _self_contained(part: runs.Run) -> runs.Run:
    results = runs.by_case([part])

    def completed(row: Result) -> Result:
        compared = row["variant"] in (*PEERS, "record") and (row["workload"], FOREFETCH) in results
        return row | {"beside": figures_beside(results, row)} if compared else row

    return part | {"results": list(map(completed, part["results"]))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.merge", description=__doc__)
    parser.add_argument("parts", type=Path, nargs="+", help="files from `python -m bench`")
    parser.add_argument("--out", type=Path, default=runs.FOLDER, help="folder for the result")
    arguments = parser.parse_args()
    try:
        parts = list(map(_self_contained, runs.read(arguments.parts)))
        hardware, results = parts[0]["hardware"], runs.by_case(parts)
        path = arguments.out / f"{short_name(hardware['gpu'])}.json"
        runs.write(path, hardware, results.values())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Wrote {len(results)} results to {path}.")
    print(f"Next: python -m bench.chart {path}")


if __name__ == "__main__":
    main()
