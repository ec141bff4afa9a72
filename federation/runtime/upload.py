"""`remote`: encodes a value once, into the outbox, as fast as its receivers' windows allow."""

import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from crc32c import crc32c
from msgspec.structs import replace

from federation.codec.contents import Consent, Contents
from federation.codec.likeness import likeness_of
from federation.codec.values import encode
from federation.config.egress import Rule
from federation.errors import (
    BrokerError,
    DuplicateTransferError,
    EncodingError,
    FederationError,
    LimitError,
    PeerLostError,
    PolicyError,
)
from federation.party import Party
from federation.progress import Progress
from federation.protocol import notes
from federation.protocol.effects import Ending, Manner, NobodyLeftError
from federation.protocol.rows import INLINE_BYTES, StoredSlice
from federation.runtime import telemetry
from federation.runtime.calls import Call, Waiter
from federation.runtime.egress import Breach, Permit, barred_from_code, code_breach
from federation.runtime.repeating import Repeat
from federation.runtime.system import CallCancelled
from federation.storage.disk import typed_errors
from federation.tables import Table
from federation.wire.envelope import message_capacity
from federation.wire.frames import Buffer, Dtype, Header, IfRepeated, Slice
from federation.wire.slicing import CLOSING_BYTES, SLICE_FRAME_BYTES, Slicer

_LIKELY_RETRIED = (
    DuplicateTransferError | BrokerError | EncodingError | LimitError | PolicyError | KeyboardInterrupt | CallCancelled
)


class Upload:
    """One try at sending one value. It is the codec's sink."""

    def __init__(self, waiter: Waiter, call: Call, if_repeated: IfRepeated) -> None:
        driver = self.driver = waiter.driver
        self._waiter, self._call, self._core = waiter, call, driver.core
        self.attempt, self._caller = driver.system.random_bytes(16), driver.system.caller()
        self._if_repeated = if_repeated
        self._cleanup: ExitStack | None = None
        self._is_open = self._is_encoded = False
        self._rules: tuple[Rule, ...] | None = None
        self._permit: Permit | None = None

    def run(
        self, value: Any, parties: list[Party], *, supersede: bool = False, stands: bool = False, as_is: bool = False
    ) -> None:
        """One that `stands` stays for receivers that lose it, as with `supersede`, and withdraws nothing."""
        driver, core, call, attempt = self.driver, self._core, self._call, self.attempt
        # The value is encoded once, so its code goes to all the receivers or to none.
        barred = barred_from_code(driver.config, call.name, parties)
        self._contents, span, failure = Contents(Consent(not barred, as_is)), None, None
        try:
            manner = Manner(call.is_inner, supersede, supersede or stands)
            begun = driver.apply(core.begin_send, attempt, call.name, call.tag, parties, manner)
            if self._caller.can_be_cancelled:
                names = list(map(str, parties))
                self._caller.if_cancelled(partial(driver.apply, core.allow_repeat, call.name, call.tag, names))
            if telemetry.API in sys.modules:
                span = telemetry.SendSpan(driver.config, call.name, call.tag, attempt, begun.receivers)
            is_table = isinstance(value, Table)
            dtype, partitions = (Dtype.TABLE, value._known_partitions) if is_table else (Dtype.OBJECT, 0)
            facts = begun.serial, span.ids if span else b"", begun.origin, self._if_repeated
            header = Header(attempt, call.name, call.tag, dtype, partitions, 0, *facts)
            repeat = (
                Repeat(value, self._contents.consent, begun.repeats) if begun.repeats and not call.is_inner else None
            )
            # So that no party gets another value than the others have. A stream cannot be read twice, though.
            if repeat and repeat.likeness:
                self._compare(repeat)
            if begun.receivers:
                with suppress(NobodyLeftError):
                    self._encode(value, header, barred)
            if repeat and not repeat.likeness:
                self._compare(repeat)
        except BaseException as error:
            failure = type(error)
            self._withdraw(error)
            raise
        finally:
            errors = driver.apply(core.end_send, attempt)
            self._waiter.dispatch()
            if self._cleanup:
                self._cleanup.close()
            if span:
                span.end(failure or (type(errors[0]) if errors else None))
        if supersede and driver.apply(core.is_outbox_overdrawn, True):
            driver.sync()
            self._waiter.dispatch()
        if errors:
            driver.commit()
            raise self._waiter.diagnosed(errors[0]) if isinstance(errors[0], PeerLostError) else errors[0]

    def expect(self, size: int) -> None:
        self.slicer.expect(size)

    def write(self, data: Buffer) -> None:
        self.slicer.write(data)

    def scratch_folder(self) -> Path:
        return self._exits().enter_context(self.driver.area.scratch_folder())

    def await_room(self, size: int, *, is_announced: bool = False) -> None:
        """With `is_announced`, also until bytes of the value may leave."""
        if self._permit and size:
            self._check_egress(max(self.slicer.size, self.slicer.header.at_least))
        while wait := self.driver.apply(self._core.room_for, self.attempt, size, self._call.deadline):
            self._waiter.wait(wait)
        if is_announced and not self._permit:
            self.driver.apply(self._core.announce, self.attempt)
            self._await_commit()

    def open(self) -> None:
        """The value is more than one message."""
        if not self._is_open:
            self._is_open = True
            self.driver.apply(self._core.open_send, self.slicer.header, self.slicer.stride)

    def report_so_far(self) -> None:
        if self._call.is_report_due(self.driver.system.now()):
            done, expected = self.slicer.slices * self.slicer.stride, self.slicer.header.at_least
            self._report(done, expected if expected > done else None)

    def _encode(self, value: Any, header: Header, barred: list[Party]) -> None:
        driver, config, contents = self.driver, self.driver.config, self._contents
        self.slicer = Slicer(header, message_capacity(config.max_message_size), self._put, compresses=config.compress)
        if config.egress is not None and not self._call.is_inner:
            self._check_egress(0)
            self.await_room(0)
            driver.apply(self._core.withhold, self.attempt)
        try:
            rows = encode(value, self, contents=contents)
        except PolicyError as error:
            if error.peer or not barred:
                raise
            self._refuse([code_breach(config, party, error.args[0]) for party in barred])
        last, closing, is_whole = self.slicer.finish(rows)
        self._check_egress(closing.size)
        if self._if_repeated and not self._call.is_inner:
            closing = replace(closing, likeness=likeness_of(value, contents.consent, closing.size))
        ending = Ending(self.slicer.header, self.slicer.stride, closing, contents.summary(config.public_columns))
        if last and is_whole and len(last[1]) <= INLINE_BYTES:
            stored = StoredSlice(last[0], len(body := bytes(last[1])), crc32c(body), True)
            while wait := driver.apply(self._core.send_small, ending, stored, body, self._call.deadline):
                self._waiter.wait(wait)
        elif last and is_whole:
            self.await_room(SLICE_FRAME_BYTES + len(last[1]) + CLOSING_BYTES)
            driver.apply(self._core.finish_send, ending, self._store(*last))
        else:
            if last:
                self._put(*last, is_last=True)
            driver.apply(self._core.finish_send, ending, None)
        self._is_encoded = True
        self._await_commit()
        if self._call.callback:
            self._report(closing.size, closing.size)

    def _await_commit(self) -> None:
        if not self.driver.commit() and (
            wait := self.driver.apply(self._core.commit_of, self.attempt, self._call.deadline)
        ):
            self._waiter.wait(wait)

    def _withdraw(self, error: BaseException) -> None:
        # When the caller is likely to try again, the receiver is left waiting rather than failed.
        is_ours = isinstance(error, _LIKELY_RETRIED) or self._is_encoded
        cause = f"{'the sender met' if is_ours else 'its source raised'} {type(error).__name__}"
        self.driver.apply(self._core.withdraw, self.attempt, cause, not is_ours)
        self.driver.commit()
        if isinstance(error, FederationError) and error.name is None:
            error._about(error.peer, self._call.name, self._call.tag)

    def _exits(self) -> ExitStack:
        self._cleanup = self._cleanup or ExitStack()
        return self._cleanup

    def _check_egress(self, size: int) -> None:
        """Against the rules as they are now, with what is known of the value so far."""
        config = self.driver.config
        if config.egress is None or self._call.is_inner:
            return
        if self._permit is None or self._rules is not config.egress:
            receivers = [
                party for party in self.driver.apply(self._core.receivers, self.attempt) if party != config.party
            ]
            self._rules, self._permit = config.egress, Permit(config.egress, self._call.name, receivers)
        if breaches := self._permit.breaches(self._contents, size):
            self._refuse(breaches)

    def _refuse(self, breaches: list[Breach]) -> NoReturn:
        for each in breaches:
            note = notes.Refusal(str(each.receiver), self._call.name, self._call.tag, reason=each.reason)
            self.driver.apply(self._core.note, note)
        raise breaches[0].error() from None

    def _put(self, frame: Slice, payload: Buffer, *, is_last: bool = False) -> None:
        self.open()
        self.await_room(SLICE_FRAME_BYTES + len(payload))
        self.driver.apply(self._core.add_slice, self._store(frame, payload))
        self.driver.commit()
        self._waiter.dispatch()
        if not is_last:
            self.report_so_far()
            self._caller.pause()

    def _store(self, frame: Slice, payload: Buffer) -> StoredSlice:
        driver, values = self.driver, self.driver.area.values
        if driver.apply(self._core.is_outbox_overdrawn, False):
            driver.sync()
        if frame.position == 1:
            self._exits().callback(values.end_storing, self.attempt)
        try:
            return self._write(frame, payload)
        except BaseException:  # The core does not know of this file yet.
            values.remove([StoredSlice(frame, 0, 0)])
            raise

    def _write(self, frame: Slice, payload: Buffer) -> StoredSlice:
        driver, values, failing_since = self.driver, self.driver.area.values, None
        while True:
            try:
                with typed_errors(f"write in {values.outbox.folder}"):
                    if len(payload) > values.outbox.free_bytes():
                        raise LimitError("the disk under state_dir is full")
                return values.store_slice(frame, payload)
            except FederationError as error:
                values.remove_spares()
                if isinstance(error, LimitError):
                    self._make_way(len(payload))
                failing_since = failing_since or driver.system.now()
                self._waiter.wait(
                    driver.apply(self._core.disk_room_for, self.attempt, error, failing_since, self._call.deadline)
                )
                driver.commit()

    def _make_way(self, size: int) -> None:
        driver = self.driver
        with suppress(OSError):
            if (free := driver.area.values.outbox.free_bytes()) < size:
                driver.apply(self._core.make_way, size, free)
                driver.sync()

    def _compare(self, repeat: Repeat) -> None:
        if differing := repeat.differing():
            is_error = self._if_repeated is IfRepeated.COMPARE and repeat.is_certain()
            try:
                self.driver.apply(self._core.on_different_repeats, differing, self.attempt, is_error)
            finally:
                self.driver.commit()

    def _report(self, done: int, total: int | None) -> None:
        call, receivers = self._call, self.driver.apply(self._core.receivers, self.attempt)
        call.report(Progress(party, call.name, call.tag, done, total) for party in receivers)
