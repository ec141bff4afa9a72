"""`get`: waits until values are staged whole, decodes them, and only then counts them as fetched."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from federation.codec.contents import Contents, Summary, decoded
from federation.codec.plain import NOT_PLAIN, decode_plain
from federation.codec.policy import Policy
from federation.codec.values import decode
from federation.engines import Receiving
from federation.errors import CorruptDataError, DuplicateTransferError, FederationError, LimitError, UnsafePayloadError
from federation.party import Party
from federation.protocol.effects import Answers, Request, Ticket
from federation.protocol.rows import INLINE_BYTES, Label, Received
from federation.runtime import telemetry
from federation.runtime.calls import Call, Waiter
from federation.storage.disk import disk_error, typed_errors
from federation.tables.table import Table, open_received


class Fetched(Struct, frozen=True):
    party: Party
    row: Received
    value: Any
    tables: list[Table]
    """Those in the value."""


class Awaited(Struct):
    """The parties whose values are fetched one by one, as they come."""

    pending: dict[Party, None]
    missing: int
    """How many more must answer."""
    grace: float = math.inf
    grace_ends_at: float = math.inf
    ready: list[Party] = []
    failures: dict[Party, FederationError] = {}

    def on_taken(self, party: Party, is_answer: bool) -> None:
        del self.pending[party], self.ready[0]
        self.missing -= is_answer


class Downloads:
    def __init__(self, waiter: Waiter, on_room: Callable[[], None]) -> None:
        self._waiter, self._driver, self._core, self._on_room = waiter, waiter.driver, waiter.driver.core, on_room
        serialization = self._driver.config.serialization
        self._allow, self._trusted = frozenset(serialization.allow), frozenset(map(str, serialization.trust_code_from))
        self.receiving: Receiving | None = None

    def fetch(
        self,
        call: Call,
        parties: list[Party],
        at_least: int,
        engine: Any = None,
        *,
        grace: float = math.inf,
        is_chosen: bool = False,
        is_transient: bool = False,
    ) -> list[Fetched]:
        """Waits until each peer has answered or failed. If this raises, no value counts as fetched."""
        driver, core, caller = self._driver, self._core, self._driver.system.caller()
        is_sure = not (caller.can_be_cancelled or call.callback or engine or is_transient)
        terms = at_least, is_sure, is_chosen, grace, False, is_transient
        fetch = core.new_fetch(Request(call.name, call.tag, call.began, call.deadline, *terms))
        values: list[Fetched] = []
        try:
            driver.apply(core.start_fetch, fetch, parties)
            summaries: dict[str, Summary] = {}
            for party, row in self._waiter.wait(fetch, call):
                try:
                    values.append(self._decode(party, row, engine, summaries))
                except FederationError as error:
                    if error._about(party, call.name, call.tag)._may_pass:
                        raise
                    driver.apply(core.fail_answer, fetch, party, error)
            if telemetry.API in sys.modules:
                telemetry.note_fetched(driver.config, [each.row for each in values], driver.system.now() - call.began)
            if call.callback:
                call.report(driver.apply(core.progress, fetch))
            finish = partial(driver.apply, core.finish_fetch, fetch, summaries, self._on_room)
            if caller.can_be_cancelled and not call.is_inner:
                caller.if_cancelled(partial(self._abandon, fetch, values))
                caller.on_return(finish, self._waiter.settle)
            else:
                finish()
        except BaseException:
            self._abandon(fetch, values)
            raise
        finally:
            # If this fails, the values are still good. It is tried again before anything made of them can be sent.
            if not core.is_committed or core.due_at < math.inf:
                self._waiter.settle()
        return values

    def fetch_next(self, call: Call, awaited: Awaited) -> Fetched | None:
        """None once all have answered or failed, and enough have answered. An inner call's values are transient."""
        while awaited.pending and (awaited.ready or self._watch(call, awaited)):
            party, needed = awaited.ready[0], int(awaited.missing >= len(awaited.pending))
            fetched = self.fetch(call, [party], needed, is_chosen=True, is_transient=call.is_inner)
            if not fetched:
                awaited.failures[party] = CorruptDataError("its value cannot be decoded", party, call.name, call.tag)
            take = partial(awaited.on_taken, party, bool(fetched))
            self._driver.system.caller().on_return(take) if fetched and not call.is_inner else take()
            if fetched:
                return fetched[0]
        return None

    def fetch_latest(self, call: Call, party: Party) -> Fetched:
        while True:
            for _, row in self._waiter.wait(self._driver.apply(self._core.latest, call.name, party, call.deadline)):
                if fetched := self._fetch_chosen(call, party, row):
                    return fetched

    def fetch_any(self, call: Call, parties: list[Party] | None, is_wanted: Callable[[Label], bool]) -> Fetched | None:
        """None once the parties have all closed."""
        while choice := self.await_any(parties, is_wanted, call.deadline, needs_all=False):
            try:
                if fetched := self._fetch_chosen(call, *choice[0]):
                    return fetched
            except (UnsafePayloadError, CorruptDataError, LimitError) as error:
                if error._may_pass:
                    raise
                self._driver.apply(self._core.pass_over, choice[0][1], error)
        return None

    def await_any(
        self, parties: list[Party] | None, is_wanted: Callable[[Label], bool], deadline: float, *, needs_all: bool
    ) -> Answers:
        """The first value that is wanted, which stays unfetched, or none once the parties have all closed."""
        return self._waiter.wait(self._driver.apply(self._core.incoming, parties, is_wanted, deadline, needs_all))

    def meet(self, call: Call, parties: list[Party]) -> None:
        """Wait for values whose content does not matter."""
        awaited = self._driver.apply(self._core.not_yet_met, call.name, call.tag, parties)
        self.fetch(call, awaited, len(awaited))

    def _watch(self, call: Call, awaited: Awaited) -> bool:
        """Until some have answered. False if it has gone on without all who are left."""
        driver, core, missing = self._driver, self._core, max(0, awaited.missing)

        def look_at_grace(has_enough: bool) -> None:
            ends_at = min(awaited.grace_ends_at, driver.system.now() + awaited.grace)
            awaited.grace_ends_at = ends_at if has_enough else math.inf

        look_at_grace(not missing)
        terms = call.name, call.tag, call.began, min(call.deadline, awaited.grace_ends_at), missing
        watch = core.new_fetch(Request(*terms, only_watches=True, is_transient=call.is_inner))
        driver.apply(core.start_fetch, watch, list(awaited.pending))
        answers = self._waiter.wait(watch, call)
        look_at_grace(len(answers) >= missing)
        awaited.ready = [party for party, _ in sorted(answers, key=lambda answer: answer[1].order)]
        if not answers:
            awaited.failures |= driver.apply(core.finish_fetch, watch, dict[str, Summary](), self._on_room)
            awaited.pending.clear()
            self._waiter.settle()
        return bool(answers)

    def _abandon(self, fetch: Ticket[Answers], values: list[Fetched]) -> None:
        self._driver.apply(self._core.abandon_fetch, fetch)
        for table in [table for each in values for table in each.tables]:
            table.release()  # Nobody else can, and an engine's pin lasts until then.

    def _fetch_chosen(self, call: Call, party: Party, row: Received) -> Fetched | None:
        """None if another thread was sooner."""
        with suppress(DuplicateTransferError):
            chosen = Call(call.began, *row.label[1:], is_inner=call.is_inner)
            return self.fetch(chosen, [party], at_least=1, is_chosen=True)[0]
        return None

    def _decode(self, party: Party, row: Received, engine: Any, summaries: dict[str, Summary]) -> Fetched:
        values = self._driver.area.values
        if not row.is_inline:
            with typed_errors("put the staged value together"):
                if (assembly := values.assembly(row.peer, row.attempt)).pieces():
                    if self.receiving:
                        self.receiving.assemble(assembly)
                    assembly.place(assembly.pieces())
        try:
            if (
                row.is_inline
                and row.extent <= INLINE_BYTES
                and (value := decode_plain(values.read_small(row))) is not NOT_PLAIN
            ):
                return Fetched(party, row, value, [])
            views = values.open(row)
        except CorruptDataError as error:
            self._driver.apply(self._core.on_undecodable, row, error, True)
            raise
        policy = Policy(self._allow, row.peer in self._trusted, partial(self._on_decoding_error, party, row))
        outer = decoded.set(contents := Contents())
        try:
            value, tables = decode(views, policy, open_received)
            for table in tables:
                table._add_to(contents)
            if engine is not None and self.receiving:
                self.receiving.attach(tables, engine, views.readable if row.is_inline else assembly.file)
        except OSError as error:
            raise disk_error(error, "read the staged value") from None
        finally:
            decoded.reset(outer)
        summaries[row.peer] = contents.summary(self._driver.config.public_columns)
        return Fetched(party, row, value, tables)

    def _on_decoding_error(self, party: Party, row: Received, error: FederationError) -> None:
        if error.peer is None and not error._may_pass:
            self._driver.apply(self._core.on_undecodable, row, error, False)
            self._waiter.settle()
        error._about(party, row.name, row.tag)
