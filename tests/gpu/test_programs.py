"""Unmodified programs at 1.5 times their budget give the resident run's results."""

import json
import os
import socket
import sys
from importlib.util import find_spec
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


def assert_moves_its_overflow(result):
    """What docs/compatibility.md calls streaming: half of the overflow moves in an average step."""
    overflow = result.summary["gpu_budget"] / 2
    assert result.summary["prefetches"] > 0
    assert result.summary["bytes_to_gpu"] / len(result.output["steps_ms"]) >= overflow / 2


def assert_graphs_stream(result):
    assert_moves_its_overflow(result)
    assert result.summary["graph_launches"] > 0
    assert result.summary["graphs_cut"] > 0
    assert result.summary["graphs_leased"] == 0


@pytest.mark.slow
def test_lora_with_a_merge(gpu):
    gpu.oversubscribe("LoRA fine-tuning with a merge (peft)", "programs/lora.py")


@pytest.mark.slow
def test_generate(gpu):
    assert_streams(gpu.oversubscribe("`generate` (transformers)", "programs/generate.py"))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.slow
def test_torch_compile(gpu, mode):
    result = gpu.oversubscribe(f'`torch.compile(mode="{mode}")`', "programs/forward.py", mode)
    (assert_graphs_stream if mode == "reduce-overhead" else assert_moves_its_overflow)(result)


def test_a_graph_keeps_its_shared_memory(gpu):
    name = "A graph captured by CuPy, whose kernel's shared memory is then limited"
    assert_graphs_stream(gpu.oversubscribe(name, "programs/shared_memory_graph.py"))


def test_captured_graphs(gpu):
    name = "Two `torch.cuda.graph` captures with one pool, a side stream and copies"
    assert_graphs_stream(gpu.oversubscribe(name, "programs/captured.py"))


@pytest.mark.skipif(
    not (find_spec("llama_cpp") and find_spec("gguf")),
    reason="needs gguf, and llama-cpp-python built with CUDA",
)
@pytest.mark.slow
def test_llama_cpp(gpu):
    model = gpu.folder / "model.gguf"
    try:
        result = gpu.oversubscribe("llama.cpp", "programs/llama_reply.py", model)
    finally:
        model.unlink(missing_ok=True)
    assert_graphs_stream(result)
    assert result.summary["tensors"] > 0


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
@pytest.mark.parametrize(
    ("script", "name"),
    [("jax_layers", "JAX"), ("jax_training", "JAX training with scans, an FFT and a solve")],
    ids=["layers", "training"],
)
def test_jax_with_no_settings(gpu, script, name):
    """Only the resident run does without preallocation, which would crowd out other tests."""
    path = PROGRAMS / f"{script}.py"
    plainly = ("env", "XLA_PYTHON_CLIENT_PREALLOCATE=false", sys.executable, path)
    result = gpu.oversubscribe(name, path, env=dict.fromkeys(JAX_SETTINGS), plainly=plainly)
    assert_moves_its_overflow(result)
    assert result.summary["tensors"] > 0


@pytest.mark.slow
def test_jax_with_the_asynchronous_allocator(gpu):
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
        opted_out=True,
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
