"""Finds the run to be in, and opens a connection in it.

The leader goes on with the run that it has not finished, or else makes one up. Any other party opens a connection in
its own unfinished run, or in the lobby, and asks the leader. It moves to another run by opening another connection.
"""

import os
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event
from typing import Any

import msgspec

from federation.audit.log import last_finished_run
from federation.config import Config
from federation.errors import FRESH_ADVICE, ConfigError, CorruptDataError
from federation.party import Party
from federation.protocol.effects import Admitted
from federation.protocol.rows import LOBBY, Received, ReceiveState, Row, Run, SendState, Sent, run_in
from federation.runtime import log
from federation.runtime.lifetime import Lifetime
from federation.runtime.system import System
from federation.staging.area import HeldArea, look_at, staging_folder
from federation.storage.disk import typed_errors

INTENT_VARIABLE = "FEDBUS_INTENT_FILE"


class Entrance:
    def __init__(
        self, leader: Party, cancelled: Event, *, is_fresh: bool, resumes: bool = True, instead_of: str = ""
    ) -> None:
        """`instead_of` is a run that has no use for us, so that we wait for the next."""
        self._leader, self._cancelled, self._is_fresh = leader, cancelled, is_fresh
        self._resumes, self._instead_of = resumes, instead_of

    def enter(self, config: Config, system: System, engine: Any) -> Lifetime:
        leads = config.party == self._leader
        _tell_launcher(self._is_fresh)
        unfinished, previous = self._tidy(config, system, may_go_on=self._resumes and not (leads and self._is_fresh))
        facts = config.session, str(self._leader), self._instead_of or previous, self._resumes
        run = unfinished or Run(_new_id(system) if leads else LOBBY, *facts)
        admitted = None
        while True:
            if run.id == LOBBY:
                life = Lifetime(replace(config, audit=False), system, None, run)
            else:
                life = Lifetime(config, system, engine, run)
            # A run that we were just let into needs no second answer.
            if (admitted := self._ask(life, run, None if run.id == LOBBY else admitted)).run == run.id:
                break
            life.discard()
            if run.id != LOBBY:
                log.warning("the leader has left run %s, so we give it up, with what we had saved", run.id)
            run = Run(admitted.run, *facts)
        if run is unfinished and self._is_fresh:
            log.warning("going on with run %s, since only the leader, %s, can start over", run.id, self._leader)
        elif run is unfinished:
            log.warning("going on with run %s, which was left unfinished; %s", run.id, FRESH_ADVICE)
        return life

    def _ask(self, life: Lifetime, run: Run, known: Admitted | None) -> Admitted:
        driver, waiter = life.endpoint.driver, life.endpoint.waiter
        try:
            admission = driver.apply(driver.core.admission, known, self._is_fresh or not self._resumes)
            waiter.settle()
            return waiter.wait(admission, is_cancelled=self._cancelled.is_set) if admission else Admitted(run.id)
        except BaseException:
            life.discard(keeps_state=run.id != LOBBY)
            raise

    def _tidy(self, config: Config, system: System, *, may_go_on: bool) -> tuple[Run | None, str]:
        """Removes all state but that of a run to go on with. Returns that, and the last run that we finished."""
        with closing(HeldArea(config, system.disk)) as area:
            run, is_finished = run_in(rows := self._rows_in(area, config, system))
            unfinished = run if run and run.is_resumable and not is_finished else None
            if unfinished and may_go_on and unfinished.leader == str(self._leader):
                return unfinished, unfinished.previous
            if not self._is_fresh and (objection := self._objection(config.session, unfinished, [] if run else rows)):
                raise ConfigError(f"{objection} with FEDBUS_FRESH=1")
            area.destroy()
        if unfinished:
            log.warning("starting over as asked, and giving up run %s with what we had saved", unfinished.id)
        elif run:
            return None, run.id if is_finished else run.previous
        return None, last_finished_run(config, system.disk)

    def _rows_in(self, area: HeldArea, config: Config, system: System) -> list[Row]:
        try:
            with typed_errors(f"read {area.folder}"):
                return look_at(staging_folder(config), system.disk) or []
        except CorruptDataError as error:
            if not self._is_fresh:
                raise CorruptDataError(f"{error}; FEDBUS_FRESH=1 gives up what this party has stored") from None
            return []

    def _objection(self, session: str, unfinished: Run | None, outside_runs: list[Row]) -> str | None:
        """To removing state that we cannot go on with, and that someone may still want."""
        if unfinished and not self._resumes:
            return (
                f"join() has left run {unfinished.id} of session {session!r} unfinished; use another session, or "
                "give that run up"
            )
        if unfinished:
            return (
                f"our unfinished run {unfinished.id} is led by {unfinished.leader}, and not by {self._leader}; name "
                "that leader to go on with it, or give it up"
            )
        if any(map(_is_undelivered, outside_runs)):
            return (
                f"connect() has left values in session {session!r} that are not yet fetched or delivered, which "
                "`fedbus status` lists; use another session, or give them up"
            )
        return None


def is_fresh_asked() -> bool:
    try:
        return msgspec.convert(os.environ.get("FEDBUS_FRESH", "").strip() or "0", bool, strict=False)
    except msgspec.ValidationError:
        raise ConfigError("FEDBUS_FRESH must be 1 or 0") from None


def _tell_launcher(is_fresh: bool) -> None:
    """`fedbus run` cannot see what the program asks for, and must know it to say which run the parties are in."""
    if path := os.environ.get(INTENT_VARIABLE):
        with suppress(OSError), open(path, "x") as file:  # Only the first call finds the run that was left.
            file.write(str(int(is_fresh)))


def _is_undelivered(row: Row) -> bool:
    is_unfetched = isinstance(row, Received) and row.state is ReceiveState.READY
    return is_unfetched or (isinstance(row, Sent) and row.state is SendState.COMPLETE)


def _new_id(system: System) -> str:
    """The time is for people, who will look for it in an audit log."""
    return f"{datetime.fromtimestamp(system.wall_clock(), UTC):%Y%m%d-%H%M%S}-{system.random_bytes(6).hex()}"
