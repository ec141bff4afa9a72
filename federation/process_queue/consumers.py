"""Who has taken items and not finished them. Each holds a lock, so that `join` does not wait for the dead."""

import os
import weakref
from pathlib import Path
from typing import Any

from federation.process_queue.state import Counts
from mq_backends.locks import FileLock


class Consumers:
    """Call the methods that take `counts` with the state locked."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._name, self._pid = "", 0
        self._leave: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Consumers, (self._folder,)

    def note_taken(self, counts: Counts) -> None:
        if self._pid != os.getpid():
            self.note_ended(counts)  # Or the state would grow with each short-lived consumer.
            self._name = os.urandom(6).hex()
            self._leave = weakref.finalize(self, FileLock(self._lock_file(self._name)).release)
            self._pid = os.getpid()
        counts.in_hand[self._name] = counts.in_hand.get(self._name, 0) + 1

    def note_done(self, counts: Counts) -> None:
        if self._pid == os.getpid() and counts.in_hand.get(self._name):
            counts.in_hand[self._name] -= 1
        elif other := next((name for name, items in counts.in_hand.items() if items), None):
            counts.in_hand[other] -= 1  # One process may finish what another took.
        elif counts.abandoned:
            counts.abandoned -= 1
        else:
            raise ValueError("task_done() called too many times")

    def note_ended(self, counts: Counts) -> None:
        for name in list(counts.in_hand):
            try:
                FileLock(self._lock_file(name)).release()
            except BlockingIOError:
                continue
            self._lock_file(name).unlink()
            counts.abandoned += counts.in_hand.pop(name)

    def leave(self) -> None:
        if self._leave:
            self._leave()

    def _lock_file(self, name: str) -> Path:
        return Path(self._folder, f"consumer-{name}")
