"""What a measured process tells the suite, as JSON lines."""

import ctypes
import json
import time
from typing import TextIO

_STATS_CAPACITY = 1 << 16


class Events:
    """`library` is the path of forefetch, in a process that runs under it."""

    def __init__(self, file: TextIO, library: str | None) -> None:
        self.library = ctypes.CDLL(library) if library else None
        self._file = file
        self._buffer = ctypes.create_string_buffer(_STATS_CAPACITY)

    def emit(self, event: str, **fields: object) -> None:
        print(json.dumps({"event": event, "time": time.monotonic(), **fields}), file=self._file)

    def stats(self) -> object:
        if self.library is None:
            return None
        self.library.forefetch_stats_json(self._buffer, ctypes.c_size_t(_STATS_CAPACITY))
        return json.loads(self._buffer.value or "null")
