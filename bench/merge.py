"""Joins the parts of a run into one file, named after the card.

Every row keeps the resident figures of its own part, and its link rate unless a case streamed
faster. Where several parts have the same case, the last one's counts.
"""

import argparse
import re
from pathlib import Path

from bench import runs


def short_name(gpu: str) -> str:
    """Gives h100 for NVIDIA H100 80GB HBM3."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    return next((word for word in words if re.search(r"\d", word)), "-".join(words))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.merge", description=__doc__)
    parser.add_argument("parts", type=Path, nargs="+", help="files from `python -m bench`")
    parser.add_argument("--out", type=Path, default=runs.FOLDER, help="folder for the result")
    arguments = parser.parse_args()
    try:
        parts = runs.read(arguments.parts)
        hardware, results = parts[0]["hardware"], runs.by_case(parts)
        path = arguments.out / f"{short_name(hardware['gpu'])}.json"
        runs.write(path, hardware, results.values())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Wrote {len(results)} results to {path}.")
    print(f"Next: python -m bench.chart {path}")


if __name__ == "__main__":
    main()
