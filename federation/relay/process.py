"""Fits a process that runs nothing but a relay to its thousand threads and sockets, and sets up its log."""

import logging
import math
import resource
import sys
import threading
import time
from contextlib import suppress

from federation.relay import log
from federation.runtime import heap

_MOST_FILES, _REPEAT_SECONDS, _REMEMBERED_LINES = 1 << 16, 60, 1000
_RELEASE_SECONDS = 1


def prepare_process() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    with suppress(ValueError, OSError):  # The usual 1,024 would be used up by a hundred sites.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    heap.limit_heaps(2)
    heap.keep_freed(8 << 20)
    threading.Thread(target=_release_memory, name="fedbus-relay-heap", daemon=True).start()
    # Each thread that waits for the interpreter wakes this often, and hundreds may. All let go of it for I/O anyway.
    sys.setswitchinterval(0.25)
    (handler := logging.StreamHandler()).setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(_Repeats())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    threading.excepthook = lambda failure: log.error("a request failed", exc_info=failure.exc_value)


def _release_memory() -> None:
    """Connections' small buffers settle where messages have been, and each new message then needs fresh room."""
    while True:
        time.sleep(_RELEASE_SECONDS)
        heap.release_freed()


class _Repeats(logging.Filter):
    """A fault that lasts, or that each party meets, is logged once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if record.created - self._logged_at.get(line := record.getMessage(), -math.inf) < _REPEAT_SECONDS:
            return False
        if len(self._logged_at) >= _REMEMBERED_LINES:
            self._logged_at = {}
        self._logged_at[line] = record.created
        return True
