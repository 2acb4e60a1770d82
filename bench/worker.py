"""Imports PyTorch once, then forks a process for each request on stdin.

Importing takes far longer than most cases do. The worker never starts CUDA, so each child makes its
own first CUDA call, with its own settings in the environment. The worker answers a request with two
lines: the child's pid, then its exit status. A request that names a program of another runtime gets
a fresh interpreter, without PyTorch.
"""

import faulthandler
import gc
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

_TRACEBACK_LEAD_SECONDS = 2


def _import_without_cuda() -> None:
    import torch

    # Some libraries ask for a GPU while they are imported, which would start the driver.
    devices = int(Path("/dev/nvidiactl").exists())
    with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: devices, create=True):
        importlib.import_module("bench.measure")
    gc.freeze()


def _has_started_cuda() -> bool:
    """cuInit opens this device in every program; NVML, which survives a fork, does not."""
    files = Path("/proc/self/fd").iterdir()
    return any(os.path.realpath(file) == "/dev/nvidia-uvm" for file in files)


def _run(request: dict[str, Any]) -> None:
    seconds = max(1, request["timeout"] - _TRACEBACK_LEAD_SECONDS)
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds)
    module = "bench.runtimes.measure" if "program" in request else "bench.measure"
    with Path(request["events"]).open("w", buffering=1) as events:
        importlib.import_module(module).measure(request, events)


def _become(request: dict[str, Any], *, start_afresh: bool) -> None:
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    for name in request.get("unset", ()):
        os.environ.pop(name, None)
    os.environ.update(request["environment"])
    if start_afresh:
        print("An import started CUDA in the worker, so this case imports again.", flush=True)
    if start_afresh or "program" in request:
        os.execv(sys.executable, [sys.executable, "-m", "bench.worker", json.dumps(request)])
    _run(request)


def serve() -> None:
    replies = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _import_without_cuda()
    start_afresh = _has_started_cuda()
    os.write(replies, b"0\n")
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            os.close(replies)
            _become(json.loads(line), start_afresh=start_afresh)
            return  # Leaves by the ordinary exit, which finishes summaries and profiles.
        os.write(replies, b"%d\n" % child)
        os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _run(json.loads(sys.argv[1]))
    else:
        serve()
