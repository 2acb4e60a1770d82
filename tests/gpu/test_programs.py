"""Unmodified programs at 1.5 times their budget give the resident run's results."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
JAX_SETTINGS = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def assert_streams(result):
    assert result.summary["replay"]
    assert result.summary["prefetches"] > 0


@pytest.mark.slow
def test_lora_with_a_merge(gpu):
    gpu.oversubscribe("LoRA fine-tuning with a merge (peft)", "programs/lora.py")


@pytest.mark.slow
def test_generate(gpu):
    assert_streams(gpu.oversubscribe("`generate` (transformers)", "programs/generate.py"))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.slow
def test_torch_compile(gpu, mode):
    gpu.oversubscribe(f'`torch.compile(mode="{mode}")`', "programs/forward.py", mode)


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("vision", "ResNet-152 training with DataLoader workers"),
        ("graph_network", "GraphSAGE with varying batches (torch-geometric)"),
        ("threads", "Three threads with their own streams"),
        ("cupy_layers", "CuPy"),
    ],
    ids=["vision", "graph-network", "threads", "cupy"],
)
@pytest.mark.slow
def test_program(gpu, script, name):
    gpu.oversubscribe(name, f"programs/{script}.py")


@pytest.mark.slow
def test_the_summary_names_what_would_stream_jax(gpu):
    (note,) = gpu.oversubscribe("JAX", "programs/jax_layers.py").summary["notes"]
    assert dict(re.findall(r"(XLA_\w+)=(\S*)", note)) == JAX_SETTINGS


@pytest.mark.slow
def test_jax_with_those_settings(gpu):
    name = "JAX with the `cuda_async` allocator"
    assert_streams(gpu.oversubscribe(name, "programs/jax_layers.py", env=JAX_SETTINGS))


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_pytorch_back_end(gpu, setting):
    env = {"PYTORCH_CUDA_ALLOC_CONF": setting}
    assert_streams(gpu.oversubscribe(f"PyTorch with `{setting}`", "programs/forward.py", env=env))


def test_expandable_segments_set_by_the_script(gpu):
    script = (
        "import os, runpy; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'; "
        "runpy.run_module('forward')"
    )
    name = "PyTorch with `expandable_segments:True` set by the script"
    env = {"PYTHONPATH": f"{PROGRAMS}:{os.environ['PYTHONPATH']}"}
    assert_streams(gpu.oversubscribe(name, sys.executable, "-c", script, env=env))


def test_expandable_segments_left_on(gpu):
    gpu.oversubscribe(
        "Expandable segments under `--keep-expandable-segments`",
        "programs/forward.py",
        options=("--keep-expandable-segments",),
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    )


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
@pytest.mark.slow
def test_distributed_data_parallel(gpu, backend, ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    result = gpu.oversubscribe(
        f"DDP under `torchrun`, {backend}, world size {ranks}",
        *torchrun,
        *loopback,
        PROGRAMS / "ddp.py",
        backend,
        options=("--record", "rank-%r.profile"),
        env={"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
    )
    assert len(result.summaries) == ranks
    for rank in range(ranks):
        found = json.loads(gpu.cli("report", "--json", f"rank-{rank}.profile").stdout)
        assert found["processes"][0]["rank"] == (rank if ranks > 1 else None)
        assert found["totals"]["bytes_to_gpu"] > 0


@pytest.mark.parametrize("cudart", ["static", "shared"])
def test_nvcc_program(gpu, cudart):
    toolkit = gpu.plain("sh", "-c", 'dirname "$(realpath "$(command -v nvcc)")"').stdout.strip()
    flags = ["-arch=native", f"-cudart={cudart}", f"-Xlinker=-rpath={toolkit}/../lib64"]
    gpu.plain("nvcc", *flags, PROGRAMS / "layers.cu", "-o", "layers")
    assert_streams(gpu.oversubscribe(f"CUDA C++ with {cudart} cudart", gpu.folder / "layers"))
