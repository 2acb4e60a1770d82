"""Reads profiles through the command, so that the format has one reader."""

import csv
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from forefetch._library import Error, command_path

Columns = dict[str, list[int | str | None]]

_NUMBER_COLUMNS = re.compile(r".*_ns|address|allocation|offset|bytes|count|launch|stream|tensor")
# The export puts this in front of text that a spreadsheet would run as a formula.
_FORMULA_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")


def _cell(column: str, text: str) -> int | str | None:
    if not text:
        return None
    if _NUMBER_COLUMNS.fullmatch(column):
        return int(text, 0)
    return sys.intern(_FORMULA_GUARD.sub("", text))


def _columns(rows: Iterator[list[str]], kinds: Collection[str] | None) -> Columns:
    columns: Columns = {name: [] for name in next(rows, [])}
    for row in rows:
        cells = dict(zip(columns, row, strict=True))
        if kinds is None or cells["kind"] in kinds:
            for name, text in cells.items():
                columns[name].append(_cell(name, text))
    return columns


def read_profile(path: str | os.PathLike[str], kinds: Collection[str] | None = None) -> Columns:
    """A profile's events as columns, ready for `pandas.DataFrame`.

    `kinds` keeps only some, as in `["gpu_fault"]`. An incomplete profile gives what it has, with
    a warning.
    """
    command = [str(command_path()), "export", "--format", "csv", str(Path(path).absolute())]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as table:
        export = subprocess.run(command, stdout=table, stderr=subprocess.PIPE, check=False)
        message = export.stderr.decode(errors="replace").strip()
        if export.returncode:
            raise Error(message or f"forefetch export ended with status {export.returncode}")
        if message:
            warnings.warn(message, stacklevel=2)
        table.seek(0)
        return _columns(csv.reader(table), [kinds] if isinstance(kinds, str) else kinds)
