"""Stages the frames of incoming values, and says in receipts where each attempt stands."""

# A step that calls for nothing more returns None, and others pass that on.
# mypy: disable-error-code="func-returns-value"

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from federation.captions import caption
from federation.errors import FederationError, LimitError
from federation.protocol import notes
from federation.protocol.clock import NEVER, Clock
from federation.protocol.effects import Check, Outcome, Whole, Write
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import STAGED, Listeners
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.arrival import Arrival, RefusalError
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.receive.repeats import Repeats
from federation.protocol.receive.space import Space
from federation.protocol.rows import DELIVERED, FAILED, OMITTED, SETTLED, Label, Received, ReceiveState, space_for
from federation.protocol.send.failures import Failures
from federation.protocol.send.scheduler import Scheduler
from federation.wire.frames import (
    Cancel,
    Closing,
    Dtype,
    Header,
    Payload,
    Query,
    Receipt,
    Refusal,
    Status,
    ValueFrame,
    as_reason,
)
from federation.wire.keys import SIGNATURE_BYTES
from federation.wire.statement import Proof, Statement

Frames = Sequence[tuple[ValueFrame, Payload]]
Next = Write | Check | Receipt | None
"""What an attempt calls for. A receipt says that its frames found no room, and must come again."""
PROMPT = 1 << 62
"""The size of a receipt that is to go at once."""


class Inbox:
    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        listeners: Listeners,
        peers: Peers,
        broker: Broker,
        scheduler: Scheduler,
        space: Space,
        failures: Failures,
    ) -> None:
        self._scope, self._clock, self._ledger, self._listeners = peers.own.scope, clock, ledger, listeners
        self._peers, self._scheduler, self._space = peers, scheduler, space
        self.arrivals = Arrivals(clock, ledger, peers, broker, space, self._evict)
        self.repeats = Repeats(clock, ledger, peers, broker, space, self.arrivals, failures)
        self.superseded: dict[tuple[str, str], int] = {}
        """By peer and name, a serial above which there is known to be a value."""
        self.uncommitted: set[Label] = set()
        self.slices: defaultdict[Peer, int] = defaultdict(int)
        self.duplicates: defaultdict[Peer, int] = defaultdict(int)
        self.unblocked: set[Peer] = set()
        """Those that last said that they do not wait for our receipts."""
        self._failed_at = NEVER
        self._recalled: dict[tuple[str, str], bytes] = {}
        """By peer and name, the attempt that we have released and asked for again."""

    def restore(self, rows: Sequence[Received], *, was_closed: bool) -> None:
        for row in rows:
            self.arrivals.add(row)
        if not was_closed:
            self.note_unfinished("the process that was receiving it ended")

    def checks_left_undone(self) -> list[tuple[Peer, Check]]:
        """For the values that an earlier process had staged whole, and not yet checked."""
        whole = [(each, self._peers.by_name[each.peer]) for each in self.arrivals if each.has_every_frame()]
        found = [(peer, self.on_written(peer, Write(each.attempt, [], None), Outcome())) for each, peer in whole]
        return [(peer, check) for peer, check in found if isinstance(check, Check)]

    def note_unfinished(self, reason: str) -> None:
        for arrival in self.arrivals:
            if arrival.bytes_staged:
                self._note_incomplete(arrival, reason)

    def tick(self) -> None:
        """A write that nobody has tried again for a while no longer shows that the disk fails."""
        if self._clock.now - self._failed_at > self._clock.patience:
            self._ledger.clear_fault("inbox")

    def give_up_all(self, peer: Peer, reason: str) -> None:
        for arrival in list(self.arrivals.by_peer[peer.name].values()):
            self._refuse(peer, arrival, RefusalError(Status.CANCELLED, reason))

    def recall(self, peer: Peer, header: Header) -> None:
        """Take a value again that we have released."""
        self._recalled[peer.name, header.name] = header.attempt

    def cancel_recall(self, peer: Peer, name: str) -> None:
        self._recalled.pop((peer.name, name), None)

    def give_up(self, peer: Peer, attempt: bytes, why: RefusalError, header: Header | None = None) -> None:
        """With a `header`, also if nothing of it has come."""
        if (arrival := self.arrivals.by_peer[peer.name].get(attempt)) is None and header:
            arrival = self.arrivals.add(Received(peer.name, attempt, ReceiveState.PARTIAL))
        if arrival and not arrival.is_checking:
            if header and arrival.name is None:
                self.arrivals.name(arrival, header.name, header.tag)
            self._refuse(peer, arrival, why)

    def settled(self, peer: Peer, attempt: bytes) -> Received | None:
        row = self._space.find(peer.name, attempt) or self._ledger.find(SETTLED, (peer.name, attempt))
        return None if row and self._recalled and self._recalled.get(row.label[:2]) == attempt else row

    def has_value(self, label: Label, but_for: bytes | None = None) -> bool:
        """`but_for` is an attempt that may be coming again."""
        row = self._space.values.get(label) or self._ledger.find(DELIVERED, label)
        return row is not None and row.attempt != but_for

    def on_undecodable(self, row: Received, error: FederationError, *, is_damaged: bool) -> None:
        """Unless our own disk has damaged it, its sender is told."""
        self._ledger.note(notes.Refusal(*row.label, reason=str(error)))
        if is_damaged:
            return self._space.note_late(row.label, str(error))
        self._space.spare([row.label])
        self._peers.by_name[row.peer].tell(Refusal(row.attempt, *row.label[1:], as_reason(str(error))))

    def on_small(self, peer: Peer, whole: Whole) -> Next:
        """A value that is one small frame needs no file, and an arrival only if it must wait or is refused."""
        header, size, began = whole.frame.header, space_for(len(whole.body), is_inline=True), self._clock.now
        arrival, label = self.arrivals.by_peer[peer.name].get(header.attempt), (peer.name, header.name, header.tag)
        is_new = (label in self._listeners and label not in self.uncommitted) or not self.has_value(label)
        if header.origin > peer.origin:
            peer.on_origin(header.origin)
        if arrival is None and (row := self.settled(peer, header.attempt)):
            return self._on_late_frames(peer, row, header)
        is_plain = is_new and not (arrival or whole.problem or self.arrivals.held[peer.name])
        if not (is_plain and self._space.take(size)):
            if (arrival := self._feed(peer, header.attempt)) is None:
                return Receipt(header.attempt, Status.NO_ROOM)
            try:
                self._name(arrival, header)
                if whole.problem:
                    raise RefusalError(Status.CORRUPT, whole.problem)
                self.repeats.admit(peer, header, whole.closing)
                arrival.add_header(header)
                arrival.want(len(whole.body), is_inline=True)
                if not self.arrivals.make_room(arrival, may_jump=True, is_sender_there=peer.is_online()):
                    return self._hold_back(arrival)
            except RefusalError as refusal:
                return self._refuse(peer, arrival, refusal)
            self.arrivals.remove(arrival, keeps_room=True)
            size, began = arrival.room.size, arrival.began
            if arrival.stride:  # An earlier release had begun to send it as slices.
                self._ledger.dispose(replace(arrival.row(), space=0))
        self.slices[peer] += 1
        if peer.heard_at < self._clock.now:
            peer.on_new_slice()
        facts = header, whole.closing, whole.frame.stride, whole.frame.size, size, whole.checksum, True
        row = Received(peer.name, header.attempt, ReceiveState.READY, header.name, header.tag, *facts)
        return self._complete(peer, row, whole, began)

    def on_frames(self, peer: Peer, frames: Frames, proof: Proof) -> Next:
        """Of one attempt."""
        attempt = (first := frames[0][0]).attempt
        if isinstance(first, Cancel) and first.serial > self.superseded.get(key := (peer.name, first.name), 0):
            self.superseded[key] = first.serial
        if attempt not in self.arrivals.by_peer[peer.name] and (row := self.settled(peer, attempt)):
            lead = next((frame for frame, _ in frames if isinstance(frame, Header | Cancel)), None)
            return self._on_late_frames(peer, row, lead)
        if (arrival := self._feed(peer, attempt)) is None:
            return Receipt(attempt, Status.NO_ROOM)
        try:
            return self._take(peer, arrival, frames, proof)
        except RefusalError as refusal:
            return self._refuse(peer, arrival, refusal)

    def on_written(self, peer: Peer, write: Write, outcome: Outcome) -> Next:
        if (arrival := self.arrivals.by_peer[peer.name].get(write.attempt)) is None:
            # The other lane has settled it meanwhile. If it was completed there, the file is the value's.
            if (row := self._space.find(peer.name, write.attempt)) is None or row.is_inline:
                size = space_for(max((frame.offset + frame.size for frame, _ in write.slices), default=0))
                self._ledger.dispose(Received(peer.name, write.attempt, ReceiveState.FAILED, space=size))
            return None
        size, before = 0, arrival.bytes_staged
        try:
            for (frame, payload), (digest, crc) in zip(write.slices, outcome.written, strict=False):
                if frame.position not in arrival.staged:
                    arrival.add_slice(frame, digest, crc)
                    self._space.on_written(arrival.room, frame.size)
                    self.slices[peer], size = self.slices[peer] + 1, size + len(payload)
                    peer.on_new_slice()
            if before < notes.UNLOGGED_BYTES <= arrival.bytes_staged:
                what = peer.name, arrival.name, arrival.tag
                self._ledger.note(notes.Begin(*what, sender=peer.name, attempt=arrival.attempt.hex()))
            if outcome.problem or outcome.error:
                return self._on_failed(peer, arrival, outcome)
            if arrival.failing_since is not None:
                self._ledger.clear_fault("inbox")
                arrival.on_disk(None)
            return self._advance(peer, arrival, write.closing, size)
        except RefusalError as refusal:
            return self._refuse(peer, arrival, refusal)

    def on_checked(self, peer: Peer, check: Check, outcome: Outcome) -> Next:
        if (arrival := self.arrivals.by_peer[peer.name].get(check.attempt)) is None:
            return None
        arrival.on_checking(False)
        if outcome.problem or outcome.error:
            return self._on_failed(peer, arrival, outcome)
        try:
            assert arrival.header is not None
            self.repeats.admit(peer, arrival.header, arrival.closing)
        except RefusalError as refusal:
            return self._refuse(peer, arrival, refusal)
        checksum = arrival.checksum if outcome.checksum is None else outcome.checksum
        row = replace(arrival.row(), state=ReceiveState.READY, checksum=checksum, staged=(), proof=None)
        self.arrivals.remove(arrival, keeps_room=True)
        return self._complete(peer, row, check, arrival.began)

    def on_query(self, peer: Peer, query: Query) -> None:
        (self.unblocked.discard if query.is_blocked else self.unblocked.add)(peer)
        if (arrival := self.arrivals.by_peer[peer.name].get(query.attempt)) is None:
            if row := self.settled(peer, query.attempt):
                return self._acknowledge(peer, row, query)
            status = Status.PARTIAL if self.arrivals.may_open(peer.name) else Status.NO_ROOM
            return self.send(peer, Receipt(query.attempt, status, answers=query))
        try:
            is_held = arrival in self.arrivals.held[peer.name] and not self._make_room(peer, arrival)
        except RefusalError as refusal:
            return self._refuse(peer, arrival, refusal, query)
        status = Status.NO_ROOM if is_held else Status.PARTIAL
        self.send(peer, Receipt(query.attempt, status, arrival.acknowledged(), answers=query))

    def send(self, peer: Peer, receipt: Receipt, size: int = 0, statement: Statement | None = None) -> None:
        """Once what it says is synced."""
        self._ledger.then(partial(self._owe, peer, receipt, statement, size))

    def _feed(self, peer: Peer, attempt: bytes) -> Arrival | None:
        """None if the peer has too many."""
        if arrival := self.arrivals.by_peer[peer.name].get(attempt):
            arrival.on_fed(self._clock.now)
        elif self.arrivals.may_open(peer.name):
            arrival = self.arrivals.add(Received(peer.name, attempt, ReceiveState.PARTIAL))
        return arrival

    def _take(self, peer: Peer, arrival: Arrival, frames: Frames, proof: Proof) -> Next:
        slices, closing = [], None
        for frame, payload in frames:
            if isinstance(frame, Header | Cancel):
                self._name(arrival, frame)
            if isinstance(frame, Cancel):
                reason = as_reason(frame.reason)
                raise RefusalError(Status.CANCELLED, reason, is_superseded=frame.serial > 0, serial=frame.failed_serial)
            if (0 if isinstance(frame, Header) else frame.position) in arrival.staged:
                self.duplicates[peer] += 1
            elif isinstance(frame, Header):
                peer.on_origin(frame.origin)
                self.repeats.admit(peer, frame, None)
                arrival.add_header(frame)
            elif isinstance(frame, Closing):
                own = bytes(payload[:SIGNATURE_BYTES]) if isinstance(payload, memoryview) else b""
                closing = frame, Proof(own) if own else proof
            else:
                arrival.admit(frame)
                arrival.want(frame.offset + frame.size)
                slices.append((frame, payload))
        if slices:
            if not self._make_room(peer, arrival):
                return self._hold_back(arrival)
            for each, _ in slices:
                arrival.on_writing(each)
            # A value that comes again must not be written before its earlier file is removed.
            needs_sync = self._space.is_overdrawn() or (
                not arrival.extent and arrival.attempt in self._recalled.values()
            )
            return Write(arrival.attempt, slices, closing, needs_sync)
        if 0 < arrival.room.size < arrival.wanted:  # A slice overtook the header, and a later value may be next.
            arrival.want(0)
            self._make_room(peer, arrival)
        return self._advance(peer, arrival, closing, 0)

    def _make_room(self, peer: Peer, arrival: Arrival) -> bool:
        """One from a peer that is away would hold up its whole lane, so it takes what room there is."""
        is_awaited, is_there = (peer.name, arrival.name, arrival.tag) in self._listeners, peer.is_online()
        return self.arrivals.make_room(arrival, may_jump=is_awaited or not is_there, is_sender_there=is_there)

    def _advance(self, peer: Peer, arrival: Arrival, closing: tuple[Closing, Proof] | None, size: int) -> Next:
        if closing:
            arrival.add_closing(*closing)
        if arrival.is_checking:  # On the other lane, which answers for it.
            return None
        self._ledger.put(row := arrival.row())
        if not (arrival.header and arrival.closing and arrival.has_every_frame()):
            return self.send(peer, Receipt(arrival.attempt, Status.PARTIAL, arrival.acknowledged()), size)
        statement = Statement.of(self._scope, peer.name, self._peers.me.name, arrival.header, arrival.closing)
        check = Check(arrival.attempt, "sent", statement, arrival.proof, None if arrival.is_digest_checked() else row)
        arrival.on_checking(True)
        return check

    def _complete(self, peer: Peer, row: Received, checked: Whole | Check, began: float) -> None:
        label, signed, proof = row.label, checked.statement, checked.proof
        body, is_plain = (checked.body, checked.is_plain) if isinstance(checked, Whole) else (None, False)
        seconds, slice_size = self._clock.now - began, row.stride if row.extent > row.stride else None
        note = notes.Receive(peer.name, signed, seconds, proof.signature or None, proof.batch or None, slice_size)
        self._ledger.note(
            note, partial(self._on_stored, peer, label, row.attempt, signed, len(body or b"") or row.extent)
        )
        for other in list(self.arrivals.named.get(label, ())):
            if not (other.header and other.header.origin > row.origin):  # That one is going to take its place.
                self._refuse(peer, other, RefusalError(Status.CANCELLED, ""))
        self.uncommitted.add(label)
        if self._recalled:
            self._end_recall(row)
        is_omitted = label not in self._listeners and self._ledger.find(OMITTED, label) is not None
        self._space.add(row, body, is_omitted=is_omitted, is_plain=is_plain)

    def _end_recall(self, row: Received) -> None:
        if self._recalled.get(row.label[:2]) == row.attempt:
            del self._recalled[row.label[:2]]

    def _on_stored(self, peer: Peer, label: Label, attempt: bytes, statement: Statement, size: int) -> None:
        self.uncommitted.discard(label)
        self._owe(peer, Receipt(attempt, Status.COMPLETE), statement, size)
        for topic in label, STAGED:
            if topic in self._listeners:
                self._listeners.notify(topic)

    def _owe(self, peer: Peer, receipt: Receipt, statement: Statement | None, size: int) -> None:
        if peer.is_listed:
            self._scheduler.owe(peer.name, receipt, statement, size)

    def _name(self, arrival: Arrival, frame: Header | Cancel) -> None:
        if arrival.name is None:
            self.arrivals.name(arrival, frame.name, frame.tag)
        elif (arrival.name, arrival.tag) != (frame.name, frame.tag):
            raise RefusalError(Status.CORRUPT, "the value has two names")

    def _on_failed(self, peer: Peer, arrival: Arrival, outcome: Outcome) -> Next:
        if (error := outcome.error) is None:
            return self._refuse(peer, arrival, RefusalError(Status.CORRUPT, outcome.problem or ""))
        if (since := arrival.failing_since) is None:
            arrival.on_disk(since := self._clock.now)
            self._ledger.log(f"cannot stage {caption(arrival.name, arrival.tag)}, from {peer.name}: {error}")
        # The calls that wait hear of it, and the value waits for the disk. In a run it might never be sent again.
        if error._may_pass or self._peers.own.run:
            self._failed_at = self._clock.now
            self._ledger.note_fault("inbox", error)
        elif self._ledger.is_hopeless(error, since):
            status = Status.TOO_LARGE if isinstance(error, LimitError) else Status.CORRUPT
            return self._refuse(
                peer, arrival, RefusalError(status, as_reason(f"the receiver cannot stage it: {error}"))
            )
        return self._hold_back(arrival)

    def _hold_back(self, arrival: Arrival) -> Receipt:
        self._ledger.put(arrival.row())
        return Receipt(arrival.attempt, Status.NO_ROOM, arrival.acknowledged())

    def _evict(self, arrival: Arrival, reason: str) -> None:
        self._refuse(self._peers.by_name[arrival.peer], arrival, RefusalError(Status.TOO_LARGE, reason))

    def _refuse(self, peer: Peer, arrival: Arrival, why: RefusalError, query: Query | None = None) -> None:
        """Its room is freed at once, since its header may be stuck behind a message that needs that room."""
        self.arrivals.remove(arrival, keeps_room=False)
        row = Received(peer.name, arrival.attempt, ReceiveState.FAILED, arrival.name, arrival.tag, arrival.header)
        if why.serial and not arrival.header:
            row = replace(row, header=_header_for(arrival.attempt, row.label[1], why.serial))
        self._end_recall(row)
        row = replace(row, status=why.status, reason=why.reason, is_superseded=why.is_superseded)
        if arrival.stride:
            self._ledger.dispose(replace(row, space=space_for(arrival.reach)))
        if arrival.bytes_staged or (why.reason and why.status is Status.CANCELLED):
            self._note_incomplete(arrival, why.reason or "the sender withdrew it")
        if arrival.name is not None:
            return self._tell_refusal(peer, row, query)
        self._ledger.finish(row := replace(row, staged=tuple(arrival.acknowledged())))
        self._acknowledge(peer, row, query)

    def _tell_refusal(self, peer: Peer, row: Received, query: Query | None = None) -> None:
        last = self._ledger.find(FAILED, row.label[:2])
        self._ledger.finish(row := replace(row, is_overtaken=last is not None and last.serial > row.serial))
        if row.status not in (Status.CANCELLED, Status.REPEAT):
            self._ledger.note(notes.Refusal(*row.label, reason=row.reason))
            self._ledger.log(f"refused {caption(row.name, row.tag)}, from {peer.name}: {row.reason}")
        self._acknowledge(peer, row, query, PROMPT)

    def _on_late_frames(self, peer: Peer, row: Received, lead: Header | Cancel | None) -> None:
        if lead and row.name is None:
            header = lead if isinstance(lead, Header) else _header_for(lead.attempt, lead.name, lead.failed_serial)
            return self._tell_refusal(peer, replace(row, name=lead.name, tag=lead.tag, header=header, staged=()))
        self.duplicates[peer] += row.status is Status.COMPLETE
        self._acknowledge(peer, row)

    def _acknowledge(self, peer: Peer, row: Received, query: Query | None = None, size: int = 0) -> None:
        if row.name is None:  # A refusal waits for the header, or the `get` that is to fail could not be found.
            return self.send(peer, Receipt(row.attempt, Status.PARTIAL, list(row.staged), answers=query))
        statement = None
        if row.header and row.closing:
            statement = Statement.of(self._scope, peer.name, self._peers.me.name, row.header, row.closing)
        self.send(peer, Receipt(row.attempt, row.status, [], row.reason, query, row.signature), size, statement)

    def _note_incomplete(self, arrival: Arrival, reason: str) -> None:
        what, attempt = (arrival.peer, arrival.name, arrival.tag), arrival.attempt.hex()
        self._ledger.note(
            notes.Incomplete(*what, sender=arrival.peer, attempt=attempt, size=arrival.bytes_staged, reason=reason)
        )


def _header_for(attempt: bytes, name: str, serial: int) -> Header:
    """For a value that failed before its own came. `latest` needs no more of it."""
    return Header(attempt, name, "", Dtype.OBJECT, serial=serial)
