"""report and export, on profiles whose right answers are known."""

import csv
import html.parser
import io
import itertools
import json
import sys
from pathlib import Path

import profile_bytes as p
import pytest

pytestmark = pytest.mark.sanitize

FIXTURE = Path(__file__).parent.parent / "fixtures" / "profiles" / "version1.profile"
BASE = 0x7F0000000000


def report(sim, *paths):
    return json.loads(sim.cli("report", "--json", *paths).stdout)


def rows(sim, path):
    return list(csv.DictReader(io.StringIO(sim.cli("export", "--format", "csv", path).stdout)))


def traffic(found):
    return {
        (r["from"], r["to"], r["cause"], r["counted_from"]): r["bytes"] for r in found["traffic"]
    }


def test_csv_has_a_row_for_each_event_of_the_fixture(sim):
    by_kind = {row["kind"]: row for row in rows(sim, FIXTURE)}
    assert len(by_kind) == 22
    assert {key: value for key, value in by_kind["gpu_fault"].items() if value} == {
        "kind": "gpu_fault",
        "time_ns": "10",
        "duration_ns": "2",
        "device": "gpu0",
        "address": "0x7f0000001000",
        "allocation": "7",
        "offset": "4096",
        "count": "3",
        "launch": "0",
        "kernel": "scale",
        "access": "write",
        "label": "weights",
    }
    assert (by_kind["migration"]["source"], by_kind["migration"]["cause"]) == (
        "gpu1",
        "driver_prefetch",
    )


def test_gpu_work_belongs_to_the_step_that_launched_it(sim, tmp_path):
    events = [p.allocation(0, BASE, 4096), p.kernel_name(0, "_Z3addPf"), p.kernel_name(1, "mul")]
    events += [p.range_begin(0, 0, "all"), p.range_begin(5, 1, "second")]
    for index in range(3):  # The host is long done when the GPU starts.
        start = 1000 * (index + 1)
        events += [p.step(10 * index + 1, index), p.launch(10 * index + 2, index, index % 2)]
        events += [p.kernel_run(start, start + 100 * (index + 1), index, index % 2)]
        events += [p.gpu_fault(start + 1, BASE, 0, 0, index, index % 2)] * (index + 1)
    events += [p.range_end(15, 2)]
    found = report(sim, p.write(tmp_path / "a", events))

    assert [(s["name"], s["gpu_faults"]) for s in found["steps"][1:]] == [
        ("1", 1),
        ("2", 2),
        ("3", 3),
    ]
    assert {r["name"]: r["gpu_faults"] for r in found["ranges"]} == {"all": 6, "second": 2}
    add = found["kernels"][0]
    assert (add["name"], add["launches"], add["gpu_faults"]) == ("add", 2, 4)
    assert (add["gpu_ns"], add["min_ns"], add["mean_ns"], add["max_ns"]) == (400, 100, 200, 300)
    assert found["allocations"][0]["gpu_faults"] == found["faults"][0]["gpu_faults"] == 6


def test_a_kernels_runs_in_graphs_count_as_launches(sim, tmp_path):
    runs = [p.kernel_run(10 * index, 10 * index + 5, index, 0) for index in range(4)]
    found = report(sim, p.write(tmp_path / "a", [p.kernel_name(0, "k"), p.launch(0, 0, 0), *runs]))
    assert [(k["launches"], k["gpu_ns"], k["mean_ns"]) for k in found["kernels"]] == [(4, 20, 5)]


def test_an_engines_transfer_is_counted_once(sim, tmp_path):
    shared = [p.allocation(0, BASE, 100), p.move(1, 0, 100), p.copy(30, 4, p.HOST, 0, 7)]
    pinned = [p.copy(1, None, p.HOST, 0, 100), p.move(20, 0, 100, to_host=True, clean=True)]
    pinned += [p.label(0, 0, 30, "bias"), p.label(0, 30, 70, "weight"), p.miss(1, 0, 0, 0, 100)]
    found = report(sim, p.write(tmp_path / "a", shared + pinned, engine="pinned"))
    own_copy = {("host", "GPU 0", "copy", "CUPTI"): 7}
    assert traffic(found) == {("host", "GPU 0", "plan", "engine"): 100, **own_copy}
    assert (found["totals"]["bytes_to_host"], found["totals"]["bytes_found_clean"]) == (0, 100)
    assert {r["label"]: r["bytes_to_gpu"] for r in found["labels"]} == {"weight": 70, "bias": 30}
    assert found["allocations"][0]["misses"] == 1
    assert "pinned engine" in found["why_empty"]["faults"]

    found = report(sim, p.write(tmp_path / "b", [*shared, p.migration(1, p.HOST, 0, 100, 1)]))
    assert traffic(found) == {("host", "GPU 0", "prefetch", "CUPTI"): 100, **own_copy}


def test_ranks_merge_by_the_identity_of_their_cards(sim, tmp_path):
    events = [p.migration(1, 0, 1, 10, 2), p.all_reduce(0, 64)]
    first = p.write(tmp_path / "0", events, rank=0, uuids=("GPU-a", "GPU-b"))
    second = p.write(tmp_path / "1", events, rank=1, uuids=("GPU-b", "GPU-a"))
    assert traffic(report(sim, first, second, first)) == {
        ("GPU 0", "GPU 1", "fault", "CUPTI"): 10,
        ("GPU 1", "GPU 0", "fault", "CUPTI"): 10,
        ("GPU 0", "NCCL group", "all_reduce", "NCCL call arguments"): 64,
        ("GPU 1", "NCCL group", "all_reduce", "NCCL call arguments"): 64,
    }


def test_what_was_not_recorded_is_never_zero(sim, tmp_path):
    missing = {p.FAULTS: "no CUPTI here", p.GPU_TIMES: "no CUPTI here"}
    path = p.write(tmp_path / "a", [p.launch(1, 0, 0)], missing)
    found = report(sim, path)
    assert found["totals"]["launches"] == 1
    assert found["totals"]["gpu_faults"] is found["kernels"][0]["gpu_ns"] is None
    assert "Faults were not recorded: no CUPTI here" in sim.cli("report", path).stdout
    assert "no CUPTI here" in sim.cli("export", path).stderr


def test_users_text_stays_text(sim, tmp_path):
    text = '=1+1,"\n</td><script>alert(1)</script>\x1b[2J\\'
    events = [p.allocation(0, BASE, 4096), p.kernel_name(0, text.encode() + b"\xff")]
    events += [
        p.label(0, 0, 4096, text),
        p.range_begin(0, 0, text),
        p.gpu_fault(1, BASE, 0, 0, 0, 0),
    ]
    path = p.write(tmp_path / "a", events, program=text, engine=text)

    assert rows(sim, path)[-1]["label"] == "'" + text
    assert report(sim, path)["kernels"][0]["name"] == text + "?"
    assert "\x1b" not in sim.cli("report", path).stdout
    assert json.loads(sim.cli("export", "--format", "perfetto", path).stdout)["traceEvents"]

    sim.cli("report", path, "--html", "page.html")
    tags = {}
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.setdefault(tag, {}).update(attributes)
    parser.feed((tmp_path / "page.html").read_text())
    assert {"svg", "path", "table"} <= tags.keys()
    assert "script" not in tags
    assert not any({"src", "href"} & attributes.keys() for attributes in tags.values())


@pytest.mark.unsanitized
def test_names_that_would_demangle_to_terabytes_stay_mangled(sim, tmp_path):
    # Each type is a template of the one before it, twice over. A pack is searched with no output.
    earlier = [a + b for a in ("", "1") for b in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"][:40]
    plain = "_Z1f1AIiiE" + "".join(f"S_IS{n}_S{n}_E" for n in earlier)
    pack = "_Z1fDp1BI1AIiiE" + "".join(f"S0_IS{n}_S{n}_E" for n in earlier[1:]) + "E"
    events = []
    for index, name in enumerate([plain, pack, "_Z3addPf"]):
        events += [p.kernel_name(index, name), p.launch(0, index, index)]
    found = report(sim, p.write(tmp_path / "a", events))
    assert {kernel["name"] for kernel in found["kernels"]} == {plain, pack, "add"}


def test_a_name_that_kills_the_demangler_spares_the_next_whatever_is_inherited(sim, tmp_path):
    earlier = [a + b for a in ("", "1") for b in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"][:40]
    bomb = "_Z1f1AIiiE" + "".join(f"S_IS{n}_S{n}_E" for n in earlier)
    events = []
    for index, name in enumerate(["_Z3mulPf", bomb, "_Z3addPf"]):
        events += [p.kernel_name(index, name), p.launch(0, index, index)]
    start = (
        "import os, signal, sys;"
        "signal.signal(signal.SIGVTALRM, signal.SIG_IGN);"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM]);"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = (sim.command, "report", "--json", p.write(tmp_path / "a", events))
    found = json.loads(sim.plain(sys.executable, "-c", start, *command).stdout)
    assert {kernel["name"] for kernel in found["kernels"]} == {"mul", bomb, "add"}


def test_trace_slices_never_overlap_on_a_track(sim, tmp_path):
    runs = [p.kernel_run(start, start + 25, 0, 0) for start in (30, 0, 20, 10, 40)]
    path = p.write(tmp_path / "a", [p.kernel_name(0, "k"), p.range_end(0, 0), *runs])
    sim.cli("export", "--format", "perfetto", path, "-o", "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X"}
    slices = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert len(slices) == 5
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(slices))


def test_an_empty_range_ends_after_it_begins_in_a_trace(sim, tmp_path):
    edges = [p.range_begin(5, 0, "empty"), p.range_end(5, 0)]
    edges += [p.range_begin(5, 0, "next"), p.range_end(9, 0)]
    trace = sim.cli("export", "--format", "perfetto", p.write(tmp_path / "a", edges)).stdout
    times = [(e["ph"], e["ts"]) for e in json.loads(trace)["traceEvents"] if e["ph"] != "M"]
    assert times == [("B", 0.005), ("E", 0.006), ("B", 0.006), ("E", 0.009)]


@pytest.mark.parametrize("command", ["report", "export"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"PK\x03\x04" + data, "not a forefetch profile"),
        (lambda data: data[:8] + b"\x09" + data[9:], "version 9"),
        (lambda data: data[:200] + b"??" + data[202:], "damaged at byte"),
    ],
)
def test_bad_input_is_named(sim, tmp_path, command, change, message):
    (tmp_path / "bad").write_bytes(change(FIXTURE.read_bytes()))
    result = sim.cli(command, "bad", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_cut_profile_is_read_and_called_incomplete(sim, tmp_path):
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:-1])
    result = sim.cli("report", "cut")
    assert "incomplete" in result.stderr
    assert "cut (incomplete)" in result.stdout
    found = report(sim, "cut")
    assert (found["complete"], found["totals"]["gpu_faults"]) == (False, 3)


def test_output_never_replaces_a_profile_or_fails_silently(sim, tmp_path):
    path = p.write(tmp_path / "a", [])
    before = path.read_bytes()
    for arguments in (("export", path, "-o", path), ("report", "--html", path, FIXTURE)):
        assert "would be overwritten" in sim.cli(*arguments, check=False).stderr
    assert path.read_bytes() == before
    newer = before[:8] + b"\x09" + before[9:]
    path.write_bytes(newer)
    assert "would be overwritten" in sim.cli("export", FIXTURE, "-o", path, check=False).stderr
    assert path.read_bytes() == newer
    assert "No space" in sim.cli("export", FIXTURE, "-o", "/dev/full", check=False).stderr


@pytest.mark.unsanitized
def test_ten_million_events_are_read_in_bounded_memory(sim, tmp_path):
    block = b"".join(p.gpu_fault(i, BASE + (i << 21), 0, 0, i, 0) for i in range(100_000))
    path = tmp_path / "large"
    with path.open("wb") as file:
        file.writelines([p.head(), p.chunk(2, p.event(21, p.FAULTS, True, ""))])
        file.writelines([p.chunk(2, block)] * 100 + [p.end(10_000_001)])
    limit = 100 << 20
    assert path.stat().st_size > 2 * limit
    result = sim.plain("sh", "-c", f'ulimit -v {limit >> 10}; exec "$0" report large', sim.command)
    path.unlink()
    assert "10,000,000" in result.stdout
    assert "50%" in result.stderr
