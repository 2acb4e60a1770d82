"""Generated parts of the documentation."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
NOT_MEASURED = "Not measured."


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    if not (body := list(rows)):
        return NOT_MEASURED
    lines = [titles, ["---"] * len(titles), *body]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def fill(page: Path, blocks: dict[str, str]) -> None:
    """Replaces what lies between a given `<!-- bench:NAME -->` and the next `<!-- /bench -->`."""
    text = re.sub(
        r"(<!-- bench:(\w+) -->).*?(<!-- /bench -->)",
        lambda match: (
            f"{match[1]}\n\n{blocks[match[2]]}\n\n{match[3]}" if match[2] in blocks else match[0]
        ),
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    page.write_text(text, encoding="utf-8")
