"""What the processes of a queue share: a few counts in a locked file, and a way to wait until they change.

A change is one small write, so a process that is killed has made all of it or none.
"""

import fcntl
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

_LENGTH_BYTES = 4
_RECHECK_SECONDS = 0.25
"""Nobody rings the bell when a process dies."""


class Counts(msgspec.Struct, array_like=True):
    head: int = 0
    tail: int = 0
    queued_bytes: int = 0
    in_hand: dict[str, int] = {}
    """For each consumer, the items that it has taken and not called `task_done` for."""
    abandoned: int = 0
    """The same, for all the consumers that have ended."""

    @property
    def queued(self) -> int:
        return self.tail - self.head


_decoder = msgspec.msgpack.Decoder(Counts)


class SharedState:
    def __init__(self, folder: str) -> None:
        self._file, self._bell = f"{folder}/state", f"{folder}/bell"
        os.mkfifo(self._bell, 0o600)
        with open(self._file, "xb") as file:
            file.write(_encode(Counts()))

    @contextmanager
    def locked(self) -> Iterator[Counts]:
        """Saves the counts if the block changes them and ends well."""
        # Unlike flock, lockf is not passed to a forked child. It does not keep threads apart, though.
        with _among_threads, open(self._file, "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            saved = file.readall()
            counts = _decoder.decode(saved[_LENGTH_BYTES:][: int.from_bytes(saved[:_LENGTH_BYTES], "little")])
            yield counts
            if not saved.startswith(changed := _encode(counts)):
                os.pwrite(file.fileno(), changed, 0)
                self._ring()

    @contextmanager
    def when(self, is_ready: Callable[[Counts], bool], deadline: float, late: type[Exception]) -> Iterator[Counts]:
        """`locked`, once `is_ready` holds. Raises `late` at the deadline."""
        while True:
            with ExitStack() as stack:
                with self.locked() as counts:
                    if is_ready(counts):
                        yield counts
                        return
                    if (left := deadline - time.monotonic()) <= 0:
                        raise late
                    # Opened under the lock, so that no change goes unheard.
                    bell = os.open(self._bell, os.O_RDONLY | os.O_NONBLOCK)
                    stack.callback(os.close, bell)
                listener = select.poll()
                listener.register(bell, select.POLLIN)
                listener.poll(1000 * min(left, _RECHECK_SECONDS))

    def _ring(self) -> None:
        """A writer that opens a FIFO and hangs up wakes all of its readers, and leaves nothing to clear."""
        with suppress(OSError):  # Mostly nobody is waiting. The change is made anyway, and waiters look again soon.
            os.close(os.open(self._bell, os.O_WRONLY | os.O_NONBLOCK))


def _encode(counts: Counts) -> bytes:
    encoded = msgspec.msgpack.encode(counts)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def _renew_in_child() -> None:
    global _among_threads
    _among_threads = threading.Lock()


_among_threads = threading.Lock()
os.register_at_fork(after_in_child=_renew_in_child)
