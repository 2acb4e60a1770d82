"""Where the models that cases load from files are kept during a run."""

import shutil
import tempfile
from pathlib import Path

_MEMORY = Path("/dev/shm")
# Half is for the models. A machine with less to spare needs it for the cases.
_ROOM_BYTES = 60 * 10**9


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """In memory where there is room, so that no write to a disk goes on beside timed steps."""
    roomy = _MEMORY.is_dir() and shutil.disk_usage(_MEMORY).free >= _ROOM_BYTES
    return tempfile.TemporaryDirectory(prefix="forefetch-models-", dir=_MEMORY if roomy else None)
