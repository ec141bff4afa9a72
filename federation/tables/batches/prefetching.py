"""Worker processes that convert pieces ahead of the consumer.

They are fresh interpreters. A fork could deadlock on a lock that one of the connection's threads holds, and
multiprocessing's `spawn` would run the user's script again.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from queue import Empty
from typing import Self

from federation.errors import FederationError
from federation.process_queue.plasma import PlasmaQueue
from federation.tables.batches.features import Features
from federation.tables.batches.packing import Chunk
from federation.tables.batches.sharding import Piece

_BYTES_AHEAD = 64 << 20
_PIECES_AHEAD = 2
_LIFE_CHECK_SECONDS = 0.2
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import work; work()"


class Prefetcher:
    """Deals pieces to its workers in turn and collects in the same order, so timing never changes the result."""

    def __init__(self, features: Features, workers: int) -> None:
        self._features, self._limit = features, workers
        self._workers: list[_Worker] = []
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def chunks(self, pieces: Iterable[Piece]) -> Iterator[Chunk]:
        owing: deque[_Worker] = deque()
        for index, piece in enumerate(pieces):
            if index % self._limit == len(self._workers):
                self._workers.append(_Worker(self._features, self._resources))
            owing.append(self._workers[index % self._limit])
            owing[-1].assign(piece)
            if len(owing) == _PIECES_AHEAD * self._limit:
                yield from owing.popleft().collect()
        for worker in owing:
            yield from worker.collect()


class _Worker:
    def __init__(self, features: Features, resources: ExitStack) -> None:
        self._pieces = resources.enter_context(PlasmaQueue())
        self._results = resources.enter_context(PlasmaQueue(max_bytes=_BYTES_AHEAD))
        # In a group of its own, so that Ctrl-C interrupts only the consumer.
        self._process = subprocess.Popen([sys.executable, "-P", "-c", _START], stdin=subprocess.PIPE, process_group=0)
        resources.callback(self._process.wait)
        resources.callback(self._process.kill)
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as orders:  # `collect` reports an early death.
            pickle.dump(sys.path, orders)
            pickle.dump((os.getpid(), features, self._pieces, self._results), orders)

    def assign(self, piece: Piece) -> None:
        self._pieces.put(piece)

    def collect(self) -> Iterator[Chunk]:
        """The chunks of its oldest piece."""
        while True:
            if (status := self._process.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise FederationError(f"the batch worker with pid {self._process.pid} {how}")
            try:
                result = self._results.get(timeout=_LIFE_CHECK_SECONDS)
            except Empty:
                continue
            if result is None:
                return
            if isinstance(result, Exception):
                raise result
            yield result


def work() -> None:
    """A worker's whole life. It answers each piece with its chunks and then None, or with an error."""
    consumer, features, pieces, results = pickle.load(sys.stdin.buffer)
    (watcher := threading.Thread(target=_end_with, args=(consumer, [pieces, results]), daemon=True)).start()
    try:
        while True:
            try:
                for chunk in pieces.get().chunks(features):
                    results.put(chunk)
                results.put(None)
            except Exception as error:
                error.add_note(f"In a batch worker:\n{traceback.format_exc()}")
                results.put(error)
    finally:
        if os.getppid() != consumer:  # The watcher has closed the queues, and ends the process without a traceback.
            watcher.join()


def _end_with(consumer: int, queues: list[PlasmaQueue]) -> None:
    # A pipe would not tell: the consumer's forked children keep it open.
    while os.getppid() == consumer:
        time.sleep(_LIFE_CHECK_SECONDS)
    for queue in queues:
        queue.close()
    os._exit(0)
