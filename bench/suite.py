"""Runs cases in order and saves each result as it comes."""

import json
import os
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import console, paired, runs, saved_models, turns
from bench.cases import GGUF, RESIDENT, WORKLOADS, Case, Mode
from bench.floors import Result
from bench.metrics import summarize, with_best_link
from bench.runner import Meter, Outcome, Worker, WorkerError

_HOST_BUDGET = "48GiB"
_BUDGET_GRANULE = 2 << 20
_TOOL_SECONDS = 20
_SAVE_SECONDS = 150
_LIBRARIES = ("torch", "transformers", "diffusers", "accelerate")

# Whether it is preloaded, its start, and any other build than the run's.
_WorkerKey = tuple[bool, int, Path | None]
_PLAIN_WORKER = (False, 0, None)


def _worker_for(case: Case) -> _WorkerKey:
    return case.mode is Mode.PRELOAD, case.start, case.build


def _sides(case: Case, start: int) -> tuple[Case, Case]:
    """The plain and the tested case of a pair. Each needs a worker of its own."""
    plain = Case(case.workload, "plain", Mode.PLAIN, case.steps, start=start)
    return plain, replace(case, start=(start + 1) % paired.STARTS)


class Suite:
    """Writes STEM.json, STEM.log (every case's stderr) and STEM-profiles.tar.gz."""

    def __init__(
        self,
        *,
        build: Path,
        stem: Path,
        scratch: Path,
        models: Path,
        environment: dict[str, str],
        tiny: bool,
        counters: bool,
    ) -> None:
        self._build = build
        self._stem = stem
        self._scratch = scratch
        self._models = models
        self._environment = environment
        self._tiny = tiny
        self._counters = counters
        self._saved: dict[str, bool] = {}
        self._meter = Meter()
        self._workers: dict[_WorkerKey, Worker] = {}
        self._hardware: dict[str, Any] = {}
        self._results: runs.Results = {}

    def run(self, cases: list[Case], comparisons: list[Case], seconds: float) -> list[Result]:
        """Runs `cases` alone and then `comparisons` in pairs. Starts none after `seconds`."""
        began = time.monotonic()
        Path(f"{self._stem}.log").write_text("")
        starts = range(paired.STARTS)
        sides = [side for case in comparisons for start in starts for side in _sides(case, start)]
        try:
            self._start_workers(cases + sides)
            self._describe_hardware()
            console.print_header(self._hardware, time.monotonic() - began)
            for case in cases + comparisons:
                if time.monotonic() - began > seconds:
                    console.print_skipped(case, "out of time")
                elif case.needs and not self._finished(case.workload, case.needs):
                    console.print_skipped(case, f"{case.needs} did not finish")
                elif case in comparisons:
                    self._compare(case)
                elif (model := WORKLOADS[case.workload].saved_model) and not self._save_model(
                    model
                ):
                    console.print_skipped(case, f"{model} could not be saved")
                else:
                    self._run_case(case)
        finally:
            for worker in self._workers.values():
                worker.close()
        return list(self._results.values())

    def _finished(self, workload: str, variant: str) -> bool:
        return self._results.get((workload, variant), {}).get("floor_ratio") is not None

    def _start_workers(self, cases: list[Case]) -> None:
        """Starts them side by side, and lets all finish importing before anything is timed.

        llama.cpp's model is written meanwhile.
        """
        os.environ.setdefault("FOREFETCH_HOST_BUDGET", _HOST_BUDGET)
        os.environ["FOREFETCH_ENGINE"] = "pinned"
        for key in {_PLAIN_WORKER, *map(_worker_for, cases)}:
            preloaded, _, build = key
            command = str((build or self._build) / "bin/forefetch")
            launcher = [command, "run", "--engine", "pinned", "--"] if preloaded else []
            log = self._scratch / f"worker-{len(self._workers)}.log"
            self._workers[key] = Worker(launcher, log)
        if any(WORKLOADS[case.workload].saved_model == GGUF for case in cases):
            self._save_model(GGUF)
        for worker in self._workers.values():
            worker.wait_until_ready()

    def _ask(self, worker: _WorkerKey, name: str, request: dict[str, Any]) -> Outcome:
        request = {"tiny": self._tiny, "environment": {}, **request}
        outcome = self._workers[worker].run(request, self._scratch / name, self._meter)
        with Path(f"{self._stem}.log").open("a") as log:
            log.write(f"=== {name}: {outcome.error or 'ok'}\n{outcome.log}\n")
        return outcome

    def _describe_hardware(self) -> None:
        outcome = self._ask(_PLAIN_WORKER, "hardware", {"workload": "hardware", "timeout": 60})
        if not outcome.all("done"):
            raise WorkerError(f"the GPU could not be used: {outcome.log[-1500:]}")
        self._hardware = {
            **outcome.all("done")[0]["hardware"],
            "driver": self._meter.driver,
            **{name: metadata.version(name) for name in _LIBRARIES},
        }

    def _save_model(self, model: str) -> bool:
        """Saves it when it is first needed, and says whether that worked."""
        if model not in self._saved:
            began = time.monotonic()
            folder = self._models / model
            folder.mkdir()
            if model == GGUF:
                outcome = saved_models.write_gguf(folder, tiny=self._tiny, seconds=_SAVE_SECONDS)
            else:
                request = {"workload": "save", "model": model, "folder": str(folder), "steps": 0}
                request["timeout"] = _SAVE_SECONDS
                outcome = self._ask(_PLAIN_WORKER, f"save.{model}", request)
            console.print_saved(folder, time.monotonic() - began, outcome)
            self._saved[model] = not outcome.error
        return self._saved[model]

    def _profile(self, case: Case) -> Path:
        return self._scratch / f"{case.workload}.profile"

    def _request(self, case: Case, budget: int | None = None) -> dict[str, Any]:
        request: dict[str, Any] = {
            "workload": case.workload,
            "steps": case.steps,
            "timeout": WORKLOADS[case.workload].timeout,
            "reuse_layers": case.variant == RESIDENT,
            "allocator": case.mode is Mode.ALLOCATOR,
            "cupti_briefly": case.cupti_briefly,
            "record_briefly": case.record_briefly and str(self._scratch / "brief"),
        }
        if model := WORKLOADS[case.workload].saved_model:
            request["folder"] = str(self._models / model)
        if case.mode is Mode.PEER:
            request["peer"] = case.variant
        elif case.mode is not Mode.PLAIN:
            settings = {"FOREFETCH_GPU_BUDGET": str(budget)} if budget else {}
            settings |= self._environment | case.environment
            profile = str(self._profile(case))
            request["library"] = str((case.build or self._build) / "lib/libforefetch.so")
            request["environment"] = {
                name: value.replace("{profile}", profile) for name, value in settings.items()
            }
        if runtime := WORKLOADS[case.workload].runtime:
            request["program"] = f"bench.runtimes.{WORKLOADS[case.workload].program}"
            request["unset"] = runtime.unset
            request["environment"] = runtime.environment | request.get("environment", {})
        return request

    def _rehearse(self, case: Case) -> Outcome:
        """Reads the workload's libraries into the file cache, so that no floor includes that."""
        steps = min(case.steps, WORKLOADS[case.workload].rehearsed_steps)
        request = self._request(replace(case, steps=steps))
        return self._ask(_worker_for(case), f"{case.workload}.rehearsal", request)

    def _budget(self, case: Case) -> int | None:
        resident = self._results.get((case.workload, RESIDENT))
        if not (resident and case.oversubscription):
            return None
        granules = int(resident["footprint"] / case.oversubscription) // _BUDGET_GRANULE
        return granules * _BUDGET_GRANULE

    def _run_case(self, case: Case) -> None:
        began = time.monotonic()
        resident = self._results.get((case.workload, RESIDENT))
        budget = self._budget(case)
        overflow = resident["footprint"] - budget if resident and budget is not None else None
        request = self._request(case, budget) | {"budget": budget, "overflow": overflow}
        rehearsal = self._rehearse(case) if case.variant == RESIDENT else None
        if rehearsal and not rehearsal.all("done"):
            outcome = rehearsal
        else:
            outcome = self._ask(_worker_for(case), f"{case.workload}.{case.variant}", request)
        link_rate = self._hardware["link_bytes_per_second"]
        result = summarize(
            case,
            outcome,
            budget=budget,
            resident=resident,
            link_rate=link_rate,
            pin_rate=self._hardware["pin_bytes_per_second"],
            rehearsal=rehearsal,
        )
        if case.variant == "record" and (profile := self._profile(case)).exists():
            result |= self._simulate(profile, budget, link_rate)
            self._keep_profiles()
        self._save(result, began)
        console.print_result(result, outcome.log, counters=self._counters)

    def _compare(self, case: Case) -> None:
        began = time.monotonic()
        pairs: list[paired.Pair] = []
        for start in range(paired.STARTS):
            pairs.append(self._run_pair(case, start))
            if pairs[-1].error:
                break
        result = paired.summarize(case, pairs) | {"gpu_budget": self._budget(case)}
        self._save(result, began)
        console.print_comparison(result, pairs[-1].plain.log, pairs[-1].tested.log)

    def _run_pair(self, case: Case, start: int) -> paired.Pair:
        name = f"{case.workload}.{case.variant}.{start + 1}"
        turns.prepare(self._scratch / name)
        cores = sorted(os.sched_getaffinity(0), reverse=True)
        shared = {
            "folder": str(self._scratch / name),
            "warm_up": paired.WARM_UP_STEPS,
            "steps": case.steps,
            "core": cores[start % len(cores)],
        }

        def run(side: Case, role: str) -> Outcome:
            request = self._request(side, self._budget(side))
            request["turns"] = shared | {"first": role == "plain"}
            return self._ask(_worker_for(side), f"{name}.{role}", request)

        with ThreadPoolExecutor(2) as threads:
            return paired.Pair(*threads.map(run, _sides(case, start), ("plain", "tested")))

    def _simulate(self, profile: Path, budget: int | None, link_rate: float) -> Result:
        settings = ["--gpu-budget", str(budget), "--link", f"{link_rate / 1e9:.0f}GB", "--json"]
        try:
            reply = subprocess.run(
                [self._build / "bin/forefetch", "simulate", profile, *settings],
                capture_output=True,
                text=True,
                timeout=_TOOL_SECONDS,
                check=False,
            )
            if reply.returncode:
                return {"simulate_error": reply.stderr[-300:]}
            return {"simulated_step_ms": json.loads(reply.stdout)["results"][0]["step_ms"]}
        except (subprocess.TimeoutExpired, ValueError, LookupError) as error:
            return {"simulate_error": repr(error)}

    def _keep_profiles(self) -> None:
        with tarfile.open(f"{self._stem}-profiles.tar.gz", "w:gz", compresslevel=1) as archive:
            for profile in self._scratch.glob("*.profile"):
                archive.add(profile, profile.name)

    def _save(self, result: Result, began: float) -> None:
        result["wall_s"] = round(time.monotonic() - began, 1)
        self._results[result["workload"], result["variant"]] = result
        runs.write(
            Path(f"{self._stem}.json"), self._hardware, with_best_link(list(self._results.values()))
        )
