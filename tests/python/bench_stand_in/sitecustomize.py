"""Replaces PyTorch and the models under `python -m bench --tiny`, and leaves the harness as it is.

A step appends its process's id to the file named by STEPS. Files beside it list the folders of
saved models and of each case's library, and `decode`'s budgets. FAULT spoils the processes that
have it. JAX is installed only if HAS_JAX is set, and llama.cpp never.
"""

import importlib.metadata
import os
import sys
from types import SimpleNamespace
from unittest import mock


def _tensor(content):
    array = SimpleNamespace(tobytes=lambda: content.encode())
    return SimpleNamespace(
        float=lambda: SimpleNamespace(numpy=lambda: array),
        isfinite=lambda: SimpleNamespace(all=lambda: True),
    )


def _workload(job):
    fault = os.environ.get("FAULT")
    with open("/proc/self/maps") as maps, open(os.environ["STEPS"] + ".libraries", "a") as loaded:
        folders = {
            os.path.dirname(line[line.find("/") :]) for line in maps if "/libforefetch" in line
        }
        print(*folders, file=loaded)
    job.on_loaded(None)
    for step in range(job.steps):
        if fault == "crash" and step == job.steps // 2:
            sys.exit("the model crashed")
        with open(os.environ["STEPS"], "a") as steps:
            steps.write(f"{os.getpid()} {step}\n")
        job.on_step(_tensor(f"{step} {fault}"))


def _large(job):
    job.traffic.shared_bytes = 330 << 20
    with open(os.environ["STEPS"] + ".budgets", "a") as budgets:
        print(os.environ.get("FOREFETCH_GPU_BUDGET"), file=budgets)
    _workload(job)


def _save(job):
    if os.environ.get("FAULT") == "full disk":
        sys.exit("no space left")
    with open(os.environ["STEPS"] + ".saved", "a") as saved:
        saved.write(f"{job.folder}\n")
    (job.folder / "weights").touch()


def _load(job):
    assert (job.folder / "weights").exists()
    _workload(job)


def _jax(job):
    import numpy as np

    from bench.runtimes.job import Report
    from bench.traffic import Traffic

    job.on_loaded()
    for step in range(job.steps):
        job.on_step(np.full(3, step))
    details = {
        "forked": "bench.measure" in sys.modules,
        "variables": sorted(name for name in os.environ if name.startswith(("XLA_", "TF_FORCE"))),
    }
    return Report(330 << 20, 990 << 20, Traffic(), details)


torch = mock.MagicMock(version=SimpleNamespace(cuda=os.environ["CUDA_MAJOR"] + ".0"))
torch.cuda.is_initialized.return_value = False
torch.empty.return_value.nbytes = torch.ones.return_value.nbytes = 1
sys.modules.update(
    {"torch": torch, "pynvml": None, "bench.peers": mock.Mock(), "accelerate": mock.Mock()}
)
sys.modules["bench.workloads"] = SimpleNamespace(
    __spec__=None,
    __path__=[os.path.join(os.environ["CHECKOUT"], "bench/workloads")],
    WORKLOADS={
        "fits": _workload,
        "captured-fits": _workload,
        "decode": _large,
        "train": _workload,
        "pretrained": _load,
        "pretrained-decode": _load,
    },
    SAVERS={"llama": _save},
)
sys.modules["bench.runtimes.jax_transformer"] = SimpleNamespace(__spec__=None, forward=_jax)
sys.modules["jax"] = SimpleNamespace(__spec__="found") if os.environ.get("HAS_JAX") else None
sys.modules["llama_cpp"] = None
importlib.metadata.version = lambda _name: "0"
