"""What holds memory or a context lets go when it ends, and not before."""

import pytest
from measures import assert_streams
from scenarios import MIB, reference, same_as_large_card, squeezed

# Of 14 layers of 4 MiB, 8 fit, and 5 of those are in transit. One more is allowed for.
NEAR_THE_OVERFLOW = 48 * MIB


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("executable-outlives-graph", marks=pytest.mark.sanitize),
        "clone-outlives-graph",
        "graph-built-by-hand",
        "textures",
    ],
)
def test_memory_stays_valid_for_its_last_holder_and_then_streams_again(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "leases", scenario)
    if scenario == "textures":
        assert engine == "managed" or result.summary["escapes"] > 0
    else:
        assert result.summary["graphs_cut"] > 0
    assert_streams(result, NEAR_THE_OVERFLOW)


def test_a_failed_capture_holds_nothing(sim, engine):
    result = squeezed(sim, engine, "leases", "failed-capture")
    assert result.stdout == reference(sim, "leases", "failed-capture").stdout != ""
    assert_streams(result, NEAR_THE_OVERFLOW)


@pytest.mark.parametrize("scenario", ["null-function", "doubtful-words"])
def test_a_launch_that_cannot_reach_memory_holds_none(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "leases", scenario, env={"SIMGPU_DEVICES": 2})
    assert result.summary["escapes"] == 0
    assert_streams(result, NEAR_THE_OVERFLOW)


@pytest.mark.sanitize
@pytest.mark.parametrize("scenario", ["contexts-beside-streams", "context-ends-during-wait"])
def test_a_context_may_end_while_another_thread_is_in_a_call(sim, engine, scenario):
    # glibc then spoils freed memory, so that a build with no sanitizer may notice too.
    env = {"MALLOC_PERTURB_": 165}
    result = same_as_large_card(sim, engine, "leases", scenario, env=env, memory="64MiB")
    assert result.stats["calls"]["cuCtxDestroy"] > 0


def test_a_copy_from_freed_memory_gets_the_drivers_error(sim):
    result = same_as_large_card(sim, "pinned", "leases", "copies-from-freed")
    assert result.stdout.splitlines()[0].split() == ["1"] * 12
    assert result.summary["prefetches"] > 0


@pytest.mark.managed
def test_a_copy_from_freed_managed_memory_harms_nothing_else(sim):
    """A freed allocation may still lie in a managed block, so the driver may allow the copy."""
    result = squeezed(sim, "managed", "leases", "copies-from-freed")
    errors, *hashes = result.stdout.splitlines()
    assert set(errors.split()) <= {"0", "1"}
    assert hashes == reference(sim, "leases", "copies-from-freed").stdout.splitlines()[1:] != []
    assert result.summary["prefetches"] > 0


def test_allocations_whose_sizes_hash_alike_stay_apart(sim, engine):
    result = same_as_large_card(sim, engine, "leases", "colliding-sizes")
    assert result.summary["prefetches"] > 0
    assert result.summary["allocated_bytes"] == 0
