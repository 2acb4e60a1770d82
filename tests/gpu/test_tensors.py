"""Tensors move by themselves wherever they lie, and only dead memory is dropped."""

import pytest

BUDGET_BYTES = 512 << 20


def assert_tensors_stream(result, *, weights):
    summary = result.summary
    overflow = result.output["footprint"] - summary["gpu_budget"]
    assert summary["tensors"] > weights
    assert summary["replay"]
    assert summary["prefetches"] > 0
    assert summary["bytes_to_gpu"] > 4 * overflow  # Most of the twelve steps fetch most of it.
    assert summary["peak_host_bytes"] < result.output["footprint"]


@pytest.mark.slow
def test_transformers_warm_up_block(gpu):
    name = '`from_pretrained(device_map="cuda")` (transformers)'
    result = gpu.oversubscribe(name, "programs/pretrained.py")
    assert result.output["carved_share"] > 0.8
    assert_tensors_stream(result, weights=77)


@pytest.mark.slow
def test_max_split_size(gpu):
    """The warm-up block may not be split, so it stays in PyTorch's cache, dead."""
    name = '`from_pretrained(device_map="cuda")` with `max_split_size_mb:512`'
    env = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}
    result = gpu.oversubscribe(name, "programs/pretrained.py", env=env)
    assert result.summary["peak_allocated_bytes"] > 1.7 * result.output["footprint"]
    assert_tensors_stream(result, weights=77)


def test_half_a_model_in_a_warm_up_block(gpu):
    name = "A warm-up block of half the model, as diffusers makes"
    result = gpu.oversubscribe(name, "programs/carved.py", "half")
    assert result.output["carved_share"] >= 0.45
    assert_tensors_stream(result, weights=48)


def test_contiguous(gpu):
    result = gpu.oversubscribe(
        "Weights laid out by `forefetch.contiguous`",
        "programs/carved.py",
        "contiguous",
        plainly=("programs/carved.py", "apart"),
    )
    assert result.output["carved_share"] > 0.95
    assert_tensors_stream(result, weights=48)


def findings_under_pressure(gpu, script):
    """Every check passes with and without forefetch, with the same output."""
    resident = gpu.plain(script).output
    result = gpu.run(script, options=("--gpu-budget", BUDGET_BYTES), check=False)
    found = result.output
    gpu.note(
        checks=script, findings={name: each | {"output": None} for name, each in found.items()}
    )
    assert resident
    assert {name: each["error"] for name, each in resident.items() if each["error"]} == {}
    assert {name: each["error"] for name, each in found.items() if each["error"]} == {}
    assert list(found) == list(resident), result.stderr[-600:]
    assert [name for name in found if found[name]["output"] != resident[name]["output"]] == []
    for counter in ("tensors", "examined_launches"):
        assert [name for name in found if not found[name][counter]] == [], counter
    assert result.summary["peak_device_bytes"] <= BUDGET_BYTES
    assert result.summary["peak_host_bytes"] > 0
    return found


@pytest.mark.slow
def test_only_dead_memory_is_discarded(gpu):
    found = findings_under_pressure(gpu, "checks/dead_memory.py")
    assert [name for name in found if not found[name]["bytes_discarded"]] == []


def test_a_freed_model_is_given_back_and_torch_profiler_keeps_its_reports(gpu):
    found = findings_under_pressure(gpu, "checks/reports.py")
    assert list(found) == ["freed_model", "profiled_memory"]
