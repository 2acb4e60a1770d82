"""`python -m bench` with real workers and forks, on simgpu and with stand-ins for the models."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from bench import paired

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def bench(sim):
    def run(*arguments, check=True, **variables):
        env = {
            "PYTHONPATH": f"{HERE / 'bench_stand_in'}:{ROOT}",
            "CHECKOUT": ROOT,
            "CUDA_MAJOR": next((sim.build / "sim").glob("libcupti.so.*")).suffix[1:],
            "STEPS": sim.folder / "steps",
            **variables,
        }
        common = ("--build", sim.build, "--out", "my results", "--name", "run", "--tiny")
        return sim.plain(sys.executable, "-m", "bench", *common, *arguments, env=env, check=check)

    return run


def results(sim):
    rows = json.loads((sim.folder / "my results/run.json").read_text())["results"]
    return {row["variant"]: row for row in rows}


def test_single_runs_are_compared_with_the_resident_one(sim, bench):
    bench("--only", "fits", "--quick", "--extras", "stopped,noise")
    found = results(sim)
    assert list(found) == ["resident", "forefetch", "stopped", "resident-again"]
    assert all(row["identical"] and len(row["steps_ms"]) == 200 for row in found.values())


def test_the_resident_run_is_rehearsed_and_every_row_has_a_jobs_ratio(sim, bench):
    assert "ms/floor" in bench("--only", "train", "--quick", "--starts", 2).stdout
    found = results(sim)
    assert list(found) == ["resident", "forefetch", "start-2"]
    assert len(found["resident"]["rehearsal_steps_ms"]) == 4
    assert all(row["job_ratio"] for row in found.values())


def test_a_model_is_saved_once_for_all_its_cases_and_then_removed(sim, bench):
    assert "4 of 4" in bench("--only", "pretrained,pretrained-decode", "--quick").stdout
    (folder,) = (sim.folder / "steps.saved").read_text().splitlines()
    assert not Path(folder).parent.exists()


def test_a_model_that_cannot_be_saved_costs_only_its_own_cases(bench):
    result = bench("--only", "pretrained,train", "--quick", check=False, FAULT="full disk")
    assert result.returncode == 1
    assert "no space left" in result.stdout
    assert "2 of 4" in result.stdout


def test_jax_runs_in_a_fresh_interpreter_with_its_default_allocator(sim, bench):
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_UNIFIED_MEMORY": 1}
    assert "2 of 2" in bench("--only", "jax", "--quick", HAS_JAX=1, **settings).stdout
    found = results(sim)
    assert found["forefetch"]["gpu_budget"] == 220 << 20
    assert "summary" in found["forefetch"]
    for row in found.values():
        assert (row["forked"], row["variables"]) == (False, ["XLA_FLAGS"])


def test_a_missing_library_skips_only_its_workloads(bench):
    said = bench("--only", "jax,llama-cpp-token,train", "--quick").stdout
    assert "jax skipped: it needs `pip install jax`" in said
    assert "llama-cpp-token skipped: it needs `pip install llama-cpp-python" in said
    assert "2 of 2" in said


def test_a_run_in_which_everything_is_skipped_fails(bench):
    result = bench("--only", "jax", check=False)
    assert result.returncode == 1
    assert "nothing is left to run" in result.stderr


def test_another_build_runs_beside_the_first(sim, bench):
    other = sim.folder / "other build"
    for file in ("bin/forefetch", "lib/libforefetch.so"):
        (other / file).parent.mkdir(parents=True)
        shutil.copy(sim.build / file, other / file)
    variant = f"fits:other:build={other}"
    result = bench("--only", "fits", "--quick", "--steps", 3, "--counters", "--variant", variant)
    assert result.stdout.count("  summary") == 2
    assert [len(row["steps_ms"]) for row in results(sim).values()] == [3, 3, 3]
    loaded = (sim.folder / "steps.libraries").read_text().splitlines()
    assert loaded == ["", "", *(str((tree / "lib").resolve()) for tree in (sim.build, other))]


def test_under_the_gpu_script_another_build_is_checked_too(sim):
    other = sim.folder / "other"
    for file in ("bin/forefetch", "lib/libforefetch.so"):
        (other / file).parent.mkdir(parents=True)
        (other / file).write_text("managed memory: on")
        (other / file).chmod(0o755)
    env = {"PYTHONPATH": ROOT, "FOREFETCH_TEST_GPU": 1, "FOREFETCH_BUILD": sim.build.resolve()}
    command = ("-m", "bench", "--name", "run", "--variant", f"fits:other:build={other}")
    result = sim.plain(sys.executable, *command, env=env, check=False)
    assert result.returncode == 2
    assert "can use managed memory" in result.stderr


@pytest.mark.parametrize("name", ["stopped", "cupti", "allocator", "captured"])
def test_fresh_pairs_alternate_once_both_are_warm(sim, bench, name):
    bench("--only", "none", "--paired", name)
    case = paired.CASES[name]
    timed = range(paired.WARM_UP_STEPS, case.steps)
    log = [
        tuple(map(int, line.split())) for line in (sim.folder / "steps").read_text().splitlines()
    ]
    assert len({pid for pid, _ in log}) == 2 * paired.STARTS
    for start in range(0, len(log), 2 * case.steps):
        turns = log[start + 2 * paired.WARM_UP_STEPS : start + 2 * case.steps]
        pids = [pid for pid, _ in turns[:2]]
        assert turns == [(pid, step) for step in timed for pid in pids]
    row = results(sim)[case.variant]
    assert row["identical"]
    for side in ("plain_turns_ms", "tested_turns_ms"):
        assert list(map(len, row[side])) == [len(timed)] * paired.STARTS


def test_a_pair_under_a_budget_takes_it_from_a_resident_run(sim, bench):
    bench("--only", "none", "--quick", "--paired", "tight")
    row = results(sim)["paired-tight"]
    assert row["identical"]
    assert row["gpu_budget"] == pytest.approx(300 << 20, rel=0.01)
    budgets = (sim.folder / "steps.budgets").read_text().split()[-2 * paired.STARTS :]
    assert sorted(budgets) == sorted([str(row["gpu_budget"]), "None"] * paired.STARTS)


def test_a_crash_ends_its_partner_and_gives_no_ratio(sim, bench):
    result = bench("--only", "none", "--paired", "allocator", "--env", "FAULT=crash", check=False)
    assert result.returncode == 1
    assert "the model crashed" in result.stdout
    assert "the other process of the pair has gone" in result.stdout
    assert results(sim)["paired-allocator"]["floor_ratio"] is None


def test_a_pair_whose_outputs_differ_fails(bench):
    result = bench("--only", "none", "--paired", "allocator", "--env", "FAULT=wrong", check=False)
    assert result.returncode == 1
    assert "DIFFERS" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--only none", "nothing to run"),
        ("--paired stoped", "'stoped' is not one of"),
        ("--name a/b", "--out"),
        ("--env VERBOSE", "NAME=VALUE"),
        ("--sweep 2,nan", "at least 1"),
        ("--variant decode", "needs a label"),
        ("--variant decode:resident", "label of its own"),
        ("--variant decode:a:ratio=0", "at least 1"),
        ("--variant decode:a:steps=0", "0 steps"),
        ("--variant decode:a:build=nowhere", "has no bin/forefetch"),
        ("--steps 0", "0 steps"),
        ("--starts 0", "0 starts"),
    ],
)
def test_bad_arguments_are_explained(bench, arguments, complaint):
    result = bench(*arguments.split(), check=False)
    assert result.returncode == 2
    assert complaint in result.stderr


@pytest.mark.parametrize("command", ["bench --name run", "bench.managed", "bench.host_costs"])
def test_under_the_gpu_script_only_the_checked_build_is_used(sim, command):
    env = {"PYTHONPATH": ROOT, "FOREFETCH_TEST_GPU": 1, "FOREFETCH_BUILD": sim.folder / "checked"}

    def complaint(*more):
        return sim.plain(sys.executable, "-m", *command.split(), *more, env=env, check=False).stderr

    assert str(sim.folder / "checked") in complaint()
    assert "not the build that tests/gpu/run checked" in complaint("--build", "other")
