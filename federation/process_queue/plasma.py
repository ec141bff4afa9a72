"""The queue that users see."""

import math
import os
import time
from contextlib import ExitStack
from queue import Empty, Full
from typing import Any, Self

from federation.codec.values import encode
from federation.errors import ConfigError, FederationError
from federation.process_queue.consumers import Consumers
from federation.process_queue.folders import create_folders
from federation.process_queue.items import Draft, no_room, open_item, read_item, remove_item
from federation.process_queue.state import Counts, SharedState
from federation.storage.disk import is_disk_full


class PlasmaQueue:
    """A FIFO between the processes of one machine, used like `multiprocessing.JoinableQueue`.

    Arrays and Arrow data are written once, to shared memory or to `directory`, and come out mapped.
    `maxsize` limits the items that wait and `max_bytes` their total size; 0 is no limit.
    """

    def __init__(
        self, maxsize: int = 0, *, max_bytes: int = 0, directory: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(max_bytes, int) or max_bytes < 0:
            raise ConfigError(f"max_bytes must be a whole number of bytes, or 0 for no limit, not {max_bytes!r}")
        self._maxsize, self._max_bytes = maxsize if maxsize > 0 else math.inf, max_bytes or math.inf
        self._folders = []
        try:
            with ExitStack() as undo:
                for folder in create_folders(directory):
                    self._folders.append(folder)
                    undo.callback(folder.release)
                self._state = SharedState(self._folders[0].path)
                undo.pop_all()
        except OSError as error:
            raise ConfigError(f"cannot make the queue's folder: {error}") from None
        self._stores = [folder.store for folder in self._folders]
        self._consumers = Consumers(self._folders[0].path)
        self._is_closed = False

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        """On return the item is in the queue, and the caller may change `obj` or exit."""
        self._check_open()
        deadline, draft = _deadline(block, timeout), Draft(self._stores)

        def has_room(counts: Counts) -> bool:
            self._check_open()
            # An item larger than the limit goes in alone, or it would wait for ever.
            fits = counts.queued_bytes + draft.size <= self._max_bytes or not counts.queued
            return fits and counts.queued < self._maxsize

        with self._state.when(has_room, deadline, Full):
            pass  # Only then is the item worth writing, which is done without the lock.
        try:
            encode(obj, draft, is_own=True)
            draft.flush()
            with self._state.when(has_room, deadline, Full) as counts:
                draft.publish(counts.tail)
                counts.tail += 1
                counts.queued_bytes += draft.size
        except BaseException as error:
            draft.discard()
            if is_disk_full(error):
                raise no_room() from None
            raise

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """The oldest item. Its arrays are writable, and stay valid after `close`."""
        self._check_open()

        def has_item(counts: Counts) -> bool:
            self._check_open()
            return counts.queued > 0

        with ExitStack() as stack:
            with self._state.when(has_item, _deadline(block, timeout), Empty) as counts:
                position = counts.head
                file = stack.enter_context(open_item(self._stores, position))
                counts.head += 1
                counts.queued_bytes -= os.fstat(file.fileno()).st_size
                self._consumers.note_taken(counts)
            remove_item(self._stores, position)
            return read_item(file)

    def put_nowait(self, obj: Any) -> None:
        self.put(obj, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def qsize(self) -> int:
        return self._counts().queued

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        counts = self._counts()
        return counts.queued >= self._maxsize or counts.queued_bytes >= self._max_bytes

    def task_done(self) -> None:
        self._check_open()
        with self._state.locked() as counts:
            self._consumers.note_done(counts)

    def join(self, timeout: float | None = None) -> None:
        """Wait for a `task_done` for every item. Items that went with a dead consumer are reported, once."""
        self._check_open()

        def is_settled(counts: Counts) -> bool:
            self._check_open()
            if counts.queued:
                return False
            self._consumers.note_ended(counts)
            return not any(counts.in_hand.values())

        with self._state.when(is_settled, _deadline(True, timeout), TimeoutError) as counts:
            abandoned, counts.abandoned = counts.abandoned, 0
        if abandoned:
            raise FederationError(f"consumers ended without calling task_done() for {abandoned} of the queue's items")

    def close(self) -> None:
        """End this process's use of the queue. The last process to do so removes its files."""
        self._is_closed = True
        self._consumers.leave()
        for folder in self._folders:
            folder.release()

    def join_thread(self) -> None:
        """For code written for `multiprocessing.Queue`. Here `put` leaves nothing to a thread."""

    cancel_join_thread = join_thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._check_open()
        return self.__dict__

    def _counts(self) -> Counts:
        self._check_open()
        with self._state.locked() as counts:
            return counts

    def _check_open(self) -> None:
        if self._is_closed:
            raise ValueError("the queue is closed")


def _deadline(block: bool, timeout: float | None) -> float:
    if not block:
        return -math.inf
    return math.inf if timeout is None else time.monotonic() + timeout
