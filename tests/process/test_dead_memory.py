"""Rule 8: bytes are discarded only when nothing can still want them."""

import pytest
from measures import CAN_DISCARD, measures
from scenarios import same_as_large_card

SCENARIOS = [
    "freed-while-queued",
    pytest.param("reused-at-once", marks=pytest.mark.sanitize),
    "reused-after-discard",
    "every-kind-of-stream",
    "recorded-stream",
    pytest.param("side-streams", marks=pytest.mark.sanitize),
    "reused-by-another-stream",
    "graph-pool",
    "shared-pages",
    "touched-after-free",
    pytest.param("odd-reports", marks=pytest.mark.sanitize),
]
FAST_PATH = {"LAYERS": 0}
UNDER_A_PLAN = {"LAYERS": 14}


def run(sim, engine, scenario, env):
    result = same_as_large_card(sim, engine, "dead_memory", scenario, env={**CAN_DISCARD, **env})
    assert result.summary["tensors"] > 0
    assert result.summary["bytes_discarded"] > 0
    assert (result.stats["discarded_bytes"] > 0) == (engine == "managed")
    return result


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_live_byte_is_lost_when_pressure_begins(sim, engine, scenario):
    result = run(sim, engine, scenario, FAST_PATH)
    assert result.summary["examined_launches"] > 0
    if scenario == "every-kind-of-stream":
        assert measures(result)["examined_before_the_frees"] == 1  # The first kernel.


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_live_byte_is_lost_under_a_plan(sim, engine, scenario):
    assert run(sim, engine, scenario, UNDER_A_PLAN).summary["plans"] > 0


@pytest.mark.managed
@pytest.mark.parametrize(
    "scenario",
    ["reused-at-once", "reused-after-discard", "reused-by-another-stream", "touched-after-free"],
)
def test_reuse_waits_for_a_slow_discard(sim, scenario):
    run(sim, "managed", scenario, {"SIMGPU_LATE_DISCARDS": 1, **UNDER_A_PLAN})


@pytest.mark.managed
def test_a_discard_that_rounds_outward_spares_the_neighbours(sim):
    run(sim, "managed", "shared-pages", {"SIMGPU_DISCARD_ROUNDS_OUTWARD": 1, **FAST_PATH})
