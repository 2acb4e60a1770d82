"""A buffer that was filled by uploads streams a tensor at a time, and may still be swept."""

import pytest
from measures import assert_streams, measures
from scenarios import MIB, same_as_large_card

MODEL = 77 * MIB


def run(sim, scenario, **env):
    return same_as_large_card(sim, "pinned", "uploads", scenario, env=env)


def placed(result):
    return any("placed, not streamed" in note for note in result.summary["notes"])


@pytest.mark.parametrize("scenario", ["whole-tensors", "in-pieces", "captured"])
def test_tensors_stream(sim, scenario):
    result = run(sim, scenario)
    assert_streams(result, MODEL * 7 // 8)
    assert result.summary["tensors"] > 0
    assert not placed(result)


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("from-base", marks=pytest.mark.sanitize),
        "from-each-start",
        "from-inside",
        "part-of-the-way",
        "windows",
        "without-a-length",
        "to-an-end",
        "with-a-halo",
        "laid-out-anew",
    ],
)
def test_a_late_sweep_finds_its_memory_and_streaming_resumes(sim, scenario):
    result = run(sim, scenario)
    assert measures(result)["prefetches_before"] > 0
    assert measures(result)["prefetches"] > 0
    assert measures(result)["far"] == 0


@pytest.mark.parametrize(
    "scenario", ["stencil", "frames", "larger-both-ways", "another-instance", "diagonal"]
)
def test_a_kernel_may_read_other_planes_than_the_one_it_is_given(sim, scenario):
    assert measures(run(sim, scenario))["prefetches_before"] > 0


def test_a_buffer_that_is_only_swept_stays_mapped(sim):
    result = run(sim, "only-sweeps")
    assert result.summary["prefetches"] == result.summary["tensors"] == 0
    assert placed(result)


def test_regular_sweeps_end_the_attempts_to_stream(sim):
    result = run(sim, "sweep-in-every-pass")
    assert result.summary["prefetches"] == measures(result)["prefetches_before"] > 0
    assert placed(result)


def test_nothing_is_guessed_without_streaming(sim):
    result = run(sim, "whole-tensors", FOREFETCH_NO_STREAM=1)
    assert result.summary["tensors"] == 0
    assert result.summary["peak_host_bytes"] > 0
