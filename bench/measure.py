"""Runs one case in this process, and writes what happens as JSON lines while it does."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any, TextIO

import torch

from bench import cupti, link
from bench.cases import PLACING_PEERS
from bench.events import Events
from bench.peers import PEERS, PLACERS
from bench.turns import Turns
from bench.workloads import SAVERS, WORKLOADS
from bench.workloads.job import Job


class _Observer(Events):
    """Times a workload's steps from one boundary to the next, so that no moment goes uncounted."""

    def __init__(self, request: dict[str, Any], events: TextIO) -> None:
        super().__init__(events, request.get("library"))
        self._request = request
        self._outputs: list[torch.Tensor] = []
        self._turns = Turns(**request["turns"]) if "turns" in request else None

    def on_loaded(self, model: torch.nn.Module) -> None:
        if (peer := self._request.get("peer")) and peer not in PLACING_PEERS:
            PEERS[peer](model, self._request["overflow"])
            torch.cuda.empty_cache()
        if self.library and (path := self._request["record_briefly"]):
            failed = self.library.forefetch_start_recording(os.fsencode(path))
            if failed or self.library.forefetch_stop_recording():
                raise RuntimeError("the recording failed")
        if self._request["cupti_briefly"]:
            cupti.enable_and_disable()
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        self.emit("loaded", stats=self.stats())

    def on_step(self, output: torch.Tensor) -> None:
        self._outputs.append(output)
        if self._turns:
            self._turns.finish_step()
        else:
            self.emit("step", stats=self.stats())

    def finish(self, job: Job) -> None:
        native = not job.tiny and not self._request.get("allocator")
        self.emit(
            "done",
            hashes=[_digest(output) for output in self._outputs],
            finite=all(bool(output.isfinite().all()) for output in self._outputs),
            peak_reserved_bytes=torch.cuda.max_memory_reserved() if native else 0,
            peak_live_bytes=torch.cuda.max_memory_allocated() if native else 0,
            traffic=dataclasses.asdict(job.traffic),
            step_traffic=[dataclasses.asdict(each) for each in job.step_traffic],
            first_tokens=job.first_tokens,
            turns_ms=self._turns.steps_ms if self._turns else None,
            stats=self.stats(),
        )


def _digest(output: torch.Tensor) -> str:
    return hashlib.sha256(output.float().numpy().tobytes()).hexdigest()[:12]


def _hardware(tiny: bool) -> dict[str, object]:
    return {
        "gpu": "none" if tiny else torch.cuda.get_device_name(),
        "gpu_bytes": 0 if tiny else torch.cuda.get_device_properties(0).total_memory,
        **link.rates(tiny),
        "cpus": os.cpu_count(),
        "cuda": torch.version.cuda,
    }


def measure(request: dict[str, Any], events: TextIO) -> None:
    """Runs the request's workload. The one named "hardware" describes the machine instead,
    and "save" writes the request's model to its folder.
    """
    observer = _Observer(request, events)
    if request["workload"] == "hardware":
        observer.emit("done", hardware=_hardware(request["tiny"]))
        return
    if request.get("allocator"):
        allocator = torch.cuda.memory.CUDAPluggableAllocator(
            request["library"], "forefetch_alloc", "forefetch_free"
        )
        torch.cuda.memory.change_current_allocator(allocator)
    job = Job(
        steps=request["steps"],
        on_loaded=observer.on_loaded,
        on_step=observer.on_step,
        tiny=request["tiny"],
        reuse_layers=request.get("reuse_layers", False),
        folder=Path(request.get("folder", "")),
    )
    if request.get("peer") in PLACING_PEERS:
        job.place = PLACERS[request["peer"]]
    if request["workload"] == "save":
        SAVERS[request["model"]](job)
        return
    observer.emit("started")
    WORKLOADS[request["workload"]](job)
    observer.finish(job)
