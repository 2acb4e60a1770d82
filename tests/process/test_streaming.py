"""The rules that keep moving data correct, and loops that make it move."""

import re

import pytest
from scenarios import CARD, MIB, same_as_large_card

SHUFFLED = {"SIMGPU_SEED": 5}


def streamed(result):
    return result.summary["prefetches"] > 0 and result.summary["replay"]


def test_without_streaming_data_moves_only_in_drains_and_stays_mapped(sim):
    env = {"FOREFETCH_NO_STREAM": 1, **SHUFFLED}
    result = same_as_large_card(sim, "pinned", "streaming", "pointers-followed-late", env=env)
    assert result.summary["drains"] > 0
    assert result.summary["bytes_to_host"] > 0
    assert result.summary["prefetches"] == 0


def test_a_drain_gives_up_on_a_gpu_that_waits_for_the_host(sim, engine):
    result = same_as_large_card(sim, engine, "streaming", "gpu-waits-for-host")
    assert result.summary["peak_host_bytes"] > 0
    assert ("did not go idle" in result.stderr) == (engine == "pinned")


def test_waits_for_room_grow_shorter_while_the_gpu_waits_for_the_host(sim, engine):
    result = same_as_large_card(sim, engine, "streaming", "gpu-waits-for-host-while-streaming")
    assert result.stderr.count("did not make room in time") == (engine == "pinned")
    assert result.summary["prefetches"] > 0


@pytest.mark.sanitize
@pytest.mark.parametrize("scenario", ["two-streams", "pointers-followed-at-once"])
def test_data_leaves_only_after_every_stream_is_past_it(sim, engine, scenario):
    assert streamed(same_as_large_card(sim, engine, "streaming", scenario))


def test_unchanged_data_is_not_written_back(sim):
    summary = same_as_large_card(sim, "pinned", "streaming", "steady").summary
    assert summary["bytes_found_clean"] > summary["bytes_to_gpu"] / 3
    assert summary["notes"] == []


@pytest.mark.parametrize("scenario", ["one-word-writes", "unplanned-copies", "pointer-queries"])
def test_unpredicted_calls_find_their_data(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "streaming", scenario, env=SHUFFLED)
    assert streamed(result)
    assert engine == "managed" or result.summary["bytes_found_clean"] > 0


def test_uploaded_pointers_end_streaming_of_their_targets(sim):
    result = same_as_large_card(sim, "pinned", "streaming", "uploaded-pointers")
    assert streamed(result)
    assert result.summary["escapes"] == 14


def test_far_only_never_moves_anything(sim):
    env = {"FOREFETCH_FAR_ONLY": 1}
    result = same_as_large_card(sim, "pinned", "streaming", "steady", env=env)
    assert result.summary["bytes_to_gpu"] == result.summary["bytes_to_host"] == 0
    assert result.stats["far_bytes"] > 0


def test_a_pointer_followed_late_is_an_error_that_names_the_way_out(sim):
    """The program skips its exit handlers, as one that aborts does."""
    env = {"FOREFETCH_ENGINE": "pinned"}
    result = sim.preload("streaming", "pointers-followed-late", memory=CARD, env=env, check=False)
    assert (result.returncode, result.stdout) == (9, "")
    assert result.stderr.count("--no-stream") == 1


@pytest.mark.managed
def test_a_pointer_followed_late_is_only_a_fault_in_managed_memory(sim):
    assert streamed(same_as_large_card(sim, "managed", "streaming", "pointers-followed-late"))


@pytest.mark.parametrize(
    "mode", [pytest.param("global", marks=pytest.mark.sanitize), "thread-local", "relaxed"]
)
def test_a_capture_survives_another_threads_frees(sim, engine, mode):
    result = same_as_large_card(sim, engine, "streaming", f"capture-{mode}")
    assert streamed(result)
    assert result.summary["escapes"] == 0
    assert result.summary["graphs_cut"] > 0


@pytest.mark.sanitize
def test_a_capture_may_begin_during_another_threads_launch(sim, engine):
    result = same_as_large_card(sim, engine, "streaming", "captures-beside-launches")
    assert result.summary["peak_host_bytes"] > 0


def test_replay_follows_use_and_recovers_from_changes(sim, engine):
    result = same_as_large_card(sim, engine, "streaming", "changing-loop")
    stages = re.findall(r"^cycles (\d+) misses (\d+)$", result.stderr, re.MULTILINE)
    assert len(stages) == 3
    assert all(int(cycles) >= 3 and int(misses) <= 4 for cycles, misses in stages), stages


@pytest.mark.parametrize("pattern", ["sequential", "random", "experts"])
@pytest.mark.parametrize("layers", [4, 14, 28], ids=["0.5x", "1.5x", "3x"])
def test_any_pattern_at_any_oversubscription(sim, engine, pattern, layers):
    env = {"PATTERN": pattern, "LAYERS": layers, **SHUFFLED}
    result = same_as_large_card(sim, engine, "streaming", "pattern", env=env)
    assert (result.summary["peak_host_bytes"] > 0) == (layers > 4)


def test_one_tensor_larger_than_the_card(sim, engine):
    result = same_as_large_card(sim, engine, "streaming", "one-huge-tensor")
    assert 32 * MIB < result.summary["peak_host_bytes"] < 96 * MIB
    assert ("was placed, not streamed" in result.stderr) == (engine == "pinned")


def test_large_layers_of_mixed_sizes(sim):
    result = same_as_large_card(sim, "pinned", "streaming", "large-layers", memory="224MiB")
    assert streamed(result)


def test_a_neighbour_takes_half_the_card(sim, engine):
    env = {"SIMGPU_NEIGHBOUR": "24MiB", "SIMGPU_NEIGHBOUR_AFTER": 100}
    assert streamed(same_as_large_card(sim, engine, "streaming", "steady", env=env))


def test_the_gpu_budget_holds(sim):
    env = {"FOREFETCH_GPU_BUDGET": "40M"}
    result = same_as_large_card(sim, "pinned", "streaming", "steady", env=env, memory="1GiB")
    assert streamed(result)
    assert result.stats["peak_device_bytes"] <= 40 * MIB


def test_per_thread_streams_and_an_old_driver(sim, engine):
    env = {"SIMGPU_PER_THREAD": 1, "SIMGPU_DRIVER_VERSION": 12040}
    assert streamed(same_as_large_card(sim, engine, "streaming", "steady", env=env))


def test_swapping_models_leaves_nothing_behind(sim, engine):
    result = same_as_large_card(
        sim, engine, "streaming", "swapped-models", env={"SIMGPU_HOLLOW": 1}
    )
    assert result.summary["allocated_bytes"] == 0
    assert result.summary["peak_host_bytes"] <= 56 * MIB
    # What is kept for the next model is no more than one model took, in pages of 2 MiB.
    assert result.stats["live_handles"] <= (40 + 56) / 2
    assert result.stats["live_events"] < 32
