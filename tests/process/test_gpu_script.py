"""tests/gpu/run lets only a build without managed memory near a GPU."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "gpu/run"


@pytest.fixture
def tree(tmp_path):
    """A tree that passes every check."""
    root = tmp_path / "a build"
    (root / "bin").mkdir(parents=True)
    (root / "lib").mkdir()
    (root / "lib/libforefetch.so").write_bytes(b"\0cuMemAllocManaged\0managed memory: off\0")
    write_command(root, "forefetch 1.0 (managed memory: off)")
    return root


def write_command(root, version):
    command = root / "bin/forefetch"
    command.write_text(f"#!/bin/sh\necho '{version}'\n")
    command.chmod(0o755)


def run_script(root, *command, **variables):
    return subprocess.run(
        [SCRIPT, root, *(command or ["env"])],
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
        timeout=20,
        check=False,
    )


def assert_refused(result, reason):
    assert (result.returncode, result.stdout) == (2, "")
    assert reason in result.stderr


def test_sets_the_engine_and_the_host_budget(tree):
    result = run_script(tree, FOREFETCH_ENGINE="managed")
    variables = dict(line.split("=", 1) for line in result.stdout.splitlines())
    assert variables["FOREFETCH_ENGINE"] == "pinned"
    assert variables["FOREFETCH_HOST_BUDGET"] == "48GiB"
    assert variables["FOREFETCH_BUILD"] == str(tree)


@pytest.mark.parametrize(
    "name",
    [
        "TF_FORCE_UNIFIED_MEMORY",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "XLA_CLIENT_MEM_FRACTION",
        "CUPY_ENABLE_UMP",
        "GGML_CUDA_ENABLE_UNIFIED_MEMORY",
    ],
)
def test_removes_what_would_give_a_library_managed_memory(tree, name):
    result = run_script(tree, **{name: "2"})
    assert result.returncode == 0
    assert f"{name}=" not in result.stdout


@pytest.mark.parametrize("file", ["lib/libforefetch.so", "bin/forefetch", "bin/other"])
@pytest.mark.parametrize("text", ["managed memory: on", "cuMemPrefetchAsync", "cuMemAdvise_v2"])
def test_refuses_any_file_that_can_use_managed_memory(tree, file, text):
    with (tree / file).open("a") as binary:
        binary.write(f"#\0{text}\0")
    assert_refused(run_script(tree), f"{file} can use managed memory")


def test_this_build_is_refused_exactly_when_it_has_managed_memory(sim):
    assert run_script(sim.build, "true").returncode == (2 if sim.managed else 0)


def test_refuses_a_command_that_does_not_say(tree):
    write_command(tree, "forefetch 1.0")
    assert_refused(run_script(tree), "-DFOREFETCH_MANAGED=OFF")


def test_refuses_a_tree_without_the_library(tree):
    (tree / "lib/libforefetch.so").unlink()
    assert_refused(run_script(tree), "lacks")


def test_refuses_an_unchecked_library(tree):
    assert_refused(run_script(tree, CUDA_INJECTION64_PATH="other/libforefetch.so"), "escape")


@pytest.mark.parametrize("budget", ["49GiB", "1TiB", "90%", "0GiB"])
def test_refuses_a_host_budget_that_may_be_too_large(tree, budget):
    assert_refused(run_script(tree, FOREFETCH_HOST_BUDGET=budget), "FOREFETCH_HOST_BUDGET")


def test_passes_the_status_through_and_stops_a_slow_command(tree):
    assert run_script(tree, "sh", "-c", "exit 7").returncode == 7
    assert run_script(tree, "sleep", "15", FOREFETCH_TEST_SECONDS="0.1").returncode == 124
