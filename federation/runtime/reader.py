"""Runs on the backend's threads: opens each message, and does the writing and checking that the core asks for."""

from collections.abc import Callable

from blake3 import blake3
from crc32c import crc32c

from federation.errors import ConfigError, CorruptDataError, FederationError
from federation.party import Party
from federation.protocol.effects import Check, Intake, Write
from federation.protocol.rows import Received
from federation.runtime import log
from federation.runtime.driver import Driver
from federation.runtime.patching import unpatched
from federation.staging.disk import disk_error
from federation.wire.compression import decompress
from federation.wire.envelope import Envelopes, Message
from federation.wire.fragments import Joiner
from federation.wire.frames import Lane, Unpacked, ValueFrame
from federation.wire.keyring import Succession
from federation.wire.keys import PublicKey
from federation.wire.notices import is_notice
from federation.wire.sharing import Announcements, is_shared
from federation.wire.statement import is_proven

_RETRY_SECONDS = 0.2
_LOOK_BYTES = 16 << 10
_LANES = Lane.DTYPE, Lane.DATA


class Reader:
    def __init__(self, driver: Driver, envelopes: Envelopes) -> None:
        self._driver, self._core, self._values = driver, driver.core, driver.area.values
        self._envelopes = envelopes
        self._former_keys: dict[Party, list[PublicKey]] = {}
        """Those accepted before the latest reload. What they signed may have been let in, and not yet checked."""
        self._joiners = {lane: Joiner() for lane in _LANES}
        self._announcements = {lane: Announcements() for lane in _LANES}
        self._busy = {lane: driver.system.lock() for lane in _LANES}
        """A failed connection's thread may still be at work when the next one's begins."""
        self._signals = {lane: driver.system.signal() for lane in _LANES}
        self.learning = driver.system.lock()
        """Held while the keyring changes."""
        self._last_look = 0.0, 0, _LOOK_BYTES
        self.dispatch: Callable[[], None] = lambda: None
        self.divert: Callable[[bytes], bool] | None = None
        """Says whether a message on the data topic is to be left there, for another process to take."""

    def on_message(self, lane: Lane, is_connected: Callable[[], bool], message: bytes) -> bool:
        """True once the message is staged, or of no use, and the broker may forget it."""
        if lane is Lane.DATA and self.divert and self.divert(message):
            return False
        return self.take(lane, is_connected, message)

    def take(self, lane: Lane, is_connected: Callable[[], bool], message: bytes | Message) -> bool:
        with self._busy[lane]:
            try:
                try:
                    opened = self._open(lane, message)
                except (CorruptDataError, ConfigError) as error:
                    if self._core.is_receiving:
                        self._driver.apply(self._core.on_dropped, error)
                        self._driver.commit()
                        self.dispatch()
                    return self._core.is_receiving
                return all(self._stage(lane, is_connected, unpatched(self._driver, each)) for each in opened)
            except Exception as error:
                if not isinstance(error, FederationError):
                    log.exception("receiving failed")
                self._driver.apply(self._driver.distrust_core, error)
                return False

    def remember_keys(self) -> None:
        """Call it before they are replaced."""
        if keyring := self._envelopes.keyring:
            self._former_keys = {party: keyring.accepted(party) for party in keyring.listed}

    def finish_checks(self) -> None:
        """Those that the last process was killed before."""
        for intake in self._driver.apply(self._core.inbox.checks_left_undone):
            self._perform(intake, Lane.DATA)

    def wake(self) -> None:
        """There may be room now."""
        for signal in self._signals.values():
            signal.set()

    def join(self, seconds: float) -> None:
        """Call it once the core has stopped receiving."""
        self.wake()
        for lock in self._busy.values():
            if lock.acquire(timeout=seconds):
                lock.release()

    def _open(self, lane: Lane, message: bytes | Message) -> list[Message]:
        if isinstance(message, bytes):
            if is_shared(message):
                return self._announcements[lane].complete(message)
            if is_notice(message):
                self._envelopes.check_notice(message)
                return []
            message = self._envelopes.unwrap(message)
        return [] if self._announcements[lane].hold(message) else [self._joiners[lane].join(message)]

    def _stage(self, lane: Lane, is_connected: Callable[[], bool], message: Message) -> bool:
        driver, core = self._driver, self._core
        intake = driver.apply(core.on_message, message, self._free_bytes(lane, message))
        while intake:
            self._perform(intake, lane)
            # Receipts and pings can be asked for again, so only a value is worth a wait for the disk.
            while not driver.commit() and any(isinstance(frame, ValueFrame) for frame, _ in message.frames):
                if not self._stall(lane, is_connected):
                    return False
            if not intake.stuck:
                self.dispatch()
                driver.tidy()
                return True
            if not self._stall(lane, is_connected):
                return False
            intake = driver.apply(core.on_message, message, self._free_bytes(lane, message), intake)
        return False

    def _stall(self, lane: Lane, is_connected: Callable[[], bool]) -> bool:
        """Whether to try again."""
        self._driver.apply(self._core.on_stalled, lane, True)
        self.dispatch()
        self._signals[lane].sleep(_RETRY_SECONDS)
        if self._core.is_receiving and is_connected():
            return True
        self._driver.apply(self._core.on_stalled, lane, False)
        return False

    def _free_bytes(self, lane: Lane, message: Message) -> int:
        """For small messages that come close together, it is worked out from the last look."""
        looked_at, free, taken = self._last_look
        now, taken = self._driver.system.now(), taken + (message.size if lane is Lane.DTYPE else _LOOK_BYTES)
        if taken >= _LOOK_BYTES or now - looked_at > _RETRY_SECONDS:
            try:
                looked_at, free, taken = now, self._values.inbox.free_bytes(), 0
            except OSError:  # The write that follows names the cause.
                free = 1 << 62
        self._last_look = looked_at, free, taken
        return free - taken

    def _perform(self, intake: Intake, lane: Lane) -> None:
        if intake.writes:
            # The commit removes the files whose space the writes were given.
            fault = None if self._core.context.is_committed() or self._driver.commit() else self._driver.fault
            for write in intake.writes:
                if fault:
                    write.error = fault
                else:
                    self._write(intake.sender, write)
            self._driver.apply(self._core.on_written, intake)
        for check in intake.checks:
            self._check(intake.sender, check)
        for succession in intake.successions:
            self._learn(intake.sender, succession)
        self._driver.apply(self._core.on_checked, intake, lane)

    def _learn(self, sender: Party, succession: Succession) -> None:
        """The key is used only once a restart would find it, since the peer may then leave messages under it."""
        with self.learning:
            if (keyring := self._envelopes.keyring) and keyring.would_extend(sender, succession):
                self._driver.apply(self._core.membership.on_succession, sender, succession)
                if self._driver.commit():
                    keyring.extend(sender, succession)

    def _write(self, sender: Party, write: Write) -> None:
        assembly = self._values.assembly(str(sender), write.attempt)
        try:
            for frame, payload in write.slices:
                if isinstance(payload, Unpacked):
                    assembly.adopt(frame.offset, self._driver.area.spool.file(payload.file))
                    write.written.append((payload.digest, payload.checksum))
                else:
                    assembly.write(frame.offset, data := decompress(payload, frame.size))
                    write.written.append((blake3(data).digest(), crc32c(data)))
        except CorruptDataError as error:
            write.error, write.is_malformed = error, True
        except OSError as error:
            write.error = disk_error(error, "write in state_dir")

    def _check(self, sender: Party, check: Check) -> None:
        if check.content is not None:
            try:
                if isinstance(check.content, Received):
                    digest, check.checksum = self._values.digest_of(check.content)
                    problem = "the value in the receiver's state_dir does not match its digest"
                else:
                    data = decompress(memoryview(check.content), check.statement.bytes)
                    digest, check.checksum = blake3(blake3(data).digest()).digest(), crc32c(check.content)
                    problem = "the value does not match its digest"
            except FederationError as error:
                check.error = error
                return
            if digest.hex() != check.statement.digest:
                check.problem = problem
                return
        if keyring := self._envelopes.keyring:
            for key in reversed([*self._former_keys.get(sender, ()), *keyring.accepted(sender)]):
                if is_proven(key, check.claim, check.statement, check.proof):
                    return
            check.problem = f"{sender} did not sign for what it {check.claim}"
