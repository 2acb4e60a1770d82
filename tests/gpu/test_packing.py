"""The codec's kernels, and packed weights under PyTorch."""

import shutil

import pytest


def test_the_kernels_agree_with_the_reference_and_stay_in_bounds(gpu):
    assert shutil.which("compute-sanitizer"), "it comes with the CUDA toolkit"
    check = (gpu.build / "sim/codec-check", "--seeds", 12)
    output = gpu.plain("compute-sanitizer", "--error-exitcode", 1, *check).stdout
    assert "medley-12" in output
    assert "ERROR SUMMARY: 0 errors" in output


@pytest.mark.alone  # Kernels that share the card are too slow for the link to limit them.
def test_packed_weights_are_right_whatever_is_done_to_them(gpu):
    name = "Packed weights, merged, copied, captured and rewritten"
    summary = gpu.oversubscribe(name, "programs/packed.py").summary
    assert summary["bytes_unpacked"] > summary["peak_packed_bytes"] > 0
    assert summary["bytes_packed"] > summary["peak_packed_bytes"]
