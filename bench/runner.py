"""Hands cases to workers, one at a time, and watches the card and the host from outside."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_IMPORT_SECONDS = 180
_EXIT_SECONDS = 30
_SAMPLE_SECONDS = 0.05


class WorkerError(Exception):
    """A worker has died or stopped answering."""


@dataclass
class Sample:
    time: float
    card_bytes: int | None
    host_available_bytes: int


@dataclass
class Outcome:
    """Everything seen of one process."""

    error: str | None = None
    events: list[dict[str, Any]] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    log: str = ""

    def all(self, event: str) -> list[dict[str, Any]]:
        return [each for each in self.events if each["event"] == event]


class Meter:
    """The machine's own accounting, which a library inside the measured process cannot alter."""

    def __init__(self) -> None:
        self.driver: str | None = None
        try:
            import pynvml

            pynvml.nvmlInit()
            self._nvml, self._card = pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)
            self.driver = pynvml.nvmlSystemGetDriverVersion()
        except Exception as error:  # noqa: BLE001 (NVML's error type needs the import)
            print(f"The card's memory use is not measured: {error}", file=sys.stderr)

    def sample(self) -> Sample:
        used = self._nvml.nvmlDeviceGetMemoryInfo(self._card).used if self.driver else None
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        return Sample(time.monotonic(), used, int(available) * 1024)


class Worker:
    """A `bench.worker` process, which starts importing at once."""

    def __init__(self, launcher: list[str], log: Path) -> None:
        self._log = log
        self._ready = False
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "bench.worker"],
                cwd=ROOT,
                env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "4", **os.environ},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
            )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def close(self) -> None:
        self._requests.close()
        self._process.terminate()
        self._process.wait()

    def _poll(self, seconds: float) -> int | None:
        if not select.select([self._replies], [], [], seconds)[0]:
            return None
        if not (line := self._replies.readline()):
            raise WorkerError(f"the worker died: {self._log.read_text()[-1500:]}")
        return int(line)

    def _expect(self, seconds: float) -> int:
        if (reply := self._poll(seconds)) is None:
            self._process.terminate()
            raise WorkerError(f"the worker gave no answer in {seconds} s")
        return reply

    def wait_until_ready(self) -> None:
        if not self._ready:
            self._expect(_IMPORT_SECONDS)
            self._ready = True

    def run(self, request: dict[str, Any], stem: Path, meter: Meter) -> Outcome:
        """Runs one request to its end or its timeout. A failure is reported in the outcome."""
        events, log = Path(f"{stem}.events"), Path(f"{stem}.log")
        events.touch()
        log.touch()
        outcome = Outcome()
        try:
            outcome.error = self._supervise(
                {**request, "events": str(events), "log": str(log)}, meter, outcome.samples
            )
        except (WorkerError, BrokenPipeError) as error:
            outcome.error = str(error)
        whole_lines = events.read_text().split("\n")[:-1]
        outcome.events = [json.loads(line) for line in whole_lines]
        outcome.log = log.read_text(errors="replace")
        return outcome

    def _supervise(
        self, request: dict[str, Any], meter: Meter, samples: list[Sample]
    ) -> str | None:
        self.wait_until_ready()
        samples.append(meter.sample())
        self._requests.write(json.dumps(request).encode() + b"\n")
        child = self._expect(_EXIT_SECONDS)
        deadline = time.monotonic() + request["timeout"]
        status = None
        try:
            while status is None and time.monotonic() < deadline:
                status = self._poll(_SAMPLE_SECONDS)
                samples.append(meter.sample())
        finally:
            if status is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
        if status is None:
            self._expect(_EXIT_SECONDS)
            return f"timed out after {request['timeout']} s"
        return f"exit status {status}" if status else None
