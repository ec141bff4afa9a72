"""All that fedbus asks of the machine and of its caller. asyncio and the simulation each have their own."""

import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from federation.runtime.addressing import open_backend
from federation.staging.journal import Thresholds
from federation.storage.disk import DISK, Disk

Step = Callable[[], object]


class CallCancelled(BaseException):
    """Unwinds the call of a cancelled task, from a place where it waits or pauses."""


class Signal(queue.SimpleQueue[None]):
    """Ends one thread's next sleep. It costs a tenth of a `threading.Event`."""

    def set(self) -> None:
        if self.empty():
            self.put(None)

    def sleep(self, seconds: float) -> None:
        try:  # noqa: SIM105
            self.get(timeout=max(0, seconds))
        except queue.Empty:
            pass


class Caller:
    """A thread. It cannot be cancelled, so it gets whatever its call returns."""

    can_be_cancelled = False

    def pause(self) -> None:
        """Called between the parts of a long job, with no lock held."""

    def if_cancelled(self, undo: Step) -> None:
        """`undo` runs if the caller never learns how its call ended."""

    def on_return(self, take: Step, record: Step | None = None) -> None:
        """`take` is quick, and runs only once the caller is sure to get the result or the error.

        The call itself ends with `record`. If `take` runs later than that, `record` runs again.
        """
        take()


class Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...

    def release(self) -> None: ...

    def _is_owned(self) -> bool:
        """By this thread. It is how `threading.Condition` asks, too."""

    def __enter__(self) -> object: ...

    def __exit__(self, kind: None, error: None, traceback: None, /) -> None: ...


class System:
    owns_process = True
    """Whether connections are to close at the interpreter's exit, and when they are collected."""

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

    def jittered(self, seconds: float) -> float:
        """From half to all of that, so that two processes that have collided do not collide again."""
        return seconds * (0.5 + self.random_bytes(1)[0] / 512)

    def spawn(self, name: str, work: Callable[[], None]) -> Callable[[float], None]:
        """Returns what waits, for some seconds at most, until the work has ended."""
        (thread := threading.Thread(target=work, name=name, daemon=True)).start()
        return thread.join
