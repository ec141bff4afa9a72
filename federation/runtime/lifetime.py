"""How a connection is opened again after Ctrl-C, and how it ends: by a call, at exit, or because nobody holds it.

Threads and exit hooks refer to this object, and never to the caller's, which can so be collected.
"""

import atexit
import gc
import operator
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from federation.config import Config
from federation.errors import ConfigError, FederationError, is_success
from federation.party import Party
from federation.protocol.effects import Admitted
from federation.protocol.rows import Row, Run
from federation.runtime import log
from federation.runtime.cleanup import remove_remains
from federation.runtime.endpoint import Endpoint
from federation.runtime.exits import has_returned, is_signalled, main_frame
from federation.runtime.system import System
from federation.staging.area import look_at, staging_folder

_held: "weakref.WeakValueDictionary[tuple[int, Path], Lifetime]" = weakref.WeakValueDictionary()
"""By process and staging folder, the latest that a caller was given."""


class _Ending(Enum):
    """How far the caller has gone. `destroy` after `close` opens another endpoint, which has a life of its own."""

    NONE = auto()
    CLOSED = auto()
    DESTROYED = auto()


class Lifetime:
    def __init__(self, config: Config, system: System, engine: Any = None, run: Run | None = None) -> None:
        self.config, self._system, self._run, self._pid = config, system, run, os.getpid()
        self.lock = system.lock()
        self._ending = _Ending.CLOSED  # Until it is opened.
        self._abort_reason: str | None = None
        self._earlier_error, self._main = sys.exception(), main_frame() if run and system.owns_process else None
        self._owner: weakref.ref[object] | None = None
        self._open(engine)

    @property
    def is_open(self) -> bool:
        return self._ending is _Ending.NONE

    def give_to(self, owner: object) -> None:
        """It closes once that is collected, or at exit."""
        if self._system.owns_process:
            self._owner = weakref.ref(owner, self._on_collected)
            _held[self._pid, staging_folder(self.config)] = self
            atexit.register(self._close_at_exit)

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise FederationError("a connection does not survive a fork; use it in the process that opened it")
        if any(map(operator.call, self.endpoint.step_tests)):
            raise FederationError("a signal's handler has stopped a call halfway, and may only close or abort")
        if self.endpoint.driver.is_interrupted:
            self._recover()

    def close(self, error: BaseException | None) -> None:
        """`error` is the one in flight, as in a `finally` block. A job that it ends may yet be resumed."""
        is_clean = is_success(error) or error is self._earlier_error
        self._close(is_clean=is_clean and not (self._run and is_signalled(error)))

    def leave(self) -> None:
        """Closes, and leaves the job to be resumed."""
        self._close(is_clean=False)

    def discard(self, *, keeps_state: bool = False) -> None:
        """Without a word to the peers."""
        with self.lock:
            self._begin_closing()
            self.endpoint.let_go(discards=not keeps_state)

    def abort(self, reason: str) -> None:
        if not self._puts_off(partial(self.abort, reason)):
            if self._ending is _Ending.CLOSED and self._abort_reason is None:
                self.endpoint.interrupt()  # Closing may wait as long as a peer has no room.
            with self.lock:
                with suppress(FederationError):
                    self._recover()
                if self._begin_closing():
                    self._abort_reason = str(reason)
                    self.endpoint.abort(self._abort_reason)

    def destroy(self, parties: list[Party] | None) -> None:
        with self.lock:
            if self._run and self._ending is _Ending.CLOSED:
                remove_remains(self.config, self._system)
            elif self._ending is not _Ending.DESTROYED:
                self._prepare_to_destroy(parties)
                self._begin_closing()
                self.endpoint.destroy(self._abort_reason)
            self._ending = _Ending.DESTROYED

    def _prepare_to_destroy(self, parties: list[Party] | None) -> None:
        with ExitStack() as undo:
            if self._ending is _Ending.CLOSED:
                self._open()
                undo.callback(self.endpoint.abort, self._abort_reason)  # The caller will not close it again.
                undo.callback(self._begin_closing)
                if self._abort_reason is not None:
                    self.endpoint.driver.apply(self.endpoint.driver.core.repeat_abort, self._abort_reason)
            self.endpoint.prepare_to_destroy(parties)
            undo.pop_all()

    def _open(self, engine: Any = None, *, is_same_process: bool = False) -> None:
        parts = self.config, self._system, engine, self._run, self._recover_soon
        self.endpoint = Endpoint(*parts, is_same_process=is_same_process)
        self._ending = _Ending.NONE

    def _close(self, *, is_clean: bool) -> None:
        if not self._puts_off(partial(self._close, is_clean=is_clean)):
            with self.lock:
                self._recover()
                if self._begin_closing():
                    self.endpoint.close(is_clean=is_clean)

    def _on_collected(self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The collector may run on any thread, within any step, and after this module's names are gone."""
        if not is_finalizing() and self.is_open and os.getpid() == self._pid:
            with suppress(RuntimeError):  # The interpreter is ending, so the exit hook is about to run.
                threading.Thread(target=self._close_unheld, name="fedbus-ending", daemon=False).start()

    def _close_unheld(self) -> None:
        """An exception may have unwound its owner, so only the exit can say whether a run has ended well."""
        with self.lock:
            try:
                if self.is_open:
                    self._close(is_clean=not self._run)
                    if self._run:
                        atexit.register(self._finish_at_exit, look_at(staging_folder(self.config)))
            except FederationError as error:
                log.error("closing a connection that nobody refers to: %s", error)

    def _finish_at_exit(self, left: list[Row] | None) -> None:
        """Unless another connection has gone on with the run."""
        if os.getpid() == self._pid and look_at(staging_folder(self.config)) == left and has_returned(self._main):
            self._open()
            self._close(is_clean=True)

    def _close_at_exit(self) -> None:
        if not self._run:
            return self.close(getattr(sys, "last_value", None))
        if not (is_done := has_returned(self._main)) and os.getpid() == self._pid:
            log.warning("run %s stays unfinished; a `with` block or close() ends it", self._run.id)
        self._close(is_clean=is_done)

    def _recover(self) -> None:
        """After Ctrl-C has landed within a step of the protocol, go on from what is on disk."""
        with self.lock:
            if self._ending is _Ending.NONE and (old := self.endpoint).driver.is_interrupted:
                old.let_go()
                self._open(old.engine, is_same_process=True)
                if self._run:
                    self.endpoint.driver.apply(self.endpoint.driver.core.admission, Admitted(self._run.id), False)

    def _recover_soon(self) -> None:
        """So that the peers are answered even if the caller makes no further call for a while."""

        def recover() -> None:
            with suppress(FederationError):  # The next call tries again, and raises.
                self._recover()

        self._system.spawn("fedbus-recovery", recover)

    def _puts_off(self, end: Callable[[], None]) -> bool:
        """A signal's handler may have stopped its thread within a step. Then the ending follows that step.

        A forked child puts it off for good.
        """
        if os.getpid() != self._pid:
            return True
        if is_at_work := any(map(operator.call, self.endpoint.step_tests)):
            threading.Thread(target=end, name="fedbus-ending", daemon=False).start()
        return is_at_work

    def _begin_closing(self) -> bool:
        atexit.unregister(self._close_at_exit)
        if was_open := self._ending is _Ending.NONE:
            self._ending = _Ending.CLOSED
        return was_open


def make_way_for(config: Config) -> None:
    """Deals with an earlier connection of this process, as when a notebook's cell is run again."""
    earlier = _held.get((os.getpid(), staging_folder(config)))
    if earlier is None or earlier._owner is None:
        return
    for pause in 0, 0.05, 0.5:  # `gc.collect` does nothing while another thread is collecting.
        if earlier.is_open and earlier._owner() is not None:
            time.sleep(pause)
            _clear_frames(getattr(sys, "last_value", None))
            gc.collect()
    if earlier._owner() is None:
        earlier._close_unheld()
    elif earlier.is_open:
        closing = "close() ends its run, and removes the checkpoint" if earlier._run else "or call close() on it"
        raise ConfigError(
            f"{config.party} is already connected to session {config.session!r}, in this very process. First `del` "
            f"every variable that refers to that connection; {closing}. A `with` block spares you this"
        )


def _clear_frames(error: BaseException | None) -> None:
    """A notebook keeps its last error, and so the connection whose call raised it."""
    while error:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018  Before Python 3.13 this is a copy, which only reading it renews.
        error = error.__context__
