"""The connection that all the groups of a process share, and how it ends.

A call that fails leaves the ranks out of step, and others may be waiting for our part in it. So the first failure ends
the connection, and tells them its cause.
"""

import atexit
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from federation.config import Config
from federation.errors import (
    FRESH_ADVICE,
    FederationError,
    PeerAbortedError,
    PeerLostError,
    TransferTimeoutError,
    is_success,
)
from federation.integrations.torch.lanes import Lanes
from federation.protocol.clock import COURTESY_SECONDS, GRACE_SECONDS
from federation.runs.together import start_together
from federation.runtime import log
from federation.runtime.exits import has_returned, is_signalled, main_frame


class OutOfStepError(FederationError):
    """The ranks have made different calls."""


class Receiving(tuple[Hashable, ...]):
    """A lane of receives, which may never end, and which nobody else depends on."""


class World:
    def __init__(self, config: Config) -> None:
        self.parties, self.rank = config.everyone, config.everyone.index(config.party)
        self.groups: Counter[tuple[int, ...]] = Counter()
        """How many were made of each list of ranks."""
        self.objects: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
        """Those of the object collectives under way, by the token that stands for each in a tensor."""
        self._lanes, self._failing, self._pid = Lanes(), Lock(), os.getpid()
        self._main = main_frame()
        self._failure: tuple[str, BaseException | None] | None = None
        try:
            self.fed = start_together(config)
        except (PeerLostError, PeerAbortedError) as error:
            raise dist.DistBackendError(self._describe(error)) from error
        # Many scripts never destroy their group. A process that `multiprocessing` has forked runs only the second hook.
        atexit.register(self._close_at_exit)
        self._finalizer = Finalize(None, self._close_at_exit, exitpriority=0)

    def name_of(self, rank: int) -> str:
        return f"rank {rank} ({self.parties[rank]})"

    def submit(self, lane: Hashable, job: Callable[[], None]) -> Future[None]:
        def run() -> None:
            with self.guard(), torch.inference_mode():  # In that mode, tensors from any mode can be written.
                job()

        if os.getpid() != self._pid:
            raise dist.DistBackendError("a process group does not survive a fork")
        return self._lanes.submit(lane, run)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Raises the first failure, as the error that torch's scripts expect."""
        if self._failure is None:
            try:
                yield
                return
            except Exception as error:
                self.fail(error)
        assert self._failure is not None
        raise dist.DistBackendError(self._failure[0]) from self._failure[1]

    def fail(self, error: BaseException) -> None:
        if self._note_failure(text := self._describe(error), error):
            if isinstance(error, Exception):  # Nobody may ever wait for the call that met it.
                log.warning("leaving the process group: %s", text)
            self.fed.abort(self._reason_for_peers(error))

    def close(self, error: BaseException | None, *, is_sure: bool = True) -> None:
        """`error` is the one in flight, as in a `finally` block. Unless it `is_sure`, there may be one unseen."""
        atexit.unregister(self._close_at_exit)
        self._finalizer.cancel()
        error = None if is_success(error) and not is_signalled(error) else error
        patience = None if is_sure and error is None else GRACE_SECONDS
        try:
            if not self._lanes.wait_for(lambda lane: not isinstance(lane, Receiving), patience):
                self.fail(error or SystemExit())
            elif error is not None:
                if isinstance(error, Exception):  # The others can still finish the calls that we have finished.
                    with suppress(FederationError):
                        self.fed.flush()
                self.fail(error)
            elif self._note_failure("the process group was destroyed", None):
                self.fed.close()
        except FederationError as failure:
            raise dist.DistBackendError(self._describe(failure)) from failure
        except BaseException as interruption:
            self.fail(interruption)
            raise
        finally:
            self._lanes.join(COURTESY_SECONDS)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
            self.close(error, is_sure=has_returned(self._main))

    def _note_failure(self, text: str, cause: BaseException | None) -> bool:
        """Whether it is the first."""
        with self._failing:
            is_first, self._failure = self._failure is None, self._failure or (text, cause)
        return is_first

    def _describe(self, error: BaseException) -> str:
        if not isinstance(error, FederationError):
            return f"this rank met {type(error).__name__}"
        problem = str(error.args[0]).replace(f"; {FRESH_ADVICE}", "")  # Each start is a fresh one here.
        return f"{self.name_of(self.parties.index(error.peer))}: {problem}" if error.peer in self.parties else problem

    def _reason_for_peers(self, error: BaseException) -> str:
        """Most errors' text may hold private data, such as the names of columns or of other transfers."""
        if isinstance(error, OutOfStepError | PeerAbortedError):
            return self._describe(error)
        if isinstance(error, PeerLostError | TransferTimeoutError) and error.peer in self.parties:
            what = "has left or is lost" if isinstance(error, PeerLostError) else "did not make its call in time"
            return f"{self.name_of(self.parties.index(error.peer))} {what}"
        return type(error).__name__
