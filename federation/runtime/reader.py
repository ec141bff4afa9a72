"""Runs on the backend's threads: opens each message, and does the writing and checking that the core asks for."""

from collections.abc import Callable
from functools import cache

from blake3 import blake3
from crc32c import crc32c
from msgspec.structs import replace

from federation.codec.plain import plain_pickle
from federation.errors import ConfigError, CorruptDataError, FederationError
from federation.party import Party
from federation.protocol.core import Life
from federation.protocol.effects import Check, Intake, Outcome, Whole, Write
from federation.protocol.rows import INLINE_BYTES, Received
from federation.runtime import log
from federation.runtime.driver import Driver
from federation.runtime.patching import unpatched
from federation.storage.disk import disk_error
from federation.wire.compression import decompress
from federation.wire.envelope import MAGIC, Envelopes, Message
from federation.wire.fragments import Joiner
from federation.wire.frames import Closing, Fragment, Lane, Patch, Shared, Signature, Small, Unpacked, ValueFrame
from federation.wire.keyring import Succession
from federation.wire.keys import PublicKey
from federation.wire.notices import is_notice
from federation.wire.sharing import Announcements, is_shared
from federation.wire.statement import Claim, Proof, Scope, Statement, is_proven
from mq_backends import Keeper

_RETRY_SECONDS = 0.2
_LOOK_BYTES = 16 << 10
_LANES = Lane.CONTROL, Lane.DATA


class Reader(Keeper):
    def __init__(self, driver: Driver, envelopes: Envelopes, dispatch: Callable[[], None]) -> None:
        self._driver, self._core, self._values = driver, driver.core, driver.area.values
        self._envelopes, self._dispatch = envelopes, dispatch
        self._scope, self._me = (driver.config.session, driver.run), str(driver.config.party)
        self._name_of = cache(Party.__str__)
        self._former_keys: dict[Party, list[PublicKey]] = {}
        """Those accepted before the latest reload. What they signed may have been let in, and not yet checked."""
        self._joiners = {lane: Joiner() for lane in _LANES}
        self._announcements = {lane: Announcements() for lane in _LANES}
        self._busy = {lane: driver.system.lock() for lane in _LANES}
        """A failed connection's thread may still be at work when the next one's begins."""
        self._signals = {lane: driver.system.signal() for lane in _LANES}
        self.learning = driver.system.lock()
        """Held while the keyring changes."""
        self._needing_sync = self._synced = 0
        """Counts of the messages that nobody is there to send again."""
        self._last_look = 0.0, 0, _LOOK_BYTES
        self.divert: Callable[[bytes], bool] | None = None
        """Says whether a message on the data topic is to be left there, for another process to take."""

    def take(
        self, lane: Lane, is_connected: Callable[[], bool], message: bytes | Message, *, may_divert: bool = True
    ) -> bool:
        """True once the message is staged, or of no use, and the broker may forget it."""
        if lane is Lane.DATA and may_divert and self.divert and isinstance(message, bytes) and self.divert(message):
            return False
        with self._busy[lane]:
            try:
                try:
                    opened = self._open(lane, message)
                except (CorruptDataError, ConfigError) as error:
                    if is_receiving := self._core.life() < Life.LEAVING:
                        self._driver.apply(self._core.on_dropped, error)
                        self._driver.commit()
                        self._dispatch()
                    return is_receiving
                for each in opened:
                    is_preamble = each.is_optional and (each.successions or not each.frames)
                    if not (self._take_preamble if is_preamble else self._stage)(lane, is_connected, each):
                        return False
                return True
            except Exception as error:
                if not isinstance(error, FederationError):
                    log.exception("receiving failed")
                self._driver.apply(self._driver.distrust_core, error)
                return False

    def is_behind(self) -> bool:
        return self._synced < self._needing_sync

    def catch_up(self) -> bool:
        if (taken := self._needing_sync) > self._synced:
            if not (self._driver.commit() and self._driver.sync()):
                return False
            self._synced = max(self._synced, taken)
            self._dispatch()
        return True

    def remember_keys(self) -> None:
        """Call it before they are replaced."""
        if keyring := self._envelopes.keyring:
            self._former_keys = {party: keyring.accepted(party) for party in keyring.listed}

    def finish_checks(self) -> None:
        """Those that the last process was killed before."""
        for intake in self._driver.apply(self._core.checks_left_undone):
            self._perform(intake)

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
            if not message.startswith(MAGIC):
                if is_shared(message):
                    return self._announcements[lane].complete(message)
                if is_notice(message):
                    self._envelopes.check_notice(message)
                    return []
            message = self._envelopes.unwrap(message)
        if message.frames and type(message.frames[0][0]) in (Shared, Fragment):
            return [] if self._announcements[lane].hold(message) else [self._joiners[lane].join(message)]
        return [message]

    def _take_preamble(self, lane: Lane, is_connected: Callable[[], bool], message: Message) -> bool:
        """It is no sign of life. What follows it cannot be opened without it, so it is worth a wait for the disk."""
        if self._core.life() >= Life.LEAVING:
            return False
        for succession in message.successions:
            self._learn(message.sender, succession)
            while not self._driver.commit():
                if not self._stall(lane, is_connected):
                    return False
            self._needing_sync += 1
            self._driver.apply(self._core.on_stalled, lane, False)
        return True

    def _stage(self, lane: Lane, is_connected: Callable[[], bool], message: Message) -> bool:
        driver, proof, wholes, stuck = self._driver, Proof(), [], None
        last, batch = message.frames[-1] if message.frames else (None, None)
        if isinstance(last, Signature) and isinstance(batch, memoryview):
            proof = Proof(last.signature, bytes(batch))
        has_patch = False
        for frame, payload in message.frames if message.run == driver.run else ():
            has_patch |= type(frame) is Patch
            if isinstance(frame, Small) and isinstance(payload, memoryview):
                whole = check_small(self._scope, self._name_of(message.sender), self._me, frame, bytes(payload), proof)
                problem = whole.problem or self._check_signature(message.sender, "sent", whole.statement, proof)
                wholes.append(replace(whole, problem=problem) if problem else whole)
        if has_patch:
            message = unpatched(driver, message)
        while intake := driver.apply(
            self._core.on_message, message, lane, proof, wholes, self._free_bytes(lane, message), stuck
        ):
            intake = self._perform(intake) if intake.tasks else intake
            # Receipts and pings can be asked for again, so only a value is worth a wait for the disk.
            while not driver.commit() and _has_value(message):
                if not self._stall(lane, is_connected):
                    return False
            if intake.is_sender_away and _has_value(message):
                self._needing_sync += 1
            if not (stuck := intake.stuck):
                self._dispatch()
                return True
            if not self._stall(lane, is_connected):
                break
        return False

    def _stall(self, lane: Lane, is_connected: Callable[[], bool]) -> bool:
        """Whether to try again."""
        self._driver.apply(self._core.on_stalled, lane, True)
        self._dispatch()
        self._signals[lane].sleep(_RETRY_SECONDS)
        if self._core.life() < Life.LEAVING and is_connected():
            return True
        self._driver.apply(self._core.on_stalled, lane, False)
        return False

    def _free_bytes(self, lane: Lane, message: Message) -> int:
        """For small messages that come close together, it is worked out from the last look."""
        looked_at, free, taken = self._last_look
        now, taken = self._driver.system.now(), taken + (message.size if lane is Lane.CONTROL else _LOOK_BYTES)
        if taken >= _LOOK_BYTES or now - looked_at > _RETRY_SECONDS:
            try:
                looked_at, free, taken = now, self._values.inbox.free_bytes(), 0
            except OSError:  # The write that follows names the cause.
                free = 1 << 62
        self._last_look = looked_at, free, taken
        return free - taken

    def _perform(self, intake: Intake) -> Intake:
        while intake.tasks:
            outcomes, sender = [], intake.sender
            for task in intake.tasks:
                if isinstance(task, Write):
                    outcomes.append(self._write(sender, task))
                elif isinstance(task, Succession):
                    outcomes.append(self._learn(sender, task))
                elif task.content:
                    outcomes.append(self._check_file(sender, task, task.content))
                else:
                    outcomes.append(Outcome(self._check_signature(sender, task.claim, task.statement, task.proof)))
            intake = self._driver.apply(self._core.on_performed, intake, outcomes)
        return intake

    def _learn(self, sender: Party, succession: Succession) -> Outcome:
        with self.learning:
            if (keyring := self._envelopes.keyring) and keyring.would_extend(sender, succession):
                self._driver.apply(self._core.on_succession, sender, succession)
                keyring.extend(sender, succession)
        return Outcome()

    def _write(self, sender: Party, write: Write) -> Outcome:
        if not self._driver.commit() or (write.needs_sync and not self._driver.sync()):
            return Outcome(error=self._driver.fault)
        assembly, written = self._values.assembly(str(sender), write.attempt), list[tuple[bytes, int | None]]()
        try:
            for frame, payload in write.slices:
                if isinstance(payload, Unpacked):
                    assembly.adopt(frame.offset, self._driver.area.spool.file(payload.file))
                    written.append((payload.digest, payload.checksum))
                else:
                    self._values.write(assembly, frame.offset, data := decompress(payload, frame.size))
                    written.append((blake3(data).digest(), crc32c(data)))
        except CorruptDataError as error:
            return Outcome(problem=str(error), written=written)
        except OSError as error:
            return Outcome(error=disk_error(error, "write in state_dir"), written=written)
        return Outcome(written=written)

    def _check_file(self, sender: Party, check: Check, row: Received) -> Outcome:
        try:
            digest, checksum = self._values.digest_of(row)
        except FederationError as error:
            return Outcome(error=error)
        if digest.hex() != check.statement.digest:
            return Outcome("the value in the receiver's state_dir does not match its digest")
        return Outcome(self._check_signature(sender, check.claim, check.statement, check.proof), checksum=checksum)

    def _check_signature(self, sender: Party, claim: Claim, statement: Statement, proof: Proof) -> str | None:
        if (keyring := self._envelopes.keyring) is None:
            return None
        keys = keyring.accepted(sender)
        for key in reversed([*self._former_keys.get(sender, ()), *keys] if self._former_keys else keys):
            if is_proven(key, claim, statement, proof):
                return None
        return f"{sender} did not sign for what it {claim}"


def _has_value(message: Message) -> bool:
    return any(isinstance(frame, ValueFrame | Small) for frame, _ in message.frames)


def check_small(scope: Scope, sender: str, me: str, frame: Small, body: bytes, proof: Proof) -> Whole:
    """All but its signature."""
    closing, problem = Closing(frame.header.attempt, 2, frame.size, frame.rows, frame.digest, frame.likeness), None
    try:
        if len(body) > INLINE_BYTES or frame.size > frame.stride:
            problem = "the value is too large for its frame"
        elif blake3(blake3(decompress(memoryview(body), frame.size)).digest()).digest() != frame.digest:
            problem = "the value does not match its digest"
    except CorruptDataError as error:
        problem = str(error)
    statement = Statement.of(scope, sender, me, frame.header, closing)
    return Whole(frame, closing, body, crc32c(body), statement, proof, problem, plain_pickle(body) is not None)
