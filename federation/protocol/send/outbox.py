"""The values that peers have yet to acknowledge. Each slice is kept once, until its last receiver has it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain

from msgspec.structs import replace

from federation.config import Config
from federation.errors import CorruptDataError, DuplicateTransferError, FederationError, LimitError, UnsafePayloadError
from federation.protocol import notes
from federation.protocol.clock import Clock
from federation.protocol.effects import Check, Ending, Parcel
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Peer
from federation.protocol.rows import SENT, Label, SendState, Sent, StoredSlice
from federation.protocol.send.bases import Bases
from federation.protocol.send.failures import Failures
from federation.protocol.send.window import Delivery, Windows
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
_HEADER_FRAME_BYTES = 64
_REFUSALS: dict[Status, type[FederationError]] = {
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
    lead = Small(header, whole.frame.stride, closing.size, closing.rows, closing.digest) if whole.is_inline else header
    return Parcel(closing.position, Lane.CONTROL, size, lead, whole, closing)


class Outbox:
    def __init__(self, config: Config, clock: Clock, ledger: Ledger, windows: Windows, bases: Bases) -> None:
        self._session, self._me = config.session, str(config.party)
        self._clock, self._ledger, self._windows, self._bases = clock, ledger, windows, bases
        self.failures = Failures()
        self.is_handed_over = False
        """Whether the broker has confirmed all of it, as we leave."""
        self._complete: dict[Label, Delivery] = {}
        self._holders: dict[Parcel, int] = {}
        """For each slice, how many receivers still need it."""
        self._recorded: set[Parcel] = set()
        """The slices that have a row in the journal."""

    def sent_under(self, label: Label) -> Sent | None:
        delivery = self._complete.get(label)
        return delivery.row if delivery else self._ledger.find(SENT, label)

    def is_acknowledged(self, label: Label) -> bool:
        row = self.sent_under(label)
        return row is not None and row.state is SendState.ACKNOWLEDGED

    def is_settled(self) -> bool:
        return not any(window.unacknowledged() for window in self._windows.values())

    def describe(self, peer: Peer) -> list[str]:
        facts = ["has no room in its staging for what we send"] if self._windows[peer].has_no_room else []
        return (
            facts + [str(error) for (name, _), error in self.failures.items() if name == peer.name][:_LISTED_FAILURES]
        )

    def adopt(self, peer: Peer, row: Sent) -> None:
        """Count an earlier process's send as this one's, so that only one repeat of it is forgiven."""
        if delivery := self._complete.get(row.label):
            self._windows[peer].adopt(delivery, self._ledger.run)
            self._ledger.put(delivery.row)
        else:
            self._ledger.finish(replace(row, run=self._ledger.run))

    def complete(self, peer: Peer, delivery: Delivery, row: Sent, began: float | None) -> Statement:
        assert row.closing is not None
        statement = Statement.of(self._session, self._me, row.peer, row.header, row.closing)
        self._windows[peer].complete(delivery, row, statement, began)
        self._complete[row.label] = delivery
        return statement

    def add_small(
        self, ending: Ending, stored: StoredSlice, body: bytes, peers: list[Peer], began: float
    ) -> dict[Peer, Delivery]:
        """A value that is one parcel, with its records. It has no file, and is nobody's base."""
        ledger, header, closing, deliveries = self._ledger, ending.header, ending.closing, {}
        parcel, seconds = final_parcel(header, closing, stored), self._clock.now - began
        for peer in peers:
            statement = Statement.of(self._session, self._me, peer.name, header, closing)
            ledger.put(row := Sent(peer.name, header, SendState.COMPLETE, ledger.run, ending.stride, closing, True))
            ledger.note(notes.Send(peer.name, statement, seconds, **ending.summary))
            deliveries[peer] = self._complete[row.label] = self._windows[peer].add_small(row, statement, began, parcel)
        ledger.put(stored, body)
        self._holders[parcel] = len(peers)
        self._recorded.add(parcel)
        return deliveries

    def hold(self, parcel: Parcel, deliveries: Mapping[Peer, Delivery], published_to: Sequence[Peer] = ()) -> None:
        for peer, delivery in deliveries.items():
            self._windows[peer].add(delivery, parcel, is_published=peer in published_to)
        if parcel.slice and deliveries:
            self._holders[parcel] = self._holders.get(parcel, 0) + len(deliveries)
        elif parcel.slice:
            self._free([parcel])

    def record(self, parcels: Iterable[Parcel]) -> None:
        """Of a finished value, the slices that are still needed."""
        for parcel in parcels:
            if parcel.slice and parcel in self._holders:
                self._ledger.put(parcel.slice)
                self._recorded.add(parcel)

    def forget(self, peer: Peer, delivery: Delivery, *, is_acknowledged: bool = False) -> None:
        """With `is_acknowledged`, it goes on counting as sent."""
        if self._complete.get((row := delivery.row).label) is delivery:
            del self._complete[row.label]
        if is_acknowledged:
            self._ledger.finish(replace(row, state=SendState.ACKNOWLEDGED))
        else:
            self._ledger.drop(row)
        self._free(self._windows[peer].drop(delivery))

    def forget_all(self, peer: Peer, reason: str) -> None:
        """Without a word to the peer."""
        for delivery in self._windows[peer].unacknowledged():
            _, name, tag = delivery.row.label
            self.note_incomplete(delivery.row, delivery.sent_bytes, reason)
            self._ledger.log(f"not sending {name!r}, tag {tag!r}: {reason} [{peer.name}]")
        for delivery in list(self._windows[peer].deliveries.values()):
            self.forget(peer, delivery)

    def cancel(self, peer: Peer, row: Sent, reason: str = "") -> None:
        """Give up an attempt. The notice is repaired like any parcel, so the peer is sure to get it."""
        window, header = self._windows[peer], row.header
        if earlier := window.deliveries.get(header.attempt):
            self.forget(peer, earlier)
        self._ledger.put(row := replace(row, state=SendState.CANCELLED, reason=as_reason(reason)))
        serial = header.serial * row.is_superseded
        frame = Cancel(header.attempt, CANCEL_POSITION, header.name, header.tag, row.reason, serial)
        delivery = window.open(row, True)
        if row.is_superseded:  # It counts as sent, so that a resumed job does not send it after the newer one.
            self._complete[row.label] = delivery
        window.add(delivery, Parcel(CANCEL_POSITION, Lane.CONTROL, len(encode_frame(frame)), lead=frame))
        self._ledger.then(partial(window.release, delivery))

    def give_up(self, peer: Peer, delivery: Delivery, error: FederationError) -> None:
        """Both sides learn of it by an error."""
        self._fail(peer, delivery.row, error)
        self.note_incomplete(delivery.row, delivery.sent_bytes, error.args[0])
        self.cancel(peer, delivery.row, error.args[0])

    def supersede(self, peer: Peer, name: str, tag: str, serial: int) -> None:
        """Withdraw the earlier values of that name. Nothing has failed, so only the receiver's `get` is told."""
        reason = f"it was superseded by tag {tag!r:.80}"
        for delivery in self._windows[peer].values_named(name):
            if delivery.row.header.serial < serial:  # Another thread's later send may have been made sooner.
                self.note_incomplete(delivery.row, delivery.sent_bytes, reason)
                self.cancel(peer, replace(delivery.row, is_superseded=True), reason)

    def note_incomplete(self, row: Sent, size: int | None, reason: str) -> None:
        attempt = row.header.attempt.hex()
        self._ledger.note(notes.Incomplete(*row.label, sender=self._me, attempt=attempt, size=size, reason=reason))

    def on_handed_over(self) -> None:
        behind = [peer for peer, each in self._windows.items() if any(not one.is_handed_over for one in each.unsent())]
        for peer in behind:
            self._ledger.log(f"what {peer.name} is owed beyond its window stays in state_dir until we next connect")
        self.is_handed_over = not behind

    def on_reconnected(self, peer: Peer) -> None:
        peer.on_reconnected()
        self._windows[peer].on_reconnected()

    def on_receipt(self, peer: Peer, receipt: Receipt, proof: Proof) -> Check | None:
        """A receipt for a whole value counts only once its signature is checked."""
        window = self._windows[peer]
        if (delivery := window.on_receipt(receipt)) is None:
            return None
        if receipt.status is Status.COMPLETE and (closing := (row := delivery.row).closing):
            statement = delivery.statement or Statement.of(self._session, self._me, row.peer, row.header, closing)
            return Check(
                receipt.attempt, "received", statement, Proof(receipt.signature) if receipt.signature else proof
            )
        if receipt.status.settled:
            self._on_refused(peer, delivery, receipt)
        elif window.is_beyond_repair(delivery, receipt):
            reason = "the receiver lost staged slices that it had acknowledged; send the value again"
            self.give_up(peer, delivery, CorruptDataError(reason))
        else:
            self._free(window.acknowledge(delivery, receipt))
        return None

    def on_checked(self, peer: Peer, check: Check, problem: str | None) -> None:
        if (delivery := self._windows[peer].deliveries.get(check.attempt)) is None:
            return
        self.forget(peer, delivery, is_acknowledged=not problem)
        if problem:
            return self._fail(peer, delivery.row, CorruptDataError(problem))
        seconds = None if delivery.began is None else self._clock.now - delivery.began
        proof = check.proof.signature or None, check.proof.batch or None
        self._ledger.note(notes.Receipt(peer.name, check.statement, seconds, *proof, delivery.resent))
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

    def restore(
        self, rows: list[Sent], slices: list[StoredSlice], peers: Mapping[str, Peer], *, is_handed_over: bool
    ) -> None:
        """Take over from an earlier process: finish its complete sends, and withdraw the others."""
        stored: defaultdict[bytes, list[StoredSlice]] = defaultdict(list)
        for each in slices:
            stored[each.frame.attempt].append(each)
        parcels: dict[bytes, list[Parcel]] = {}
        for row in rows:
            attempt, peer = row.header.attempt, peers.get(row.peer)
            if row.state is not SendState.COMPLETE:
                if peer and row.state is SendState.OPEN:
                    self.note_incomplete(row, None, "the process that was sending it ended")
                if peer:
                    self.cancel(peer, row, row.reason)
                continue
            if attempt not in parcels:
                parcels[attempt] = _parcels_of(row, stored.pop(attempt, []))
                self._recorded.update(each for each in parcels[attempt] if each.slice)
            if peer is None:  # The sends to a party that is no longer listed stay on disk.
                self._holders |= {each: self._holders.get(each, 0) + 1 for each in parcels[attempt] if each.slice}
                continue
            delivery = self._windows[peer].open(row, isinstance(parcels[attempt][-1].lead, Small))
            self.complete(peer, delivery, row, None)
            for parcel in parcels[attempt]:
                self.hold(parcel, {peer: delivery})
            self._windows[peer].restore(delivery, is_handed_over=is_handed_over)
        orphans = list(map(slice_parcel, chain.from_iterable(stored.values())))
        self._recorded.update(orphans)
        self._free(orphans)

    def _free(self, parcels: Iterable[Parcel]) -> None:
        """One receiver no longer needs them."""
        for parcel in parcels:
            if holders := self._holders.pop(parcel, 1) - 1:
                self._holders[parcel] = holders
            elif parcel.slice:
                if parcel in self._recorded:
                    self._recorded.remove(parcel)
                    self._ledger.drop(parcel.slice)
                if not (parcel.slice.is_inline or self._bases.keep(parcel.slice)):
                    self._ledger.remove_file(parcel.slice)

    def _on_refused(self, peer: Peer, delivery: Delivery, receipt: Receipt) -> None:
        self.forget(peer, delivery, is_acknowledged=delivery.row.is_superseded)
        if delivery.row.state is not SendState.CANCELLED:
            kind = _REFUSALS.get(receipt.status, CorruptDataError)
            self._fail(peer, delivery.row, kind(f"the peer refused the value: {as_reason(receipt.reason)}"))
            if delivery.row.state is SendState.OPEN:
                self.note_incomplete(delivery.row, delivery.sent_bytes, "the peer refused it")

    def _fail(self, peer: Peer, row: Sent, error: FederationError) -> None:
        self._ledger.note(notes.Refusal(*row.label, reason=error.args[0]))
        self.failures.add(peer.name, row.header.attempt, error._about(peer.party, row.header.name, row.header.tag))
        self._ledger.log(str(error))


def _parcels_of(row: Sent, slices: list[StoredSlice]) -> list[Parcel]:
    assert row.closing is not None
    if row.is_whole and slices:
        return [final_parcel(row.header, row.closing, slices[0])]
    return [header_parcel(row), *map(slice_parcel, slices), final_parcel(row.header, row.closing, None)]
