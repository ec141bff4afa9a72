"""Chooses the next message. Control frames go first, and then the peers take turns, a message each."""

from federation.protocol.bases import Bases
from federation.protocol.broker import Broker
from federation.protocol.context import GRACE_SECONDS, NEVER, Context
from federation.protocol.effects import Parcel, Patching, Publish
from federation.protocol.pacing import FAST_BYTES_PER_SECOND
from federation.protocol.peers import Peer, Peers
from federation.protocol.window import Delivery
from federation.wire.envelope import OVERHEAD_BYTES, message_capacity
from federation.wire.frames import Feature, Frame, Lane, Receipt, encode_frame
from federation.wire.statement import MAX_BATCH_CLAIMS, Statement

SMALL_MESSAGE_BYTES = 128 << 10
"""Small values and control frames are packed up to this, which a backend can take without blocking."""
_RECEIPT_BYTES, _RANGE_BYTES = 160, 12
_SIGNATURE_FRAME_BYTES = 32
"""How much more a shared signature can take than those that it replaces."""
_REREAD_SECONDS = 0.2
_LEAST_SLICE_BYTES = 2048
"""A smaller payload is not worth sharing or patching."""


class Scheduler:
    def __init__(self, context: Context, peers: Peers, broker: Broker, bases: Bases) -> None:
        self._context, self._peers, self._broker, self._bases = context, peers, broker, bases
        self._capacity = message_capacity(context.config.max_message_size)
        self._small_capacity = min(self._capacity, SMALL_MESSAGE_BYTES - OVERHEAD_BYTES)
        self._had_small_turn: set[str] = set()
        self._paused_until = NEVER

    def pause(self) -> None:
        """Reading the outbox fails."""
        self._paused_until = self._context.now + _REREAD_SECONDS

    def has_read_again(self) -> bool:
        return self._context.now > self._paused_until + GRACE_SECONDS

    def next_message(self, *, small_only: bool = False) -> Publish | None:
        """With `small_only`, none that takes time to read and seal."""
        context = self._context
        while True:
            if context.urgent:
                message = self._serve_urgent(self._peers.by_name[next(iter(context.urgent))])
            elif context.ready and self._may_send_parcels():
                peer = self._peers.by_name[next(iter(context.ready))]
                small, large = peer.window.next_small(), peer.window.next_large()
                if (small_only and large and not small) or (
                    small and not large and context.now < context.batching_until
                ):
                    return None
                message = self._serve_ready(peer, small, None if small_only else large)
            else:
                return None
            if message:
                return message

    def due_at(self) -> float:
        """When there may be a message, other than by the broker's confirms."""
        context = self._context
        if context.urgent:
            return NEVER
        return max(context.batching_until, self._paused_until) if context.ready else float("inf")

    def _may_send_parcels(self) -> bool:
        return self._broker.pace.has_room() and self._context.now >= self._paused_until

    def _serve_urgent(self, peer: Peer) -> Publish | None:
        del self._context.urgent[peer.name]
        if peer.notice:
            message: Publish | None = self._message(peer, Lane.DTYPE, 0, [], [], [])._replace(notice=peer.notice)
            peer.notice = None
        else:
            message = self._control_message(peer)
        if any(peer.control.values()) or (message and peer.receipts):
            self._context.urgent[peer.name] = None
        return message

    def _serve_ready(self, peer: Peer, small: Delivery | None, large: Delivery | None) -> Publish | None:
        del self._context.ready[peer.name]
        message: Publish | None = None
        if large and (not small or peer.name in self._had_small_turn):
            self._had_small_turn.discard(peer.name)
            message = self._large_message(peer, large)
        elif small:
            self._had_small_turn.add(peer.name)
            message = self._small_message(peer, [], self._small_capacity, peer.has_ripe_receipts())
        else:
            peer.hurry()
        if message and (peer.window.next_small() or peer.window.next_large()):
            self._context.ready[peer.name] = None
        return message

    def _control_message(self, peer: Peer) -> Publish | None:
        lane = next((lane for lane, frames in peer.control.items() if frames), Lane.DTYPE)
        queue, room, frames = peer.control[lane], self._small_capacity, list[Frame]()
        while queue and ((size := len(encode_frame(queue[0]))) <= room or not frames):
            frames.append(queue.popleft())
            room -= size
        if lane is Lane.DTYPE:
            return self._small_message(peer, frames, room, True)
        return self._message(peer, lane, self._small_capacity - room, frames, [], [])

    def _small_message(self, peer: Peer, control: list[Frame], room: int, has_receipts: bool) -> Publish | None:
        window = peer.window
        receipts: list[tuple[Receipt, Statement | None]] = []
        parcels: list[tuple[Parcel, Statement | None]] = []
        room -= _SIGNATURE_FRAME_BYTES
        while self._may_send_parcels() and len(parcels) < MAX_BATCH_CLAIMS and (delivery := window.next_small()):
            if (parcel := self._take(peer, delivery, room if control or parcels else None)) is None:
                break
            parcels.append((parcel, delivery.statement))
            room -= parcel.size
        while has_receipts and peer.receipts and len(parcels) + len(receipts) < MAX_BATCH_CLAIMS:
            if (size := _size_of(next(iter(peer.receipts.values()))[0])) > room:
                break
            receipts.append(peer.receipts.popitem(last=False)[1])
            room -= size
        if not (control or parcels or receipts):
            return None
        return self._message(peer, Lane.DTYPE, self._small_capacity - room, control, parcels, receipts)

    def _large_message(self, peer: Peer, delivery: Delivery) -> Publish:
        first = self._take(peer, delivery, None)
        assert first is not None
        if message := self._cheaper_message(peer, delivery, first):
            peer.window.pass_turn()
            return message
        parcels, room = [first], self._capacity - first.size
        while (
            first.lane is Lane.DATA
            and peer.window.may_continue(delivery)
            and (more := self._take(peer, delivery, room))
        ):
            parcels.append(more)
            room -= more.size
        if first.position:
            peer.window.pass_turn()
        signed = [(parcel, delivery.statement if parcel.closing else None) for parcel in parcels]
        return self._message(peer, first.lane, self._capacity - room, [], signed, [])

    def _cheaper_message(self, peer: Peer, delivery: Delivery, parcel: Parcel) -> Publish | None:
        """One that is shared or patched, if it can be. A repeat depends on neither, in case they were the trouble."""
        if not (parcel.slice and parcel.slice.length >= _LEAST_SLICE_BYTES and parcel.size <= self._capacity):
            return None
        is_repeat, group = delivery.slots[parcel.position].is_repeat, {peer: delivery}
        if parcel.holders > 1 and self._broker.can_share and not is_repeat and _takes(peer, Feature.SHARED):
            for other in self._peers:
                found = other.window.slot_to_share(parcel.slice.frame.attempt, parcel)
                if found and _takes(other, Feature.SHARED):
                    other.window.send(*found, self._context.now, keep=False)
                    group[other] = found[0]
        patching = self._patching(list(group), None if is_repeat else delivery.row.header.name)
        if len(group) == 1 and not patching:
            return None
        first, *followers = (
            self._message(each, parcel.lane, None, [], [(parcel, own.statement if parcel.closing else None)], [])
            for each, own in group.items()
        )
        return first._replace(patching=patching, followers=followers)

    def _patching(self, peers: list[Peer], name: str | None) -> Patching | None:
        """The fastest of the peers decides, so that a slow one does not cost it time."""
        rate = max(filter(None, (peer.window.speed.limit() for peer in peers)), default=FAST_BYTES_PER_SECOND)
        if rate >= FAST_BYTES_PER_SECOND or not self._context.config.compress:
            return None
        if not all(_takes(peer, Feature.PATCH) and peer.window.speed.may_be_slow() for peer in peers):
            return None
        return Patching(rate, [] if name is None else self._bases.held_by(peers, name))

    def _take(self, peer: Peer, delivery: Delivery, room: int | None) -> Parcel | None:
        """The delivery's next parcel, if it fits. The first of a message always does."""
        slot = delivery.next_slot()
        if slot is None or (room is not None and slot.parcel.size > room):
            return None
        peer.window.send(delivery, slot, self._context.now, keep=peer.must_keep or not _can_repair(peer))
        return slot.parcel

    def _message(
        self,
        peer: Peer,
        lane: Lane,
        size: int | None,
        control: list[Frame],
        parcels: list[tuple[Parcel, Statement | None]],
        receipts: list[tuple[Receipt, Statement | None]],
    ) -> Publish:
        """`size` is None if only the driver can tell."""
        if size is not None:
            self._broker.on_handed(size)
        can_repair = _can_repair(peer)
        if parcels:
            peer.hurry()
        keep = peer.must_keep or (bool(parcels) and not can_repair)
        # What waits in the broker may be read by any release, and a fragment that is lost needs us there.
        return Publish(
            peer.party, lane, keep, peer.features if can_repair else 0, peer.stats, control, parcels, receipts
        )


def _can_repair(peer: Peer) -> bool:
    """While both of us are there to repair a loss, the broker need not store what the outbox does."""
    return peer.is_online() and not peer.window.is_handing_over


def _takes(peer: Peer, feature: Feature) -> bool:
    return bool(peer.features & feature) and _can_repair(peer) and not peer.must_keep


def _size_of(receipt: Receipt) -> int:
    return _RECEIPT_BYTES + _RANGE_BYTES * len(receipt.staged) + len(receipt.reason.encode())
