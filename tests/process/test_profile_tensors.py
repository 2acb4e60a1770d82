"""report, export and plan, on profiles with tensors whose right answers are known."""

import csv
import io
import json
from pathlib import Path

import profile_bytes as p
import pytest

pytestmark = pytest.mark.sanitize

FIXTURES = Path(__file__).parent.parent / "fixtures" / "profiles"
BASE = 0x7F0000000000
MIB = 1 << 20
BLOCK = p.allocation(0, BASE, 64 * MIB)


def report(sim, *paths):
    return json.loads(sim.cli("report", "--json", *paths).stdout)


def rows(sim, path):
    return list(csv.DictReader(io.StringIO(sim.cli("export", path).stdout)))


def columns(table, *keys):
    return [tuple(row[key] for key in keys) for row in table]


@pytest.fixture
def model(tmp_path):
    """Two weights share the page at 4 MiB, and an activation follows a gap."""
    events = [BLOCK, p.kernel_name(0, "embed"), p.kernel_name(1, "gemm")]
    events += [p.tensor(1, 0, 0, 5 * MIB), p.tensor(2, 0, 5 * MIB, 7 * MIB)]
    events += [p.tensor(3, 0, 0, 5 * MIB)]  # Announced again.
    events += [p.label(0, 0, 5 * MIB, "table", 4), p.label(0, 5 * MIB, 7 * MIB, "<b>=proj", 4)]
    for step in range(3):
        time, index = 100 * (step + 1), 2 * step
        events += [p.step(time, index), p.tensor(time + 1, 0, 16 * MIB, 4 * MIB)]
        events += [p.launch(time + 2, index, 0, [(0, 0), (0, 0, 64), (0, 0, 16 * MIB)])]
        events += [p.move(time + 3, 0, 6 * MIB, offset=6 * MIB)]
        events += [p.launch(time + 4, index + 1, 1, [(0, 0, 5 * MIB), (0, 0, 17 * MIB)])]
        events += [p.tensor_free(time + 5, 0, 16 * MIB), p.discard(time + 6, 0, 16 * MIB, 4 * MIB)]
    events += [p.miss(302, 4, 0, 0, 4 * MIB, offset=2 * MIB), p.move(302, 0, 4 * MIB, cause=1)]
    events += [p.move(310, 0, 10 * MIB, to_host=True, offset=4 * MIB)]
    return p.write(tmp_path / "model", events, engine="pinned")


def test_work_is_counted_for_the_tensor_that_it_touched(sim, model):
    found = report(sim, model)
    assert columns(found["tensors"], "tensor", "offset", "size", "count", "uses", "label") == [
        (0, 0, 5 * MIB, 1, 3, "table"),
        (1, 5 * MIB, 7 * MIB, 1, 3, "<b>=proj"),
        (2, 16 * MIB, 4 * MIB, 3, 6, None),
    ]
    figures = ("misses", "bytes_to_gpu", "bytes_to_host", "bytes_discarded")
    assert columns(found["tensors"], *figures) == [
        (1, 4 * MIB, MIB, 0),
        (0, 18 * MIB, 7 * MIB, 0),
        (0, 0, 0, 12 * MIB),
    ]
    assert found["tensors"][1]["address"] == hex(BASE + 5 * MIB)
    whole = [(1, 22 * MIB, 10 * MIB, 12 * MIB)]
    assert columns(found["allocations"], *figures) == columns([found["totals"]], *figures) == whole
    assert found["allocations"][0]["label"] == "table and 1 more"
    assert found["totals"]["tensors"] == 5
    assert [step["bytes_discarded"] for step in found["steps"]] == [0, *[4 * MIB] * 3]
    assert columns(found["labels"], "label", "bytes_to_gpu", "bytes_to_host") == [
        ("<b>=proj", 18 * MIB, 7 * MIB),
        ("table", 4 * MIB, MIB),
    ]
    assert columns(found["kernels"], "name", "bytes_to_gpu") == [
        ("embed", 4 * MIB),
        ("gemm", 18 * MIB),
    ]


def test_text_and_html_list_tensors(sim, model):
    lines = [line.split() for line in sim.cli("report", model).stdout.splitlines()]
    assert ["discarded", "12", "MiB"] in lines
    row = " ".join(lines[lines.index(["Tensors"]) + 3])
    assert row == "1 0 5242880 7 MiB 1 3 0 0 0 18 MiB 7 MiB 0 B <b>=proj"
    page = sim.cli("report", model, "--html", "-").stdout
    assert "&lt;b&gt;=proj" in page.partition("<h2>Tensors</h2>")[2].partition("<h2>")[0]
    assert "<b>" not in page


def test_exports_name_each_events_tensor(sim, model):
    last_step = [row for row in rows(sim, model) if int(row["time_ns"]) > 300]
    assert columns(last_step, "kind", "offset", "bytes", "tensor", "label") == [
        ("tensor", str(16 * MIB), str(4 * MIB), "2", ""),
        ("launch", "0", "", "0", "table"),
        ("miss", str(2 * MIB), str(4 * MIB), "0", "table"),
        ("move", "0", str(4 * MIB), "0", "table"),
        ("move", str(6 * MIB), str(6 * MIB), "1", "<b>=proj"),
        ("launch", str(5 * MIB), "", "1", "<b>=proj"),
        ("tensor_free", str(16 * MIB), "", "2", ""),
        ("discard", str(16 * MIB), str(4 * MIB), "2", ""),
        ("move", str(4 * MIB), str(10 * MIB), "1", "<b>=proj"),  # It starts in a neighbour.
    ]
    trace = json.loads(sim.cli("export", "--format", "perfetto", model).stdout)["traceEvents"]
    discards = [event["args"] for event in trace if event.get("cat") == "discard"]
    assert columns(discards, "tensor", "bytes") == [(2, 4 * MIB)] * 3


def test_a_reused_place_takes_neither_the_label_nor_the_faults_of_its_last_tensor(sim, tmp_path):
    events = [BLOCK, p.label(0, 0, 64 * MIB, "pool")]
    events += [p.tensor(10, 0, 0, 4 * MIB), p.tensor_free(20, 0, 0), p.tensor(30, 0, 0, 4 * MIB)]
    events += [p.label(0, 0, 4 * MIB, "first", 11), p.launch(12, 0, 0), p.launch(32, 1, 0)]
    # The GPU runs both launches long after the host has moved on.
    events += [p.gpu_fault(100, BASE, 0, 0, 0, 0), p.migration(101, p.HOST, 0, 4096, 2, 0, 0, 0)]
    events += [p.gpu_fault(200, BASE, 0, 0, 1, 0)] * 2
    events += [p.free(300, 0), p.migration(301, 0, p.HOST, 512, 1, 0, 0)]
    path = p.write(tmp_path / "a", events)
    found = report(sim, path)
    assert columns(found["tensors"], "label", "gpu_faults", "bytes_to_gpu", "bytes_to_host") == [
        ("pool", 2, 0, 0),
        ("first", 1, 4096, 0),
    ]
    faults = [row for row in rows(sim, path) if row["kind"] == "gpu_fault"]
    assert columns(faults, "tensor", "label") == [("0", "first"), ("1", "pool"), ("1", "pool")]


def test_a_profile_without_tensors_shows_no_trace_of_them(sim):
    path = FIXTURES / "version1.profile"
    for command in (["report"], ["report", "--html", "-"], ["export"]):
        shown = sim.cli(*command, path).stdout.replace(str(path), "").lower()
        assert "weights" in shown
        assert "tensor" not in shown
        assert "discard" not in shown
    found = report(sim, path)
    assert (found["tensors"], found["totals"]["bytes_discarded"]) == ([], None)


def test_the_version_2_fixture(sim):
    found = report(sim, FIXTURES / "version2.profile")
    assert columns(found["tensors"], "offset", "gpu_faults", "cpu_faults", "bytes_discarded") == [
        (0, 3, 0, 0),
        (8192, 0, 1, 1 << 19),
    ]
    by_kind = {row["kind"]: row for row in rows(sim, FIXTURES / "version2.profile")}
    assert len(by_kind) == 25
    assert columns([by_kind["far_cost"]], "offset", "tensor") == [("8192", "1")]


@pytest.mark.unsanitized
def test_a_full_table_keeps_the_worst_tensors_and_sums_the_rest(sim, tmp_path):
    count = 70_000
    events = [BLOCK, p.event(21, p.MOVES, True, ""), p.event(21, p.LAUNCHES, True, "")]
    for i in range(count):
        events += [p.tensor(3 * i, 0, 0, MIB + 512 * i), p.launch(3 * i + 1, i, 0, [(0, 0)])]
    events.append(p.move(3 * count, 0, MIB))
    path = tmp_path / "many"
    path.write_bytes(p.head("pinned") + p.chunk(2, b"".join(events)) + p.end(len(events)))
    tensors = report(sim, path)["tensors"]
    assert len(tensors) == 65_537
    assert columns(tensors[:2], "tensor", "count", "uses", "bytes_to_gpu", "label") == [
        (count - 1, 1, 1, MIB, None),
        (None, count - 65_536, count - 65_536, 0, "(others)"),
    ]


def test_a_compact_plan_keeps_the_tensors_of_its_device(sim, tmp_path):
    events = [p.kernel_name(0, "k"), p.event(0, 0, 100, 2, 1 << 50, 64 * MIB, False)]
    events += [p.tensor(1, 99, 0, 32 * MIB)]  # On another device.
    for i in range(8):
        events += [p.allocation(i, BASE + (i << 30), 64 * MIB), p.tensor(2, i, 0, 64 * MIB)]
    events += [p.tensor_free(3, 0, 0), p.tensor(4, 0, 0, 64 * MIB)]
    for i in range(40):
        time = 10**6 * (i + 1)
        events += [p.launch(time, i, 0, [(i % 8, 0)]), p.kernel_run(time, time + 10**6, i, 0)]
    path = p.write(tmp_path / "a", events, engine="pinned")
    sim.cli("plan", path, "--gpu-budget", "400MiB", "--link", "pcie5", "-o", "plan")
    kept = [row for row in rows(sim, "plan") if row["kind"].startswith("tensor")]
    assert columns(kept, "kind", "time_ns", "allocation") == [
        *[("tensor", "2", str(i)) for i in range(8)],
        ("tensor_free", "3", "0"),
        ("tensor", "4", "0"),
    ]
