"""The values that peers have yet to acknowledge."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain

from msgspec.structs import replace

from federation.captions import caption
from federation.errors import (
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    PeerAbortedError,
    UnsafePayloadError,
)
from federation.protocol import notes
from federation.protocol.clock import Clock
from federation.protocol.effects import Check, Ending, Parcel
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Identity, Peer
from federation.protocol.rows import SENT, UNSYNCED, Label, SendState, Sent, Standing, StoredSlice
from federation.protocol.send.bases import Bases
from federation.protocol.send.failures import Failures
from federation.protocol.send.slices import Slices
from federation.protocol.send.slots import Delivery
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Windows
from federation.wire.frames import (
    CANCEL_POSITION,
    Cancel,
    Closing,
    Header,
    Lane,
    Receipt,
    Refusal,
    Small,
    Status,
    as_reason,
    encode_frame,
)
from federation.wire.slicing import CLOSING_BYTES, SLICE_FRAME_BYTES
from federation.wire.statement import Proof, Statement

_LISTED_FAILURES = 5
_HEADER_FRAME_BYTES = 80
_REFUSALS: dict[Status, type[FederationError]] = {
    Status.CANCELLED: PeerAbortedError,
    Status.DUPLICATE: DuplicateTransferError,
    Status.TOO_LARGE: LimitError,
}


def header_parcel(row: Sent) -> Parcel:
    return Parcel(0, Lane.CONTROL, len(encode_frame(row.header)), lead=row.header)


def slice_parcel(stored: StoredSlice) -> Parcel:
    return Parcel(stored.frame.position, Lane.DATA, SLICE_FRAME_BYTES + stored.length, slice=stored)


def final_parcel(header: Header, closing: Closing, whole: StoredSlice | None) -> Parcel:
    if whole is None:
        return Parcel(closing.position, Lane.DATA, CLOSING_BYTES, closing=closing)
    texts = len((header.name + header.tag).encode()) + len(header.trace)
    size = _HEADER_FRAME_BYTES + texts + SLICE_FRAME_BYTES + whole.length + CLOSING_BYTES
    facts = whole.frame.stride, closing.size, closing.rows, closing.digest, closing.likeness
    lead = Small(header, *facts) if whole.is_inline else header
    return Parcel(closing.position, Lane.CONTROL, size, lead, whole, closing)


class Outbox:
    def __init__(
        self,
        own: Identity,
        clock: Clock,
        ledger: Ledger,
        windows: Windows,
        bases: Bases,
        slices: Slices,
        standing: StandingValues,
    ) -> None:
        self._scope, self._me = own.scope, own.name
        self._clock, self._ledger, self._windows, self._bases = clock, ledger, windows, bases
        self._slices, self._standing = slices, standing
        self.failures = Failures(ledger, self.sent_under)
        self.is_handed_over = False
        """Whether the broker has confirmed all of it, as we leave."""
        self._complete: dict[Label, Delivery] = {}
        self.last_acknowledged: dict[Peer, Header] = {}
        self.parked: defaultdict[str, list[tuple[Sent, list[Parcel]]]] = defaultdict(list)
        """By party, what waits until it is listed again."""

    def sent_under(self, label: Label) -> Sent | None:
        delivery = self._complete.get(label)
        return delivery.row if delivery else self._ledger.find(SENT, label)

    def is_acknowledged(self, label: Label) -> bool:
        row = self.sent_under(label)
        return row is not None and row.state is SendState.ACKNOWLEDGED

    def is_settled(self) -> bool:
        return not any(any(window.unacknowledged()) for window in self._windows.values())

    def describe(self, peer: Peer) -> list[str]:
        facts = ["has no room in its staging for what we send"] if self._windows[peer].has_no_room else []
        return (
            facts + [str(error) for (name, _), error in self.failures.items() if name == peer.name][:_LISTED_FAILURES]
        )

    def adopt(self, peer: Peer, row: Sent) -> None:
        """Count an earlier process's send as this one's, so that only one repeat of it is forgiven."""
        if delivery := self._complete.get(row.label):
            self._windows[peer].adopt(delivery, self._ledger.process)
            self._ledger.put(delivery.row)
        else:
            self._ledger.finish(replace(row, process=self._ledger.process))
            self.last_acknowledged[peer] = row.header

    def complete(self, peer: Peer, delivery: Delivery, row: Sent, began: float | None) -> Statement:
        assert row.closing is not None
        statement = Statement.of(self._scope, self._me, row.peer, row.header, row.closing)
        self._windows[peer].complete(delivery, row, statement, began)
        self._complete[row.label] = delivery
        return statement

    def add_small(
        self, ending: Ending, stored: StoredSlice, body: bytes, peers: list[Peer], began: float, supersedes: bool
    ) -> tuple[Parcel, dict[Peer, Delivery]]:
        """A value that is one parcel, with its records. It has no file, and is nobody's base."""
        ledger, header, closing, deliveries = self._ledger, ending.header, ending.closing, {}
        parcel, seconds = final_parcel(header, closing, stored), self._clock.now - began
        for peer in peers:
            statement = Statement.of(self._scope, self._me, peer.name, header, closing)
            ledger.put(row := Sent(peer.name, header, SendState.COMPLETE, ledger.process, ending.stride, closing, True))
            ledger.note(notes.Send(peer.name, statement, seconds, **ending.summary, supersedes=supersedes))
            deliveries[peer] = self._complete[row.label] = self._windows[peer].add_small(row, statement, began, parcel)
        self._slices.add_small(parcel, stored, body, len(peers))
        return parcel, deliveries

    def hold(self, parcel: Parcel, deliveries: Mapping[Peer, Delivery], published_to: Sequence[Peer] = ()) -> None:
        for peer, delivery in deliveries.items():
            self._windows[peer].add(delivery, parcel, is_published=peer in published_to)
        self._slices.hold(parcel, len(deliveries) + 1)  # The extra hold removes a slice that has no receiver left.
        self._slices.free([parcel])

    def forget(self, peer: Peer, delivery: Delivery, *, is_acknowledged: bool = False, is_read: bool = False) -> None:
        """With `is_acknowledged`, it goes on counting as sent. With `is_read`, nothing of it is in the broker."""
        if self._complete.get((row := delivery.row).label) is delivery:
            del self._complete[row.label]
        if is_acknowledged:
            self._ledger.finish(replace(row, state=SendState.ACKNOWLEDGED))
        else:
            self._ledger.drop(row)
            self._bases.on_given_up(peer, row.header.attempt)
        self._slices.free(self._windows[peer].drop(delivery, is_read=is_read))

    def park(self, peer: Peer, reason: str, told: str) -> None:
        """Give up all that the peer is owed. It is `told` so if it is ever listed again."""
        self._standing.forget_all(peer.name)
        for delivery in list(self._windows[peer].deliveries.values()):
            self.forget(peer, delivery)
            if (row := delivery.row).state is not SendState.CANCELLED:
                self.note_incomplete(row, delivery, reason)
                self._ledger.log(f"not sending {caption(row.header.name, row.header.tag)}: {reason} [{peer.name}]")
                row = replace(row, state=SendState.CANCELLED, reason=told)
            self._ledger.put(row)
            self.parked[peer.name].append((row, []))

    def unpark(self, peer: Peer, *, is_handed_over: bool = False) -> None:
        """Finish the complete sends, and withdraw the others."""
        for row, slices in self.parked.pop(peer.name, ()):
            if row.state is SendState.COMPLETE:
                self._deliver(peer, row, slices, is_handed_over=is_handed_over)
            else:
                self.cancel(peer, row, row.reason)
            self._slices.free(slices)

    def send_again(self, peer: Peer, row: Sent, slices: list[Parcel]) -> None:
        """A standing value, which the peer has lost."""
        earlier = self._ledger.find(SENT, row.label)
        self._ledger.log(f"sending {caption(row.header.name, row.header.tag)}, to {row.peer} again", logging.INFO)
        self._ledger.put(row := replace(row, process=(earlier or row).process))
        assert row.closing is not None
        statement = Statement.of(self._scope, self._me, row.peer, row.header, row.closing)
        self._ledger.note(notes.Send(row.peer, statement, None, row.stride if row.closing.size > row.stride else None))
        self._deliver(peer, row, slices, is_handed_over=False)

    def cancel(self, peer: Peer, row: Sent, reason: str = "") -> None:
        """Give up an attempt. The notice is repaired like any parcel, so the peer is sure to get it."""
        window, header = self._windows[peer], row.header
        if earlier := window.deliveries.get(header.attempt):
            self.forget(peer, earlier)
        self._ledger.put(row := replace(row, state=SendState.CANCELLED, reason=as_reason(reason)))
        serials = (header.serial, 0) if row.is_superseded else (0, header.serial)
        frame = Cancel(header.attempt, CANCEL_POSITION, header.name, header.tag, row.reason, *serials)
        delivery = window.open(row, True, is_pressing=bool(earlier and earlier.sent_bytes))
        if row.is_superseded:  # It counts as sent, so that a resumed job does not send it after the newer one.
            self._complete[row.label] = delivery
        window.add(delivery, Parcel(CANCEL_POSITION, Lane.CONTROL, len(encode_frame(frame)), lead=frame))
        self._ledger.then(partial(window.release, delivery))

    def give_up(self, peer: Peer, delivery: Delivery, error: FederationError) -> None:
        """Both sides learn of it by an error."""
        self._fail(peer, delivery.row, error)
        self._standing.forget(peer.name, delivery.row.header.attempt)
        self.note_incomplete(delivery.row, delivery, error.args[0])
        self.cancel(peer, delivery.row, error.args[0])

    def supersede(self, peer: Peer, name: str, tag: str, serial: int) -> None:
        """Withdraw the earlier values of that name. Nothing has failed, so only the receiver's `get` is told."""
        reason = f"it was superseded by tag {tag!r:.80}"
        for delivery in self._windows[peer].older_than(name, serial):
            self.note_incomplete(delivery.row, delivery, reason)
            self.cancel(peer, replace(delivery.row, is_superseded=True), reason)

    def note_incomplete(self, row: Sent, delivery: Delivery | None, reason: str) -> None:
        size, uploaded = (delivery.sent_bytes, delivery.uploaded) if delivery else (None, None)
        attempt, me = row.header.attempt.hex(), self._me
        note = notes.Incomplete(*row.label, sender=me, attempt=attempt, reason=reason, size=size, uploaded=uploaded)
        self._ledger.note(note)

    def on_handed_over(self) -> None:
        behind = [peer for peer, each in self._windows.items() if any(not one.is_handed_over for one in each.unsent())]
        for peer in behind if not self._scope[1] else ():
            self._ledger.log(f"what {peer.name} is owed beyond its window stays in state_dir until we next connect")
        parked = chain.from_iterable(self.parked.values())
        self.is_handed_over = not (behind or any(row.state is SendState.COMPLETE for row, _ in parked))

    def on_reconnected(self, peer: Peer) -> None:
        peer.on_reconnected()
        self._windows[peer].on_reconnected()

    def on_receipt(self, peer: Peer, receipt: Receipt, proof: Proof) -> Check | None:
        """A receipt for a whole value counts only once its signature is checked."""
        window = self._windows[peer]
        if (delivery := window.on_receipt(receipt)) is None:
            return None
        if receipt.status is Status.COMPLETE and (closing := (row := delivery.row).closing):
            statement = delivery.statement or Statement.of(self._scope, self._me, row.peer, row.header, closing)
            return Check(
                receipt.attempt, "received", statement, Proof(receipt.signature) if receipt.signature else proof
            )
        if receipt.status.settled:
            self._on_refused(peer, delivery, receipt)
        elif not window.is_beyond_repair(delivery, receipt):
            self._slices.free(window.acknowledge(delivery, receipt))
        elif found := self._standing.find(peer.name, receipt.attempt):
            self.forget(peer, delivery)
            self.send_again(peer, *found)
        else:
            reason = "the receiver lost staged slices that it had acknowledged; send the value again"
            self.give_up(peer, delivery, CorruptDataError(reason))
        return None

    def on_checked(self, peer: Peer, check: Check, problem: str | None) -> None:
        if (delivery := self._windows[peer].deliveries.get(check.attempt)) is None:
            return
        self.forget(peer, delivery, is_acknowledged=not problem, is_read=True)
        if problem:
            return self._fail(peer, delivery.row, CorruptDataError(problem))
        self.last_acknowledged[peer] = delivery.row.header
        seconds = None if delivery.began is None else self._clock.now - delivery.began
        proof = check.proof.signature or None, check.proof.batch or None
        self._ledger.note(
            notes.Receipt(peer.name, check.statement, seconds, *proof, delivery.resent, delivery.uploaded)
        )
        if not delivery.is_small:
            self._bases.on_acknowledged(peer, check.attempt)
        if delivery.row.state is SendState.CANCELLED:  # The value got there before its cancellation.
            self.failures.take_one(peer.name, check.attempt)

    def on_refusal(self, peer: Peer, refusal: Refusal) -> None:
        row = self.sent_under((peer.name, refusal.name, refusal.tag))
        if row and row.header.attempt == refusal.attempt:
            self._fail(peer, row, UnsafePayloadError(f"the peer refused the value: {as_reason(refusal.reason)}"))

    def on_unreadable(self, peer: Peer, parcel: Parcel, error: FederationError) -> None:
        """A parcel that was taken for this peer did not go."""
        assert parcel.slice is not None
        attempt = parcel.slice.frame.attempt
        if isinstance(error, CorruptDataError):
            for each, window in self._windows.items():
                if (delivery := window.deliveries.get(attempt)) and parcel.position in delivery.slots:
                    problem = f"the sender's own copy was lost, so the value must be sent again: {error}"
                    self.give_up(each, delivery, CorruptDataError(problem))
        elif delivery := self._windows[peer].deliveries.get(attempt):
            self._ledger.note_fault("outbox", error)
            self._windows[peer].take_back(delivery, parcel)

    def restore(self, rows: list[Sent], standing: list[Standing], stored: list[StoredSlice]) -> None:
        """What an earlier process left is parked, until the peers that are listed are known."""
        values = {row.header.attempt: row for row in chain(rows, (each.sent for each in standing)) if row.closing}
        slices: defaultdict[bytes, list[Parcel]] = defaultdict(list)
        for each in stored:
            row = values.get(attempt := each.frame.attempt)
            whole = final_parcel(row.header, row.closing, each) if row and row.is_whole and row.closing else None
            slices[attempt].append(whole or slice_parcel(each))
        self._slices.restore(parcels := list(chain.from_iterable(slices.values())))
        for row in rows:
            if row.state is SendState.OPEN:
                self.note_incomplete(row, None, "the process that was sending it ended")
                if row.closing:  # It was complete, until a power cut took its slices.
                    self._ledger.note(notes.Refusal(*row.label, reason=UNSYNCED))
                self._ledger.put(row := replace(row, state=SendState.CANCELLED))
            held = slices[row.header.attempt] if row.state is SendState.COMPLETE else []
            self.parked[row.peer].append((row, held))
            for parcel in held:
                self._slices.hold(parcel)
        for attempt in dict.fromkeys(each.sent.header.attempt for each in standing):
            self._standing.restore(attempt, slices[attempt])
        for kept in standing:
            self._standing.stand(kept.sent, is_stored=True)
        self._slices.free(parcels)

    def _deliver(self, peer: Peer, row: Sent, slices: list[Parcel], *, is_handed_over: bool) -> None:
        assert row.closing is not None
        is_one = row.is_whole and slices
        parcels = slices if is_one else [header_parcel(row), *slices, final_parcel(row.header, row.closing, None)]
        delivery = (window := self._windows[peer]).open(row, isinstance(parcels[-1].lead, Small))
        self.complete(peer, delivery, row, None)
        for parcel in parcels:
            self.hold(parcel, {peer: delivery})
        window.restore(delivery, is_handed_over=is_handed_over)
        self._ledger.then(partial(window.release, delivery))

    def _on_refused(self, peer: Peer, delivery: Delivery, receipt: Receipt) -> None:
        row, is_cancel = delivery.row, delivery.row.state is SendState.CANCELLED
        is_repeat = receipt.status is Status.REPEAT and not is_cancel
        self.forget(peer, delivery, is_acknowledged=row.is_superseded or is_repeat, is_read=is_cancel)
        self._standing.forget(peer.name, receipt.attempt)
        if is_repeat:
            reason = "the peer has a value from an earlier process, which stands"
            self._ledger.log(f"not sending {caption(row.header.name, row.header.tag)}, to {row.peer}: {reason}")
            self._ledger.note(notes.Repeat(*row.label, attempt=receipt.attempt.hex(), reason=reason))
            if row.state is SendState.OPEN:
                self.note_incomplete(row, delivery, reason)
        elif not is_cancel:
            kind = _REFUSALS.get(receipt.status, CorruptDataError)
            self._fail(peer, delivery.row, kind(f"the peer refused the value: {as_reason(receipt.reason)}"))
            if delivery.row.state is SendState.OPEN:
                self.note_incomplete(delivery.row, delivery, "the peer refused it")

    def _fail(self, peer: Peer, row: Sent, error: FederationError) -> None:
        self._ledger.note(notes.Refusal(*row.label, reason=error.args[0]))
        self.failures.add(row.label, row.header.attempt, error._about(peer.party, row.header.name, row.header.tag))
        self._ledger.log(str(error))
