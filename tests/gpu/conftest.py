"""Fixtures for tests on a real GPU. Only tests/gpu/run, which checks the build, enables them.

Tests share the card and the host budget. Their findings and their processes' stderr are appended to
gpu-tests.jsonl and gpu-tests.log in FOREFETCH_TEST_OUT (by default the build folder). With
FOREFETCH_TEST_QUIET_CARD=1, nothing else runs during a program's timed steps.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import pytest
from card import Card

if not os.environ.get("FOREFETCH_TEST_GPU"):
    collect_ignore_glob = ["*"]

HERE = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 100
QUEUED_TIMEOUT_SECONDS = 240  # For a program that may wait for every other one's turn.
OVERSUBSCRIPTION = 1.5


def pytest_configure(config):
    if hasattr(config.option, "maxschedchunk"):
        config.option.maxschedchunk = 1


def pytest_collection_modifyitems(items):
    """Pairs each slow test with a quick one, because xdist starts a worker on two tests."""
    if not os.environ.get("FOREFETCH_TEST_GPU"):
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    run_twice = ("test_programs.py", "test_tensors.py")
    slow.sort(key=lambda item: item.path.name not in run_twice)
    alone = [item for item in items if item.get_closest_marker("alone")]
    quick = [item for item in items if item not in slow + alone]
    items[:] = [item for pair in zip_longest(slow, quick) for item in pair if item] + alone


@dataclass
class Result:
    stdout: str
    stderr: str
    summaries: list  # Of each process that used the GPU under forefetch.

    @property
    def output(self):
        """The JSON objects that the program printed, merged."""
        lines = (line for line in self.stdout.splitlines() if line.startswith('{"'))
        return {key: value for line in lines for key, value in json.loads(line).items()}

    @property
    def summary(self):
        (only,) = self.summaries
        return only


class Gpu:
    """Runs commands in a temporary folder. A name ending in .py is a script under tests/gpu."""

    def __init__(self, test, folder, card):
        self.build = Path(os.environ["FOREFETCH_BUILD"])
        self.command = self.build / "bin/forefetch"
        self.folder = folder
        self._test = test
        self._card = card
        self._out = Path(os.environ.get("FOREFETCH_TEST_OUT", self.build))
        all_gib = int(os.environ["FOREFETCH_HOST_BUDGET"].removesuffix("GiB"))
        share_mib = all_gib * 1024 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
        self._environment = {
            **os.environ,
            "FOREFETCH_HOST_BUDGET": f"{min(4096, share_mib)}MiB",
            "FOREFETCH_SUMMARY": str(folder / "summary-%p.json"),
            "TURN_REQUEST": str(folder / "turn"),
            "OMP_NUM_THREADS": "1",
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }

    @staticmethod
    def _spell(command):
        first, *rest = map(str, command)
        return (
            [sys.executable, str(HERE / first), *rest] if first.endswith(".py") else [first, *rest]
        )

    def _append(self, name, text):
        with (self._out / name).open("a") as file:
            file.write(text)

    def note(self, **finding):
        self._append("gpu-tests.jsonl", json.dumps(finding) + "\n")

    def plain(self, *command, env=None, check=True, queued=False):
        """Runs a command without the preload. Its time limit holds even if pytest is killed.

        A variable that is None in `env` is removed.
        """
        variables = self._environment | (env or {})
        for stale in self.folder.glob("summary-*.json"):
            stale.unlink()
        seconds = QUEUED_TIMEOUT_SECONDS if queued else TIMEOUT_SECONDS
        # Files, not pipes: a child that is left behind cannot hold the test up.
        with (self.folder / "stdout").open("w") as out, (self.folder / "stderr").open("w") as err:
            status = self._card.call(
                ["timeout", "--kill-after=5", str(seconds), *self._spell(command)],
                request=Path(self._environment["TURN_REQUEST"]),
                env={name: value for name, value in variables.items() if value is not None},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        stdout, stderr = (
            (self.folder / name).read_text(errors="replace") for name in ("stdout", "stderr")
        )
        heading = f"=== {self._test}: {' '.join(map(str, command))}: {status}"
        self._append("gpu-tests.log", f"{heading}\n{stdout[-4000:]}{stderr[-8000:]}\n")
        if check and status != 0:
            pytest.fail(f"status {status}: {(stderr or stdout)[-600:]}", pytrace=False)
        summaries = [json.loads(path.read_text()) for path in self.folder.glob("summary-*.json")]
        return Result(stdout, stderr, [each for each in summaries if each["allocations"]])

    def cli(self, *arguments, **settings):
        return self.plain(self.command, *arguments, **settings)

    def run(self, *command, options=(), **settings):
        """Runs a command under `forefetch run OPTIONS`."""
        return self.cli("run", *options, "--", *self._spell(command), **settings)

    def oversubscribe(self, name, *command, options=(), env=None, plainly=None, opted_out=False):
        """Runs a program resident and then at 1.5x, and checks its results and its memory.

        `plainly` is the resident run's command, for a program that itself calls forefetch.
        `opted_out` says that it was told not to stream, and keeps it out of the docs' table.
        """
        resident = self.plain(*(plainly or command), env=env, queued=True).output
        budget = int(resident["footprint"] / OVERSUBSCRIPTION)
        options = ("--gpu-budget", budget, *options)
        result = self.run(*command, options=options, env=env, queued=True)
        identical = result.output["results"] == resident["results"]
        assert result.summaries, "forefetch redirected nothing"
        first = result.summaries[0]
        self.note(
            program=name,
            identical=identical,
            opted_out=opted_out,
            quiet_card=self._card.quiet,
            footprint=resident["footprint"],
            gpu_budget=budget,
            resident_steps_ms=resident["steps_ms"],
            steps_ms=result.output["steps_ms"],
            summary=first,
        )
        assert identical
        for summary in result.summaries:
            assert summary["engine"] == "pinned"
            assert summary["peak_device_bytes"] <= budget
            assert summary["peak_host_bytes"] > resident["footprint"] / 10
        return result


@pytest.fixture
def gpu(request, tmp_path, tmp_path_factory):
    shared = tmp_path_factory.getbasetemp().parent
    card = Card(shared, quiet=os.environ.get("FOREFETCH_TEST_QUIET_CARD") == "1")
    with card.memory(alone=bool(request.node.get_closest_marker("alone"))):
        yield Gpu(request.node.name, tmp_path, card)
