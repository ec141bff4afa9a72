"""`join`, and the connection that it gives."""

from collections.abc import Callable
from dataclasses import replace
from threading import Event
from types import TracebackType
from typing import Any

from federation.arguments import Parties, as_parties
from federation.config import Config, ConfigSource
from federation.connection import Federation, party_file_reader
from federation.errors import ConfigError
from federation.party import Party
from federation.protocol.rows import Checkpoint
from federation.runs.entering import Entrance, is_fresh_asked
from federation.runtime.exits import is_signalled
from federation.runtime.lifetime import Lifetime
from federation.runtime.system import System
from federation.staging.checkpoints import Checkpoints, read_checkpoint
from federation.storage.disk import File

__all__ = ["JoinedFederation", "join"]


class JoinedFederation(Federation):
    """A connection within one run. Closing it ends this party's part in the run, unless an exception is in flight."""

    def __init__(
        self,
        config: Config,
        entrance: Entrance,
        engine: Any = None,
        system: System | None = None,
        read: Callable[[], Config] | None = None,
    ) -> None:
        self._entrance = entrance
        super().__init__(replace(config, resume=True), engine, system, read)
        driver = self._life.endpoint.driver
        self._checkpoints, self._saving = Checkpoints(driver.area.top), self._system.lock()
        self._saved: tuple[File, Checkpoint] | None = None
        """The file is kept open, so that `state` can be read after the run has removed it."""
        self._number = 0
        try:
            self._take_checkpoint(driver.apply(driver.core.checkpoint))
        except BaseException as error:
            self.abort(type(error).__name__)
            raise

    @property
    def run_id(self) -> str:
        return self._life.endpoint.driver.run

    @property
    def state(self) -> Any:
        """A new copy of what was last saved in this run, or None."""
        return read_checkpoint(*self._saved) if self._saved else None

    def save(self, state: Any) -> None:
        """Store `state`, and release all that was fetched so far, in one step that outlasts a power cut."""
        self._life.check_usable()
        driver, syncs = self._life.endpoint.driver, self._config.staging.fsync is not False
        driver.apply(driver.core.check_open)
        fetched, now, pause = driver.apply(driver.core.fetched), self._system.wall_clock(), self._system.caller().pause
        with self._saving:
            self._number += 1
            row = self._checkpoints.write(state, self._number, now, pause, syncs=syncs)
            # What was sent before a checkpoint is never sent again, so it must be on the disk first.
            if not driver.sync(takes_all=True):
                raise driver.fault
            driver.apply(driver.core.save, row, fetched)
            if not (driver.commit() and driver.sync()):
                raise driver.fault
            self._take_checkpoint(row)
        self._life.endpoint.reader.wake()
        self._life.endpoint.waiter.dispatch()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if is_signalled(error):
            self.abort("it was stopped by a signal")
        super().__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<Federation of {self.party} in run {self.run_id} of session {self.session_id!r}>"

    def _go_on_without(self, parties: Parties) -> None:
        """For an integration. If these are away, the run ends without what they are owed."""
        driver = self._life.endpoint.driver
        driver.apply(driver.core.excuse, self._peers(parties))

    def _open(self, engine: Any) -> Lifetime:
        return self._entrance.enter(self._config, self._system, engine)

    def _take_checkpoint(self, row: Checkpoint | None) -> None:
        if row:
            self._saved, self._number = (self._checkpoints.open(row), row), row.number
        self._checkpoints.keep_only(row)


def join(
    config: ConfigSource | None = None,
    *,
    leader: Party | str | None = None,
    fresh: bool = False,
    engine: Any = None,
    **overrides: Any,
) -> JoinedFederation:
    """As `connect`, and enter the leader's current run of the session. By default the first party is the leader.

    With `fresh`, or with FEDBUS_FRESH=1 in the environment, the leader starts over for everyone.
    """
    read = party_file_reader(config, overrides)
    return JoinedFederation(loaded := read(), entrance_for(loaded, leader, fresh), engine, System(), read)


def entrance_for(
    config: Config, leader: Party | str | None = None, fresh: bool = False, cancelled: Event | None = None
) -> Entrance:
    leaders = as_parties(config.everyone[0] if leader is None else leader, config.everyone)
    if len(leaders) != 1:
        raise ConfigError("the leader must be one party")
    return Entrance(leaders[0], cancelled or Event(), is_fresh=is_fresh_asked() or bool(fresh))
