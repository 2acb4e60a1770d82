"""The commands that rewrite the docs' tables."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from bench.markdown import DOCS

RESULTS = DOCS.parent / "bench/results"
PUBLISHED = [RESULTS / f"{name}.json" for name in ("h200-noise", "h200-pairs", "h200")]


@pytest.fixture
def docs(tmp_path):
    return shutil.copytree(DOCS, tmp_path / "the docs")


def run(module, *arguments):
    command = [sys.executable, "-m", f"bench.{module}", *arguments]
    return subprocess.run(command, cwd=DOCS.parent, capture_output=True, text=True, check=False)


def chart(docs, *results):
    page = docs / "performance.md"
    done = run("chart", "--page", page, *results)
    assert done.returncode == 0, done.stderr
    return page.read_text()


def results_file(folder, rows, **hardware):
    published = json.loads(PUBLISHED[0].read_text())
    path = folder / "more.json"
    more = {"hardware": published["hardware"] | hardware, "results": rows}
    path.write_text(json.dumps(published | more))
    return path


def test_the_documented_command_gives_the_published_tables(docs):
    page = (DOCS / "performance.md").read_text()
    command = page.partition("python -m bench.chart bench/results/{")[2]
    names = command.partition("}.json")[0].split(",")
    assert chart(docs, *(RESULTS / f"{name}.json" for name in names)) == page


def test_the_published_findings_give_the_published_tables(docs):
    pages = [docs / "compatibility.md", docs / "python.md"]
    findings, link = re.search(
        r"compatibility (bench/\S+) --link (\S+)", pages[0].read_text()
    ).groups()
    assert "18 of 18" in run("compatibility", findings, "--link", link, "--docs", docs).stdout
    assert [page.read_text() for page in pages] == [(DOCS / p.name).read_text() for p in pages]


def test_one_slow_start_does_not_hide_the_cost_of_recording(docs):
    times = {"forefetch": 200, "record": 110} | {f"start-{n}": 100 for n in range(2, 6)}
    published = json.loads(PUBLISHED[-1].read_text())["results"]
    rows = [
        row | {"step_ms": times[row["variant"]]}
        for row in published
        if row["workload"] == "decode" and row["variant"] in times
    ]
    assert "| `decode` | 100.0 | 110.0 | 1.10 |" in chart(docs, results_file(docs, rows))


def test_a_paired_comparison_replaces_the_single_run(docs):
    row = {"workload": "fits", "variant": "paired-stopped", "error": None, "identical": True}
    row |= {"floor_ratio": 1.25, "interval": [1.125, 1.5], "total_ratio": 1.375}
    failed = {"workload": "train", "variant": "paired-allocator", "error": "exit status 1"}
    single = {"workload": "fits", "variant": "stopped", "error": None}
    rows = [single | {"floor_ratio": 1.5, "step_ms": 45}, row, failed | {"floor_ratio": None}]
    page = chart(docs, *PUBLISHED, results_file(docs, rows))
    assert page.count("| The same after a recording has been stopped |") == 1
    assert "stopped | 1.250 | 1.125 to 1.500 | 1.375 | identical |" in page
    assert "pluggable allocator | failed | failed | failed | failed |" in page


def test_link_rates_are_ordered_as_numbers(docs):
    slow = results_file(docs, [], link_bytes_per_second=9.5e9)
    assert "a link of 9.5 to 51.0 GB/s" in chart(docs, *PUBLISHED, slow)


@pytest.mark.parametrize("name", ["missing.json", "simgpu.json", ".gitignore"])
@pytest.mark.parametrize("module", ["chart", "compatibility"])
def test_a_wrong_file_is_named(docs, module, name):
    page = ("--page", docs / "performance.md")
    done = run(
        module, RESULTS / name, *(page if module == "chart" else ("--link=5", "--docs", docs))
    )
    assert done.returncode == 2
    assert name in done.stderr


def test_results_without_the_main_cases_do_not_empty_the_page(docs):
    page = docs / "performance.md"
    assert "empty the page" in run("chart", "--page", page, results_file(docs, [])).stderr
    assert page.read_text() == (DOCS / page.name).read_text()


def test_findings_about_programs_leave_the_table_of_features(docs):
    finding = {"program": "A", "identical": True, "streams": True, "quiet_card": True}
    finding |= {"footprint": 3 * 10**9, "gpu_budget": 2 * 10**9}
    finding |= {"resident_steps_ms": [99] * 4 + [5] * 8, "steps_ms": [99] * 4 + [30] * 8}
    (docs / "findings").write_text(json.dumps(finding) + "\n")
    assert "1 of 1" in run("compatibility", docs / "findings", "--link=50", "--docs", docs).stdout
    assert (
        "| A | identical | streams | 5.0 | 30.0 | 1.5 |" in (docs / "compatibility.md").read_text()
    )
    assert (docs / "python.md").read_text() == (DOCS / "python.md").read_text()
