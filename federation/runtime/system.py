"""All that a connection asks of the machine. The simulation puts one of its own in its place."""

import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from federation.runtime.addressing import open_backend
from federation.runtime.callers import Caller, Signal
from federation.staging.disk import DISK, Disk
from federation.staging.journal import Thresholds


class Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...

    def release(self) -> None: ...

    def _is_owned(self) -> bool:
        """By this thread. It is how `threading.Condition` asks, too."""

    def __enter__(self) -> object: ...

    def __exit__(self, kind: None, error: None, traceback: None, /) -> None: ...


class System:
    def __init__(self, disk: Disk = DISK) -> None:
        self.disk, self.thresholds = disk, Thresholds()
        self.now: Callable[[], float] = time.monotonic
        self.wall_clock: Callable[[], float] = time.time
        """Only for labels."""
        self.random_bytes: Callable[[int], bytes] = os.urandom
        self.lock: Callable[[], Lock] = threading.RLock  # type: ignore[assignment]
        self.signal: Callable[[], Signal] = Signal
        self.caller: Callable[[], Caller] = Caller
        self.open_backend = open_backend

    def spawn(self, name: str, work: Callable[[], None]) -> Callable[[float], None]:
        """Returns what waits, for some seconds at most, until the work has ended."""
        (thread := threading.Thread(target=work, name=name, daemon=True)).start()
        return thread.join
