"""Fixtures that run real processes on simgpu. None of them can reach a real GPU.

FOREFETCH_BUILD names the build tree to test; the default is build/.
"""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("FOREFETCH_BUILD", ROOT / "build")).resolve()
TIMEOUT_SECONDS = 120
NO_TLS_GUESS = "intercept_tls_get_addr=0"  # tests/CMakeLists.txt says why.


def cmake_setting(name):
    cache = BUILD / "CMakeCache.txt"
    lines = cache.read_text().splitlines() if cache.exists() else []
    return next((line.partition("=")[2] for line in lines if line.startswith(f"{name}:")), "")


MANAGED = cmake_setting("FOREFETCH_MANAGED").upper() not in ("OFF", "0", "FALSE", "NO")
SANITIZER = cmake_setting("FOREFETCH_SANITIZE")


def pytest_configure(config):
    config.addinivalue_line("markers", "managed: needs a build with managed memory")
    config.addinivalue_line("markers", "sanitize: also run by make test-address and test-thread")
    config.addinivalue_line("markers", "unsanitized: preloads into programs that we did not build")


def pytest_runtest_setup(item):
    if item.get_closest_marker("managed") and not MANAGED:
        pytest.skip("this build has no managed memory")
    if item.get_closest_marker("unsanitized") and SANITIZER:
        pytest.skip("a sanitized library needs a sanitized host")


@dataclass
class Result:
    returncode: int
    stdout: str
    stderr: str
    summary: dict | None  # What --summary wrote.
    stats: dict | None  # simgpu's own counts.


class Simulator:
    """Runs commands in a temporary folder, with simgpu as the only CUDA driver.

    A program's bare name is looked up in build/tests, build/sim, build/bin and then PATH. Each
    method takes `memory` (the card's size), `env` (more variables) and `check` (assert success).
    """

    build = BUILD
    command = BUILD / "bin" / "forefetch"
    library = BUILD / "lib" / "libforefetch.so"
    managed = MANAGED
    sanitizer = SANITIZER

    def __init__(self, folder):
        assert (BUILD / "sim" / "libcuda.so.1").exists(), f"{BUILD} is not built; run make"
        self.folder = folder
        self._summary = folder / "summary.json"
        self._stats = folder / "simgpu.json"

    def program(self, name):
        built = (BUILD / folder / name for folder in ("tests", "sim", "bin"))
        return str(next((path for path in built if path.is_file()), name))

    def environment(self, memory="512MiB", env=None):
        ours = ("FOREFETCH_", "SIMGPU_", "CUDA_", "PYTORCH_", "LD_")
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(ours)},
            "LD_LIBRARY_PATH": str(BUILD / "sim"),
            "SIMGPU_MEMORY": memory,
            "SIMGPU_STATS": str(self._stats),
            # On a busy machine the learner can be kept waiting for longer than a short job lasts.
            "SIMGPU_SETTLE_MS": "2000",
            "ASAN_OPTIONS": f"{NO_TLS_GUESS} verify_asan_link_order=0",
            # By default each program would sleep for a second at exit, to let its threads race.
            "TSAN_OPTIONS": f"{NO_TLS_GUESS} halt_on_error=1 atexit_sleep_ms=100 "
            f"suppressions='{ROOT}/tests/tsan.supp'",
            **{name: str(value) for name, value in (env or {}).items()},
        }

    def plain(self, program, *arguments, memory="512MiB", env=None, check=True):
        """Runs a program without forefetch."""
        for stale in (self._summary, self._stats):
            stale.unlink(missing_ok=True)
        done = subprocess.run(
            [self.program(program), *map(str, arguments)],
            env=self.environment(memory, env),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        assert not check or done.returncode == 0, f"status {done.returncode}\n{done.stderr}"
        summary, stats = (
            json.loads(path.read_text()) if path.exists() else None
            for path in (self._summary, self._stats)
        )
        return Result(done.returncode, done.stdout, done.stderr, summary, stats)

    def cli(self, *arguments, **settings):
        """Runs `forefetch ARGUMENTS`."""
        return self.plain(self.command, *arguments, **settings)

    def run(self, program, *arguments, options=(), **settings):
        """Runs a program under `forefetch run OPTIONS`."""
        command = (self.program(program), *arguments)
        return self.cli("run", "--summary", self._summary, *options, "--", *command, **settings)

    def preload(self, program, *arguments, env=None, **settings):
        """Runs a program with LD_PRELOAD alone."""
        env = {"LD_PRELOAD": self.library, "FOREFETCH_SUMMARY": self._summary, **(env or {})}
        return self.plain(program, *arguments, env=env, **settings)


@pytest.fixture
def sim(tmp_path):
    return Simulator(tmp_path)


@pytest.fixture(params=[pytest.param("managed", marks=pytest.mark.managed), "pinned"])
def engine(request):
    """Repeats a test for each engine in this build."""
    return request.param
