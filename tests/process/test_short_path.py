"""Under pressure, a kernel that names only small buffers is counted and no more."""

import pytest
from measures import measures
from scenarios import same_as_large_card

# Of a step in tests/programs/short_path.cpp.
SMALL_KERNELS = 14 * 11


def run(sim, scenario, engine="pinned", **env):
    result = same_as_large_card(sim, engine, "short_path", scenario, env=env)
    assert "warning" not in result.stderr
    return measures(result)


def test_most_launches_take_it_and_the_plan_still_keeps_time(sim):
    step = run(sim, "decoder")
    assert 0.7 * SMALL_KERNELS <= step["short"] <= SMALL_KERNELS
    assert step["prefetches"] > 0
    assert step["misses"] == step["far"] == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_stored_pointer_may_be_followed_on_it(sim, seed):
    step = run(sim, "stored-pointers", SIMGPU_SEED=seed)
    assert step["followed"] > 0
    assert step["prefetches"] > 0


def test_it_is_not_for_a_word_that_may_name_anything_else(sim):
    short = run(sim, "other-arguments", SIMGPU_DEVICES=2)
    assert min(short.pop("number"), short.pop("stack")) > 32
    others = ("layer", "before_layer", "after_layer", "pinned", "two_devices")
    assert short == dict.fromkeys(others, 0)


def test_a_recording_sees_every_launch(sim, tmp_path):
    step = run(sim, "decoder", FOREFETCH_RECORD=tmp_path / "run.ffp")
    assert step["short"] == 0
    assert step["prefetches"] > 0


@pytest.mark.managed
def test_the_managed_engine_sees_every_launch(sim):
    step = run(sim, "decoder", engine="managed")
    assert step["short"] == 0
    assert step["prefetches"] > 0
