"""The reading end of a topic's folder.

The reader holds the folder's lock and sleeps on a named pipe, the bell, into which publishers write their messages'
names. So it seldom has to list the folder, which stays slow for good once many messages have waited there.
"""

import os
import re
import secrets
import select
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mq_backends.base import BackendError, Loan, RefusedError, TopicBusyError
from mq_backends.local.permissions import LOCK, Permissions, open_entry
from mq_backends.locks import FileLock

_SUFFIX = ".msg"
_NAMES = re.compile(rb"(\d{20}-[0-9a-f]{16}\.msg\n){1,48}")
"""More would not fit the smallest pipe, so some might be missing."""
_LISTING_SECONDS = 1.0  # A publisher may die between the rename and the bell.


class Names:
    """For one publisher's messages. They sort in the order of publishing, across reboots and steps of the clock."""

    def __init__(self) -> None:
        self.token, self._boot = secrets.token_hex(8), time.time_ns() - time.monotonic_ns()

    def new(self) -> str:
        return f"{self._boot + time.monotonic_ns():020}-{self.token}{_SUFFIX}"


def messages_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if name.endswith(_SUFFIX)]


def ring(folder: Path, name: str) -> None:
    with suppress(OSError):  # Nobody listens, or the bell is full.
        bell = open_entry(f"{folder}/bell", os.O_RDWR)
        try:
            os.write(bell, f"{name}\n".encode())
        finally:
            os.close(bell)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise RefusedError(str(error)) from None
    except OSError as error:
        raise BackendError(str(error)) from None


class Mailbox(Loan):
    def __init__(self, folder: Path, permissions: Permissions) -> None:
        self._folder, self._list_at, self._is_closed = folder, 0.0, False
        self._waiting: deque[str] = deque()
        self._lent: deque[str] = deque()
        self._lent_names: set[str] = set()
        self._reading = threading.Lock()
        with translated(), ExitStack() as undo:
            permissions.make_topic(folder)
            try:
                self._lock = FileLock(folder / LOCK)
            except BlockingIOError:
                raise TopicBusyError(f"{folder.name} already has a reader") from None
            undo.callback(self._lock.release)
            with suppress(FileExistsError):
                os.mkfifo(folder / "bell")
            for name in LOCK, "bell":
                permissions.adopt(folder / name)
            self._bell = open_entry(folder / "bell", os.O_RDWR)
            undo.pop_all()
        self._ringing = select.poll()
        self._ringing.register(self._bell, select.POLLIN)

    def next(self, seconds: float) -> BinaryIO | None:
        with self._reading, translated():
            if not (self._waiting or self._is_closed):
                self._waiting += self._arrivals(seconds)
            while self._waiting and not self._is_closed:
                if (name := self._waiting.popleft()) not in self._lent_names:
                    with suppress(FileNotFoundError):  # It was both listed and rung, or the topic was purged.
                        file = open(f"{self._folder}/{name}", "rb", 0, opener=open_entry)  # noqa: SIM115
                        self._lent.append(name)
                        self._lent_names.add(name)
                        return file
            return None

    def settle(self, count: int) -> None:
        with translated():
            for _ in range(count):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._folder}/{self._lent[0]}")
                self._lent_names.remove(self._lent.popleft())

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._bell, b"\0")

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.wake()
            with self._reading:
                os.close(self._bell)
            self._lock.release()

    def _arrivals(self, seconds: float) -> list[str]:
        is_ringing = self._ringing.poll(seconds * 1000 if self._list_at else 0)
        rung = os.read(self._bell, 65536) if is_ringing else b""
        if time.monotonic() < self._list_at and (not rung or _NAMES.fullmatch(rung)):
            return rung.decode().split()
        if not self._lock.is_intact():
            raise FileNotFoundError(f"{self._folder} was deleted")
        # A listing taken during renames can show a message and miss the one before it. A second one cannot.
        newest = max(messages_in(self._folder), default=None)
        names = sorted(name for name in messages_in(self._folder) if name <= newest) if newest else []
        self._list_at = time.monotonic() + _LISTING_SECONDS
        return names
