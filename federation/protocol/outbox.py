"""The values that peers have yet to acknowledge. Each slice is kept once, until its last receiver has it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

from msgspec.structs import replace

from federation.errors import CorruptDataError, DuplicateTransferError, FederationError, LimitError, UnsafePayloadError
from federation.party import Party
from federation.progress import Progress
from federation.protocol.bases import Bases
from federation.protocol.context import Context
from federation.protocol.effects import Check, Parcel
from federation.protocol.peers import Peer, Peers
from federation.protocol.rows import Label, SendState, Sent, StoredSlice
from federation.protocol.window import Delivery, SlotState
from federation.wire.frames import (
    CANCEL_POSITION,
    SUPERSEDED,
    Cancel,
    Lane,
    Receipt,
    Refusal,
    Status,
    as_reason,
    encode_frame,
)
from federation.wire.ranges import Ranges
from federation.wire.slicing import CLOSING_BYTES
from federation.wire.statement import Proof, Statement

SLICE_FRAME_BYTES = 48
_LISTED_FAILURES = 5
_REFUSALS: dict[Status, type[FederationError]] = {
    Status.DUPLICATE: DuplicateTransferError,
    Status.TOO_LARGE: LimitError,
}


def header_parcel(row: Sent) -> Parcel:
    return Parcel(0, Lane.DTYPE, len(encode_frame(row.header)), lead=row.header)


def slice_parcel(stored: StoredSlice) -> Parcel:
    return Parcel(stored.frame.position, Lane.DATA, SLICE_FRAME_BYTES + stored.length, slice=stored)


def final_parcel(row: Sent, whole: StoredSlice | None) -> Parcel:
    assert row.closing is not None
    if whole is None:
        return Parcel(row.closing.position, Lane.DATA, CLOSING_BYTES, closing=row.closing)
    size = len(encode_frame(row.header)) + SLICE_FRAME_BYTES + whole.length + CLOSING_BYTES
    return Parcel(row.closing.position, Lane.DTYPE, size, row.header, whole, row.closing)


class Outbox:
    def __init__(self, context: Context, peers: Peers, bases: Bases) -> None:
        self._context, self._peers, self._bases = context, peers, bases
        self.failures: dict[tuple[str, bytes], FederationError] = {}
        """Those that the caller has yet to hear of, by peer and attempt."""
        self._complete: dict[Label, Delivery] = {}

    def sent_under(self, label: Label) -> Sent | None:
        delivery = self._complete.get(label)
        return delivery.row if delivery else self._context.find("sent", *label)

    def adopt(self, row: Sent) -> None:
        """Count an earlier process's send as this one's, so that only one repeat of it is forgiven."""
        self._context.put(row := replace(row, run=self._context.run))
        if delivery := self._complete.get(row.label):
            delivery.row = row

    def complete(self, delivery: Delivery, row: Sent) -> Statement:
        assert row.closing is not None
        delivery.row, self._complete[row.label] = row, delivery
        delivery.statement = self._statement(row)
        return delivery.statement

    def release(self, peer: Peer, delivery: Delivery) -> None:
        """Its records are on disk, so it may be sent."""
        if peer.window.deliveries.get(delivery.row.header.attempt) is delivery:
            delivery.is_logged = True
            peer.window.offer(delivery)
            self._context.ready[peer.name] = None

    def forget(self, peer: Peer, delivery: Delivery) -> None:
        if self._complete.get(label := delivery.row.label) is delivery:
            del self._complete[label]
        self._context.drop(delivery.row)
        self.free(peer.window.drop(delivery))
        peer.on_window_changed()

    def forget_all(self, peer: Peer, reason: str) -> None:
        """Without a word to the peer."""
        for delivery in unacknowledged(peer):
            self.audit_incomplete(delivery.row, delivery.sent_bytes, reason)
            self._context.warn(
                f"not sending {delivery.row.label[1]!r}, tag {delivery.row.label[2]!r}: {reason} [{peer.name}]"
            )
        for delivery in list(peer.window.deliveries.values()):
            self.forget(peer, delivery)

    def free(self, parcels: Iterable[Parcel]) -> None:
        for parcel in parcels:
            if parcel.slice and not parcel.holders:
                if parcel.is_recorded:
                    self._context.drop(parcel.slice)
                if not (parcel.slice.is_inline or self._bases.keep(parcel.slice)):
                    self._context.pending.removals.append(parcel.slice)

    def cancel(self, peer: Peer, row: Sent, reason: str = "") -> None:
        """Give up an attempt. The notice is repaired like any parcel, so the peer is sure to get it."""
        header = row.header
        if earlier := peer.window.deliveries.get(header.attempt):
            self.forget(peer, earlier)
        self._context.put(row := replace(row, state=SendState.CANCELLED, reason=as_reason(reason)))
        frame = Cancel(
            header.attempt, CANCEL_POSITION, header.name, header.tag, row.reason, header.serial * row.is_superseded
        )
        peer.window.open(delivery := Delivery(row, is_small=True))
        if row.is_superseded:  # It counts as sent, so that a resumed job does not send it after the newer one.
            self._complete[row.label] = delivery
        peer.window.add(delivery, Parcel(CANCEL_POSITION, Lane.DTYPE, len(encode_frame(frame)), lead=frame))
        self._context.then(partial(self.release, peer, delivery))

    def give_up(self, peer: Peer, delivery: Delivery, error: FederationError) -> None:
        """Both sides learn of it by an error."""
        self._fail(peer, delivery.row, error)
        self.audit_incomplete(delivery.row, delivery.sent_bytes, error.args[0])
        self.cancel(peer, delivery.row, error.args[0])

    def supersede(self, peer: Peer, name: str, tag: str, serial: int) -> None:
        """Withdraw the earlier values of that name. Nothing has failed, so only the receiver's `get` is told."""
        reason = f"{SUPERSEDED} by tag {tag!r:.80}"
        for delivery in peer.window.values_named(name):
            if delivery.row.header.serial < serial:  # Another thread's later send may have been made sooner.
                self.audit_incomplete(delivery.row, delivery.sent_bytes, reason)
                self.cancel(peer, delivery.row, reason)

    def audit_incomplete(self, row: Sent, size: int | None, reason: str) -> None:
        header = row.header
        what = {"name": header.name, "tag": header.tag, "attempt": header.attempt.hex()}
        self._context.audit("incomplete", peer=row.peer, sender=self._context.me, **what, size=size, reason=reason)

    def on_receipt(self, peer: Peer, receipt: Receipt, batch: Proof | None) -> Check | None:
        """A receipt for a whole value counts only once its signature is checked."""
        if receipt.answers:
            peer.on_query_answered()
        window = peer.window
        if (delivery := window.deliveries.get(receipt.attempt)) is None:
            return None
        peer.has_no_room, was_held = receipt.status is Status.NO_ROOM, delivery.is_held
        if receipt.status is Status.COMPLETE and delivery.row.closing:
            if not delivery.is_small:
                window.note_crossing(list(delivery.slots.values()), receipt, self._context.now)
            if was_held:
                peer.ask_again_soon()
            proof = Proof(receipt.signature) if receipt.signature or not batch else batch
            return Check(receipt.attempt, "received", delivery.statement or self._statement(delivery.row), proof)
        if receipt.status.settled:
            self._on_refused(peer, delivery, receipt)
        elif window.is_beyond_repair(delivery, receipt):
            reason = "the receiver lost staged slices that it had acknowledged; send the value again"
            self.give_up(peer, delivery, CorruptDataError(reason))
        else:
            self.free(window.acknowledge(delivery, receipt, self._context.now))
            peer.on_window_changed()
            if was_held != delivery.is_held:
                peer.ask_again_soon()
        return None

    def on_checked(self, peer: Peer, check: Check) -> None:
        context = self._context
        if (delivery := peer.window.deliveries.get(check.attempt)) is None:
            return
        self.forget(peer, delivery)
        if check.problem:
            return self._fail(peer, delivery.row, CorruptDataError(check.problem))
        seconds = None if delivery.began is None else round(context.now - delivery.began, 6)
        facts = {"transfer": check.statement, "proof": check.proof, "seconds": seconds, "resent": delivery.resent}
        context.audit("receipt", peer=peer.name, **facts)
        context.put(replace(delivery.row, state=SendState.ACKNOWLEDGED))
        self._bases.on_acknowledged(peer, check.attempt)
        if delivery.row.state is SendState.CANCELLED:  # The value got there before its cancellation.
            self.failures.pop((peer.name, check.attempt), None)

    def on_refusal(self, peer: Peer, refusal: Refusal) -> None:
        row = self.sent_under((peer.name, refusal.name, refusal.tag))
        if row and row.header.attempt == refusal.attempt:
            self._fail(peer, row, UnsafePayloadError(f"the peer refused the value: {as_reason(refusal.reason)}"))

    def on_unreadable(self, peer: Peer, parcel: Parcel, error: FederationError) -> None:
        """A parcel that was taken for this peer did not go."""
        assert parcel.slice is not None
        attempt = parcel.slice.frame.attempt
        if not isinstance(error, CorruptDataError):
            if delivery := peer.window.deliveries.get(attempt):
                self._context.note_disk_fault("outbox", error)
                peer.window.take_back(delivery, parcel)
                peer.on_window_changed()
            return
        for each in self._peers:
            if (delivery := each.window.deliveries.get(attempt)) and parcel.position in delivery.slots:
                problem = f"the sender's own copy was lost, so the value must be sent again: {error}"
                self.give_up(each, delivery, CorruptDataError(problem))

    def take_failure(self, parties: Sequence[Party] | None, undelivered_only: bool) -> FederationError | None:
        """Each is given once. A value refused as unsafe was delivered, and can yet be fetched."""
        for key, error in self.failures.items():
            is_spared = undelivered_only and isinstance(error, UnsafePayloadError)
            if not is_spared and (parties is None or error.peer in parties):
                return self.failures.pop(key)
        return None

    def describe(self, peer: Peer) -> list[str]:
        facts = ["has no room in its staging for what we send"] if peer.has_no_room else []
        errors = [str(error) for (name, _), error in self.failures.items() if name == peer.name]
        return facts + errors[:_LISTED_FAILURES]

    def restore(self, rows: list[Sent], slices: list[StoredSlice], *, is_handed_over: bool) -> None:
        """Take over from an earlier process: finish its complete sends, and withdraw the others."""
        stored: defaultdict[bytes, list[StoredSlice]] = defaultdict(list)
        for each in slices:
            stored[each.frame.attempt].append(each)
        parcels: dict[bytes, list[Parcel]] = {}
        for row in rows:
            attempt = row.header.attempt
            if row.state is SendState.COMPLETE and attempt not in parcels:
                parcels[attempt] = _parcels_of(row, stored.pop(attempt, []))
            # The sends to a party that is no longer listed stay on disk.
            if peer := self._peers.by_name.get(row.peer):
                self._restore(peer, row, parcels.get(attempt, []), is_handed_over)
            elif row.state is SendState.COMPLETE:
                for parcel in parcels[attempt]:
                    parcel.holders += 1
        for orphan in chain.from_iterable(stored.values()):
            self._context.drop(orphan)
            self.free([slice_parcel(orphan)])

    def _restore(self, peer: Peer, row: Sent, parcels: list[Parcel], is_handed_over: bool) -> None:
        if row.state is not SendState.COMPLETE:
            if row.state is SendState.OPEN:
                self.audit_incomplete(row, None, "the process that was sending it ended")
            return self.cancel(peer, row, row.reason)
        assert row.closing is not None
        is_small = bool(parcels[-1].slice and parcels[-1].slice.is_inline)
        delivery = Delivery(row, is_small, is_logged=True, is_held=True, is_handed_over=is_handed_over)
        self.complete(delivery, row)
        peer.window.open(delivery)
        for parcel in parcels:
            peer.window.add(delivery, parcel)
        if not parcels[-1].slice:
            delivery.freed = Ranges()
            for position in range(1, row.closing.position):
                if position not in delivery.slots:
                    delivery.freed.add(position)

    def _on_refused(self, peer: Peer, delivery: Delivery, receipt: Receipt) -> None:
        self.forget(peer, delivery)
        if delivery.row.is_superseded:
            self._context.put(replace(delivery.row, state=SendState.ACKNOWLEDGED))
        elif delivery.row.state is not SendState.CANCELLED:
            kind = _REFUSALS.get(receipt.status, CorruptDataError)
            error = kind(f"the peer refused the value: {as_reason(receipt.reason)}")
            self._fail(peer, delivery.row, error)
            if delivery.row.state is SendState.OPEN:
                self.audit_incomplete(delivery.row, delivery.sent_bytes, "the peer refused it")

    def _fail(self, peer: Peer, row: Sent, error: FederationError) -> None:
        name, tag = row.header.name, row.header.tag
        self._context.audit("refusal", peer=peer.name, name=name, tag=tag, reason=error.args[0])
        self.failures[peer.name, row.header.attempt] = error._about(peer.party, name, tag)
        self._context.warn(str(error))

    def _statement(self, row: Sent) -> Statement:
        assert row.closing is not None
        return Statement.of(self._context.config.session, self._context.me, row.peer, row.header, row.closing)


def _parcels_of(row: Sent, slices: list[StoredSlice]) -> list[Parcel]:
    if row.is_whole and slices:
        parcels = [final_parcel(row, slices[0])]
    else:
        parcels = [header_parcel(row), *map(slice_parcel, slices), final_parcel(row, None)]
    for parcel in parcels:
        parcel.is_recorded = True
    return parcels


def unacknowledged(peer: Peer) -> list[Delivery]:
    """Finished sends, oldest first. Those still being made, or cancelled, are nobody's to wait for."""
    return [each for each in peer.window.deliveries.values() if each.row.state is SendState.COMPLETE]


def progress_of(peer: Peer, delivery: Delivery) -> Progress:
    header, closing = delivery.row.header, delivery.row.closing
    assert closing is not None
    slices = max(1, closing.position - 1)
    missing = sum(bool(slot.parcel.slice) and slot.state is not SlotState.STAGED for slot in delivery.slots.values())
    return Progress(
        peer.party, header.name, header.tag, closing.size * (slices - (missing or 1)) // slices, closing.size
    )
