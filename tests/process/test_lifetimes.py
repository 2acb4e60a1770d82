"""Several devices, resets, the program's own errors, and exit."""

import pytest
from scenarios import reference, same_as_large_card, squeezed

TWO = {"SIMGPU_DEVICES": 2}
LIVE = ("allocations", "handles", "mappings", "reservations", "events")


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("two-devices", marks=pytest.mark.sanitize),
        "peer-reads",
        "copies-between-devices",
    ],
)
def test_streaming_beside_another_device(sim, engine, scenario):
    assert same_as_large_card(sim, engine, "lifetimes", scenario, env=TWO).summary["prefetches"] > 0


@pytest.mark.parametrize("scenario", ["peer-work-pending", "peer-work-pending-at-free"])
def test_memory_stays_put_under_a_peers_kernels(sim, engine, scenario):
    same_as_large_card(sim, engine, "lifetimes", scenario, env={"SIMGPU_SEED": 5, **TWO})


def test_async_memory_is_on_its_streams_device(sim, engine):
    result = same_as_large_card(sim, engine, "lifetimes", "stream-of-another-device", env=TWO)
    assert result.stdout == "device 1\n"


@pytest.mark.sanitize
@pytest.mark.parametrize("scenario", ["reset", "own-context"])
def test_the_end_of_a_context_empties_the_pool(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "lifetimes", scenario)
    assert result.summary["plans"] >= 2
    assert {kind: result.stats[f"live_{kind}"] for kind in LIVE} == dict.fromkeys(LIVE, 0)


@pytest.mark.sanitize
def test_exit_with_live_threads_and_late_frees(sim, engine):
    command = ("lifetimes", "exit-with-live-threads")
    result = squeezed(sim, engine, *command, check=False)
    assert result.returncode == 7, result.stderr
    assert result.stdout == reference(sim, *command, check=False).stdout != ""
    assert result.summary["prefetches"] > 0


@pytest.mark.sanitize
def test_the_programs_own_fault_reaches_it(sim, engine):
    result = squeezed(sim, engine, "lifetimes", "own-fault", env={"FOREFETCH_HOST_BUDGET": "1G"})
    assert result.stdout.split() == ["700"] * 17
    assert result.summary["prefetches"] > 0


@pytest.mark.parametrize(
    ("scenario", "moves"), [("no-threads", False), ("no-thread-to-learn", True)]
)
def test_a_process_that_may_start_no_thread_only_runs_slower(sim, engine, scenario, moves):
    result = same_as_large_card(sim, engine, "lifetimes", scenario)
    assert result.stderr.count("cannot start the thread") == 1
    assert result.summary["peak_host_bytes"] > 0
    assert result.summary["plans"] == 0
    assert engine == "managed" or (result.summary["prefetches"] > 0) == moves
