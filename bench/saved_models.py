"""Where the models that cases load from files are kept during a run."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.runner import ROOT, Outcome

_MEMORY = Path("/dev/shm")
# Half is for the models. A machine with less to spare needs it for the cases.
_ROOM_BYTES = 60 * 10**9


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """In memory where there is room, so that no write to a disk goes on beside timed steps."""
    roomy = _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free >= _ROOM_BYTES
    return tempfile.TemporaryDirectory(prefix="forefetch-models-", dir=_MEMORY if roomy else None)


def write_gguf(folder: Path, *, tiny: bool, seconds: float) -> Outcome:
    """Writes llama.cpp's model. That needs neither PyTorch nor a GPU, and so no worker."""
    command = [sys.executable, "-m", "bench.runtimes.gguf_model", str(folder), *["--tiny"] * tiny]
    try:
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        return Outcome(error=f"timed out after {seconds} s")
    error = f"exit status {done.returncode}" if done.returncode else None
    return Outcome(error=error, log=done.stderr)
