"""Fills the message whose turn it is."""

from collections.abc import Sequence

from msgspec.structs import replace

from federation.config import Config
from federation.protocol.effects import Parcel, Patching, Publish
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.send.bases import Bases
from federation.protocol.send.pacing import FAST_BYTES_PER_SECOND
from federation.protocol.send.scheduler import Scheduler
from federation.protocol.send.slots import Delivery, Slot
from federation.protocol.send.window import Windows
from federation.wire.envelope import OVERHEAD_BYTES, message_capacity
from federation.wire.frames import Feature, Frame, Lane
from federation.wire.notices import Notice
from federation.wire.statement import MAX_BATCH_CLAIMS

SMALL_MESSAGE_BYTES = 128 << 10
"""Small values and control frames are packed up to this, which a backend can take without blocking."""
_SIGNATURE_FRAME_BYTES = 32
"""How much more a message's signature can take than its parcels and receipts have allowed for."""
_LEAST_SLICE_BYTES = 2048
"""A smaller payload is not worth sharing or patching."""


class Messages:
    def __init__(
        self, config: Config, peers: Peers, broker: Broker, scheduler: Scheduler, windows: Windows, bases: Bases
    ) -> None:
        self._peers, self._broker, self._scheduler, self._windows, self._bases = (
            peers,
            broker,
            scheduler,
            windows,
            bases,
        )
        self._capacity, self._compresses = message_capacity(config.max_message_size), config.compress
        self._small_capacity = min(self._capacity, SMALL_MESSAGE_BYTES - OVERHEAD_BYTES)

    def next(self, small_only: bool) -> Publish | None:
        """With `small_only`, none that takes time to read and seal."""
        has_room = self._broker.pace.has_room()
        while turn := self._scheduler.next_turn(has_room=has_room, small_only=small_only):
            peer, is_small = self._peers.by_name[turn[0]], turn[1]
            if is_small is None:
                message = self._control(peer, has_room and self._scheduler.has_read_again())
            elif is_small:
                message = self._small(peer, (), self._small_capacity)
            else:
                message = self._large(peer)
                self._windows[peer].hurry()
            if message:
                return message
        return None

    def on_packed(self, group: Sequence[Publish], slice_bytes: int, message_sizes: list[int]) -> None:
        for size in message_sizes:
            self._broker.on_handed(size)
        for publish in group:
            ((parcel, _),) = publish.parcels
            assert parcel.slice is not None
            window = self._windows[self._peers[publish.receiver]]
            window.on_shortened(parcel.slice, slice_bytes, is_copy=publish is not group[0])

    def _control(self, peer: Peer, with_parcels: bool) -> Publish | None:
        if isinstance(taken := self._scheduler.take_control(peer.name, self._small_capacity), Notice):
            self._broker.on_handed(0)
            return Publish(peer.party, Lane.CONTROL, peer.must_keep, notice=taken)
        lane, frames, room = taken
        if lane is Lane.CONTROL:
            return self._small(peer, frames, room, is_urgent=True, with_parcels=with_parcels)
        self._broker.on_handed(self._small_capacity - room)
        return Publish(peer.party, lane, peer.must_keep, frames)

    def _small(
        self, peer: Peer, control: Sequence[Frame], room: int, *, is_urgent: bool = False, with_parcels: bool = True
    ) -> Publish | None:
        window, keep, room = self._windows[peer], self._must_keep(peer), room - _SIGNATURE_FRAME_BYTES
        parcels = window.take_small(room, MAX_BATCH_CLAIMS, keep=keep, is_first=not control) if with_parcels else []
        for parcel, _ in parcels:
            room -= parcel.size
        most = MAX_BATCH_CLAIMS - len(parcels)
        receipts, room = self._scheduler.take_receipts(peer.name, room, most, is_urgent=is_urgent)
        if not (control or parcels or receipts):
            return None
        self._broker.on_handed(self._small_capacity - room)
        return Publish(peer.party, Lane.CONTROL, keep if parcels else peer.must_keep, control, parcels, receipts)

    def _large(self, peer: Peer) -> Publish | None:
        window, keep = self._windows[peer], self._must_keep(peer)
        if (found := window.take_large(keep=keep)) is None:
            return None
        if not keep and (message := self._cheaper(peer, *found)):
            return message
        delivery, parcels = found[0], [first := found[1].parcel]
        room = self._capacity - first.size
        while first.lane is Lane.DATA and (more := window.take_more(delivery, room, keep=keep)):
            parcels.append(more)
            room -= more.size
        self._broker.on_handed(self._capacity - room)
        return _message(peer, delivery, parcels, keep=keep)

    def _cheaper(self, peer: Peer, delivery: Delivery, slot: Slot) -> Publish | None:
        """One that is shared or patched, if it can be. A repeat depends on neither, in case they were the trouble."""
        parcel, group = slot.parcel, {peer: delivery}
        if not (parcel.slice and parcel.slice.length >= _LEAST_SLICE_BYTES and parcel.size <= self._capacity):
            return None
        if self._broker.can_share and not slot.is_repeat and peer.features & Feature.SHARED:
            attempt = parcel.slice.frame.attempt
            for other, window in self._windows.items():
                is_willing = attempt in window.deliveries and other.features & Feature.SHARED
                if is_willing and not self._must_keep(other) and (own := window.take_shared(attempt, parcel)):
                    group[other] = own
                    window.hurry()
        patching = self._patching(list(group), None if slot.is_repeat else delivery.row.header.name)
        if len(group) == 1 and not patching:
            return None
        first, *followers = (_message(each, own, [parcel], keep=False) for each, own in group.items())
        return replace(first, patching=patching, followers=followers)

    def _patching(self, peers: list[Peer], name: str | None) -> Patching | None:
        """The fastest of the peers decides, so that a slow one does not cost it time."""
        speeds = [self._windows[peer].speed for peer in peers]
        rate = max(filter(None, (speed.limit() for speed in speeds)), default=FAST_BYTES_PER_SECOND)
        if rate >= FAST_BYTES_PER_SECOND or not self._compresses:
            return None
        if not (all(peer.features & Feature.PATCH for peer in peers) and all(each.may_be_slow() for each in speeds)):
            return None
        return Patching(rate, [] if name is None else self._bases.held_by(peers, name), name)

    def _must_keep(self, peer: Peer) -> bool:
        """While both of us are there to repair a loss, the broker need not store what the outbox does."""
        return peer.must_keep or not peer.is_online() or self._windows[peer].is_handing_over


def _message(peer: Peer, delivery: Delivery, parcels: list[Parcel], *, keep: bool) -> Publish:
    signed = [(parcel, delivery.statement if parcel.closing else None) for parcel in parcels]
    return Publish(peer.party, parcels[0].lane, keep, parcels=signed)
