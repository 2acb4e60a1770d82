"""CUDA graphs stream: they give a large card's bytes, and move about what ordinary launches do."""

import pytest
from measures import CAN_DISCARD, assert_streams, measures
from scenarios import MIB, reference, same_as_large_card, squeezed

# Of 14 layers of 4 MiB, 8 fit, and 5 of those are in transit. One more is allowed for. One layer
# read in host memory would count 64 MiB.
NEAR_THE_OVERFLOW = 48 * MIB
# A change of order causes misses, after which a plan may keep so much slack that all layers stream.
EACH_LAYER_ONCE = 57 * MIB
POOL_CARD = "104MiB"  # For 12 tensors of 10 MiB, and a pool of 22.
SERVER_CARD = "128MiB"  # For a cache of 36 MiB as well.

SHAPES = [
    pytest.param("captured", marks=pytest.mark.sanitize),
    "source-kept",
    "captured-while-streaming",
    "built",
    "built-generically",
    "built-backwards",
    "captured-into-built",
    "forks-and-joins",
    "children",
    "copies-and-memsets",
    pytest.param("host-nodes", marks=pytest.mark.sanitize),
    "event-nodes",
    "programmatic-edges",
    "two-streams",
]
CHANGES = [
    "updated",
    "update-refused",
    pytest.param("updated-in-another-order-then-set", marks=pytest.mark.sanitize),
    "kernels-set",
    "kernels-set-generically",
    "transfers-set",
    "transfers-set-generically",
    "transfer-set-to-streamed-memory",
    pytest.param("host-and-child-set", marks=pytest.mark.sanitize),
    "host-and-child-set-generically",
    "events-set",
    "events-set-generically",
    "source-set",
    "disabled-nodes",
    pytest.param("changed-under-way", marks=pytest.mark.sanitize),
]
OBSTACLES = {
    "if": "conditional",
    "while": "conditional",
    "memory-nodes": "allocates",
    "captured-allocation": "allocates",
    "stream-writes": "stream memory operations",
    "device-updatable": "changed from the device",
    "device-launch": "launched from the device",
    "device-launcher": "launch another from the device",
    "pageable-copies": "pageable",
    "several-contexts": "several contexts",
}


def graph_notes(result):
    return [note for note in result.summary["notes"] if note.startswith("a CUDA graph")]


def assert_graphs_stream(result, most_bytes=NEAR_THE_OVERFLOW):
    assert (result.summary["graphs_leased"], graph_notes(result)) == (0, [])
    assert result.summary["graph_launches"] >= result.summary["graphs_cut"]
    assert measures(result)["graphs_cut"] > 0
    assert_streams(result, most_bytes)


@pytest.mark.parametrize("scenario", SHAPES)
def test_a_graph_streams(sim, engine, scenario):
    assert_graphs_stream(same_as_large_card(sim, engine, "graphs", scenario))


@pytest.mark.parametrize("scenario", CHANGES)
def test_a_changed_graph_streams(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "graph_changes", scenario)
    # Its copy and its memset name three layers out of turn.
    out_of_turn = 12 * MIB if scenario.startswith("transfers-set") else 0
    assert_graphs_stream(result, EACH_LAYER_ONCE + out_of_turn)


def test_a_graph_that_is_captured_anew_for_each_step_streams(sim, engine):
    result = same_as_large_card(sim, engine, "graph_changes", "updated-every-step")
    step = measures(result)
    assert (result.summary["graphs_leased"], step["graphs_cut"]) == (0, 1)
    assert step["prefetches"] > 0
    assert 0 < step["to_gpu"] + step["far"] <= EACH_LAYER_ONCE, step


@pytest.mark.parametrize(
    ("program", "scenario"),
    [
        ("graphs", "forks-and-joins"),
        ("graphs", "event-nodes"),
        ("graphs", "two-streams"),
        ("graphs", "outgrows"),
        ("graph_changes", "transfers-set"),
        ("graph_changes", "changed-under-way"),
    ],
)
def test_order_holds_when_streams_are_shuffled(sim, engine, program, scenario):
    result = same_as_large_card(sim, engine, program, scenario, env={"SIMGPU_SEED": 5})
    assert result.summary["graphs_cut"] > 0


def test_kernels_keep_their_attributes_in_slices_and_alone(sim, engine):
    result = same_as_large_card(sim, engine, "graphs", "kernel-attributes")
    assert_graphs_stream(result)
    assert 0 < measures(result)["nodes_run"] < 14 * 25


def test_a_graph_that_fits_is_launched_untouched(sim, engine):
    result = same_as_large_card(sim, engine, "graphs", "fits")
    plain = reference(sim, "graphs", "fits").stats
    assert result.summary["graph_launches"] == plain["graph_launches"] > 0
    assert result.summary["graphs_cut"] == result.summary["graph_slices"] == 0
    for count in ("graph_launches", "graph_nodes_run"):
        assert result.stats[count] == plain[count]


def test_a_small_graph_is_launched_untouched_while_other_memory_streams(sim, engine):
    result = same_as_large_card(sim, engine, "graphs", "small-graph-beside-streaming")
    step = measures(result)
    assert (step["graphs_cut"], step["driver_graph_launches"], step["nodes_run"]) == (0, 1, 3)
    assert_streams(result, NEAR_THE_OVERFLOW)


def test_most_kernels_run_in_slices_when_little_overflows(sim, engine):
    result = same_as_large_card(sim, engine, "graphs", "little-overflows", memory="164MiB")
    assert_graphs_stream(result)
    step = measures(result)
    assert step["graph_slices"] == step["driver_graph_launches"] > 0
    assert step["nodes_run"] > 40 * 8 / 2


@pytest.mark.parametrize("scenario", ["fits-again", "fits-again-with-copies"])
def test_nothing_moves_once_memory_fits_again(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "graphs", scenario)
    step = measures(result)
    assert result.summary["graphs_cut"] > 0
    assert step["to_gpu"] == step["far"] == 0
    # An executable whose copies' memory was remapped is never launched itself again.
    if scenario == "fits-again" or engine == "managed":
        assert (step["graphs_cut"], step["driver_graph_launches"]) == (0, 1)


def test_a_graph_that_was_made_while_it_fitted_streams_later(sim, engine):
    assert_graphs_stream(same_as_large_card(sim, engine, "graphs", "outgrows"))


@pytest.mark.parametrize(("scenario", "reason"), OBSTACLES.items())
def test_a_graph_that_cannot_be_cut_runs_whole_and_says_why(sim, engine, scenario, reason):
    result = same_as_large_card(sim, engine, "whole_graphs", scenario, env={"SIMGPU_DEVICES": 2})
    leased = 2 if scenario == "device-launcher" else 1
    assert (result.summary["graphs_leased"], result.summary["graphs_cut"]) == (leased, 0)
    assert result.summary["graph_launches"] == result.stats["graph_launches"] == 3
    (note,) = graph_notes(result)
    assert reason in note
    # These steps come after the executable is destroyed.
    assert_streams(result, NEAR_THE_OVERFLOW)


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("another-contexts-stream", marks=pytest.mark.sanitize),
        "no-context",
        "owned-by-an-update",
        "pointers-on-branches",
        "beside-a-capture",
    ],
)
def test_a_launch_in_pieces_is_like_a_whole_one(sim, engine, scenario):
    result = same_as_large_card(sim, engine, "graph_launches", scenario, env={"SIMGPU_DEVICES": 2})
    assert result.summary["graphs_cut"] > 0
    assert result.summary["graphs_leased"] == 0


def test_a_profile_of_a_graph_starts_the_next_run_warm(sim):
    command = ("graphs", "captured")
    cold = same_as_large_card(sim, "pinned", *command, env={"FOREFETCH_RECORD": "a.profile"})
    warm = same_as_large_card(sim, "pinned", *command, env={"FOREFETCH_PROFILE": "a.profile"})
    assert "started warm, from the profile" in warm.summary["notes"]
    assert warm.summary["cycle_launches"] == cold.summary["cycle_launches"] == 14


def test_a_launch_does_not_wait_whichever_context_is_current(sim, engine):
    command = ("graph_launches", "another-context-current")
    result = same_as_large_card(sim, engine, *command, env={"SIMGPU_DEVICES": 2})
    assert result.summary["graph_launches"] == 1
    assert measures(result)["nodes_run_early"] == 0


@pytest.mark.sanitize
def test_graphs_that_share_a_pool_stream_and_lose_nothing(sim, engine):
    command = ("graph_pools", "shared-pool")
    result = same_as_large_card(sim, engine, *command, env=CAN_DISCARD, memory=POOL_CARD)
    assert result.summary["tensors"] > 0
    assert_graphs_stream(result, 110 * MIB)


def test_a_server_that_sizes_its_cache_by_the_budget_streams(sim, engine):
    env = {**CAN_DISCARD, "FOREFETCH_REPORT_MEMORY": "budget", "FOREFETCH_HOST_BUDGET": "192M"}
    result = same_as_large_card(sim, engine, "graph_pools", "server", env=env, memory=SERVER_CARD)
    step = measures(result)
    assert step["cache_bytes"] > 32 * MIB
    assert (result.summary["graphs_leased"], step["graphs_cut"]) == (0, 1)
    assert 0 < step["to_gpu"] + step["far"] <= 110 * MIB, step


def test_a_server_that_sizes_its_cache_by_the_card_finds_no_room(sim, engine):
    result = squeezed(sim, engine, "graph_pools", "server", memory=SERVER_CARD, check=False)
    assert (result.returncode, measures(result)["cache_bytes"]) == (1, 0)
    assert "no memory is left for the cache" in result.stderr
