"""Puts the parts of a connection together, and takes them apart in an order that loses nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from federation.audit.log import AuditLog
from federation.config import Config
from federation.config.key_file import load_keys
from federation.engines import spark
from federation.errors import KEYS_ADVICE, BrokerError, ConfigError, FederationError
from federation.party import Party
from federation.progress import Stats
from federation.protocol import notes
from federation.protocol.clock import COURTESY_SECONDS
from federation.protocol.core import Life
from federation.protocol.rows import Run, run_in
from federation.protocol.views import PeerView
from federation.runtime import telemetry
from federation.runtime.background import Background
from federation.runtime.calls import Call, Waiter
from federation.runtime.download import Downloads
from federation.runtime.driver import Driver
from federation.runtime.link import Link
from federation.runtime.packing import Packer
from federation.runtime.publisher import Publisher
from federation.runtime.reader import Reader
from federation.runtime.shortcut import Shortcut
from federation.runtime.syncer import Syncer
from federation.runtime.system import System
from federation.staging.area import StagingArea
from federation.storage.disk import typed_errors
from federation.wire.envelope import Envelopes
from federation.wire.frames import as_reason
from federation.wire.keyring import Keyring


class Endpoint:
    def __init__(
        self,
        config: Config,
        system: System,
        engine: Any,
        run: Run | None,
        on_interrupted: Callable[[], None],
        *,
        is_same_process: bool,
    ) -> None:
        self.engine: Any = None
        if config.is_exposed and not config.unsealed:
            raise ConfigError(
                f"the parties have no keys, so the broker at {config.broker.address} could read and forge all that "
                f"they send; {KEYS_ADVICE}"
            )
        keyring, incarnation = load_keys(config), system.random_bytes(16)
        with ExitStack() as undo:
            area = undo.enter_context(closing(_open_area(config, system, run)))
            keyring = keyring and Keyring(config.party, keyring.own, keyring.listed, area.successions())
            identity = config.session, config.party, config.everyone, incarnation, keyring
            envelopes = self._envelopes = Envelopes(*identity, run.id if run else "")
            audit = undo.enter_context(closing(AuditLog(config, system.disk, system.wall_clock)))
            audit.open(keyring, system.now(), area.syncs.marks.audit, run.id if run else None)
            with typed_errors(f"use {area.folder}"):
                is_spooled = bool(area.spool.names())
            driver = self.driver = Driver(
                config, system, area, audit, incarnation, keyring, run, is_same_process, on_interrupted
            )
            self._core, self._attaching = driver.core, system.lock()
            undo.callback(driver.close)
            self.link = undo.enter_context(closing(Link(config, system)))
            self._packer = Packer(driver, envelopes)
            self._publisher = Publisher(driver, self.link, self._packer)
            locks = driver.lock, driver.committing, driver.syncing, self._publisher.lock
            self.step_tests = [lock._is_owned for lock in locks]
            """Each says whether this very thread is in the middle of a step, as when a signal's handler runs."""
            self._background = Background(driver, self.link, self._publisher)
            self._syncer = Syncer(driver, self._background.dispatch)
            self.reader = Reader(driver, envelopes, self._background.dispatch)
            self.waiter = Waiter(driver, self._background.dispatch, self.link.diagnose)
            self.downloads, self.shortcut = Downloads(self.waiter, self.reader.wake), Shortcut(self.waiter)
            self.reader.finish_checks()
            if not (driver.commit() and driver.sync()):
                raise driver.fault
            undo.callback(self._stop_engine, 0)
            if engine is not None or is_spooled:  # The engine of an earlier process may have left slices.
                self.use_engine(engine)
            self.link.open(self.reader.take, self.reader)
            telemetry.observe(self)
            undo.callback(self._stop_threads)
            self._syncer.start()
            self._background.start()
            undo.pop_all()

    def reload(self, config: Config) -> None:
        """If it raises, nothing has changed, but that new links may have been made."""
        self.driver.apply(self._core.check_open)
        keyring = load_keys(config)
        self.link.add_links(config)
        self.link.use_key_file(config.private_key)
        with self._publisher.lock, self.reader.learning:
            before, earlier, has_new_key = self.driver.config, self.driver.keyring, False
            if keyring and earlier:
                has_new_key = [key.public for key in keyring.own] != [key.public for key in earlier.own]
                keyring = earlier.changed_to(config.party, keyring)
            if has_new_key or config.public_keys != before.public_keys or {*config.everyone} != {*before.everyone}:
                self.driver.change_members(config, keyring)
                self.reader.remember_keys()
                self._envelopes.update(config.everyone, keyring)
            self.driver.config = config
            self.driver.apply(self._core.reload, config, has_new_key)
        self.driver.commit()
        self._background.dispatch()

    def use_engine(self, engine: Any) -> None:
        with self._attaching:
            receiving = self.downloads.receiving = self.downloads.receiving or spark().receiving_for(self)
            receiving.start(engine)  # It may refuse the engine.
            if engine is not None and self.engine is None:
                self.driver.apply(self._core.take_plain_slices_only)
            self.engine = engine

    def let_go(self, has_ended_well: bool = False, *, discards: bool = False) -> FederationError | None:
        """Of everything, without a word to the peers. Returns why the last commit failed, if it did."""
        with closing(self.driver.area):
            self._background.stop()
            self.reader.wake()
            self.link.close()
            self._stop_threads()
            fault = self.driver.close(has_ended_well)
            if discards and not fault:
                self.driver.area.destroy()
            return fault

    def stats_of(self, peer: PeerView) -> Stats:
        sent = self._packer.stats.get(peer.party) or Stats()
        counts = {"bytes_saved": sent.bytes_saved, "bytes_shared": sent.bytes_shared}
        return replace(peer.stats, bytes_sent=peer.stats.bytes_sent + sent.bytes_sent, **counts)

    def flush(self, call: Call, parties: list[Party] | None = None, *, is_last_call: bool = False) -> None:
        self.waiter.wait(flush := self.driver.apply(self._core.flush, parties, call.deadline), call)
        self.driver.sync()
        self._background.dispatch()
        if call.callback:
            call.report(self.driver.apply(self._core.progress, flush))
        self.driver.system.caller().on_return(partial(self._raise_failure, parties, is_last_call))

    def close(self, *, is_clean: bool) -> None:
        """A clean close ends our part in a run, unless it raises."""
        ends_run = is_clean and bool(self.driver.run)
        with self._shutting_down(is_clean=is_clean, discards=ends_run):
            try:
                self.waiter.wait(self.driver.apply(self._core.last_receipts, ends_run))
                self.waiter.wait(self.driver.apply(self._core.hand_over))
                if ends_run:
                    self._raise_failure(None, True)
            except FederationError as error:
                if ends_run:
                    self._take_leave(type(error).__name__, may_return=True)
                raise
            self._take_leave(None, may_return=True, ends_run=ends_run)
            if not ends_run:
                self._raise_failure(None, True)
                self._check_handed_over()

    def abort(self, reason: str | None) -> None:
        """Without a reason it leaves as promptly, but says goodbye."""
        with suppress(FederationError), self._shutting_down():
            if reason is not None:
                self.driver.apply(self._core.note, notes.Abort(reason=as_reason(reason)))
            with suppress(FederationError):
                self.waiter.wait(self.driver.apply(self._core.hand_over, COURTESY_SECONDS))
            self._take_leave(reason, may_return=True)

    def interrupt(self) -> None:
        self.driver.apply(
            self._core.fail, FederationError("another thread aborted the connection while it was waiting")
        )

    def prepare_to_destroy(self, parties: list[Party] | None) -> None:
        """Flushes, while other threads can add nothing. If it raises, the connection goes on."""
        self.driver.apply(self._core.enter, Life.CLOSING)
        try:
            self.driver.commit()
            if self.driver.run and parties is None:
                self.waiter.wait(self.driver.apply(self._core.last_receipts, True))
                self._raise_failure(None, True)
            else:
                self.flush(Call(self.driver.system.now()), parties, is_last_call=True)
        except BaseException:
            self.driver.apply(self._core.enter, Life.OPEN)
            raise

    def destroy(self, abort_reason: str | None) -> None:
        """A send that is still unacknowledged keeps its outbox, and its way to the peer."""
        ends_run = bool(self.driver.run) and abort_reason is None
        with self._shutting_down():
            self.waiter.wait(self.driver.apply(self._core.hand_over))
            with suppress(FederationError):
                self.waiter.wait(self.driver.apply(self._core.linger))
            self._take_leave(abort_reason, may_return=False, ends_run=ends_run)
            self._stop_threads()
            self.link.remove(links=(is_settled := self.driver.apply(self._core.is_settled)))
            if is_settled or self.driver.run:
                fault = self.driver.close(ends_run)  # While we still hold the lock on the staging area.
                self.driver.area.destroy()
                if fault:
                    raise fault

    @contextmanager
    def _shutting_down(self, *, is_clean: bool = False, discards: bool = False) -> Iterator[None]:
        try:
            self.driver.apply(self._core.enter, Life.CLOSING)
            self.driver.commit()
            yield
        except BaseException:
            self.let_go()
            raise
        if fault := self.let_go(is_clean, discards=discards):
            raise fault

    def _take_leave(self, abort_reason: str | None, *, may_return: bool, ends_run: bool = False) -> None:
        self.driver.apply(self._core.enter, Life.LEAVING)
        self.reader.join(COURTESY_SECONDS)  # So that the last receipts are among our last words.
        self.driver.sync()
        with suppress(FederationError):
            self.waiter.wait(self.driver.apply(self._core.farewell, abort_reason, may_return, ends_run))

    def _stop_threads(self) -> None:
        self._background.stop()
        self._stop_engine(COURTESY_SECONDS)
        self._background.join(COURTESY_SECONDS)
        self._syncer.join(COURTESY_SECONDS)
        self.reader.join(COURTESY_SECONDS)

    def _stop_engine(self, seconds: float) -> None:
        if receiving := self.downloads.receiving:
            receiving.stop(seconds)

    def _check_handed_over(self) -> None:
        """A party that was removed is meant to get nothing. One that was never listed is a mistake."""
        if mistakes := {party: drop for party, drop in dict(self.link.dropped).items() if drop.remedy}:
            for peer in self.driver.apply(self._core.view).peers:
                if peer.backlog and (drop := mistakes.get(peer.party)):
                    problem = f"the broker holds nothing for the peer, since {drop.cause}"
                    raise BrokerError(f"{problem}; {drop.remedy}. Other peers are not affected", peer.party)

    def _raise_failure(self, parties: list[Party] | None, is_last_call: bool) -> None:
        if error := self.driver.apply(self._core.take_failure, parties, is_last_call):
            raise error


def _open_area(config: Config, system: System, run: Run | None) -> StagingArea:
    """It holds the state of one run, or that of connections outside any."""
    with ExitStack() as undo:
        area = undo.enter_context(closing(StagingArea(config, system.disk, system.thresholds)))
        rows = area.journal.rows()
        stored, is_finished = run_in(rows)
        if stored and stored.is_resumable and not is_finished and not (run and run.id == stored.id):
            raise ConfigError(
                f"{config.party} has not finished run {stored.id} of session {config.session!r}; go on with join(), "
                "use another session, or give the run up with `fedbus clean`"
            )
        if not any(isinstance(row, Run) and (is_finished or not run or row.id != run.id) for row in rows):
            undo.pop_all()
            return area
        area.destroy()  # A process was killed just before it would have.
    return StagingArea(config, system.disk, system.thresholds)
