"""The build that is measured: choosing it, asking about it, and running its programs."""

import argparse
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

_TIMEOUT_SECONDS = 1800
_GPU_SCRIPT = Path(__file__).resolve().parent.parent / "tests/gpu/run"


class BuildError(Exception):
    """The build cannot run the benchmark, or a run of it failed."""


def output_of(command: Sequence[str | Path], environment: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def has_managed_memory(build: Path) -> bool:
    return "managed memory: on" in output_of([build / "bin" / "forefetch", "--version"])


def environment_without(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def simulated_environment(build: Path) -> dict[str, str]:
    """One in which simgpu, with its defaults, is the only driver."""
    if not (build / "sim" / "libcuda.so.1").exists():
        raise BuildError(f"{build} has no simgpu; run make")
    return environment_without("FOREFETCH_", "SIMGPU_") | {"LD_LIBRARY_PATH": str(build / "sim")}


def _permitted(text: str) -> Path:
    build = Path(text).resolve()
    if os.environ.get("FOREFETCH_TEST_GPU") and str(build) != os.environ.get("FOREFETCH_BUILD"):
        raise argparse.ArgumentTypeError(f"{build} is not the build that tests/gpu/run checked")
    return build


def another_build(text: str) -> Path:
    """A build to compare with. Under tests/gpu/run, it has to pass that script's checks too."""
    build = Path(text).resolve()
    if not (build / "bin/forefetch").is_file():
        raise ValueError(f"{build} has no bin/forefetch")
    if os.environ.get("FOREFETCH_TEST_GPU"):
        try:
            output_of([_GPU_SCRIPT, build, "true"])
        except BuildError as error:
            raise ValueError(str(error)) from error
    return build


def add_build_option(parser: argparse.ArgumentParser) -> None:
    """Adds --build, whose value is an absolute path."""
    parser.add_argument(
        "--build",
        type=_permitted,
        default=os.environ.get("FOREFETCH_BUILD") or "build",
        help="the folder with bin/ and lib/; by default FOREFETCH_BUILD, or else build",
    )
