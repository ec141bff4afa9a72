"""What one peer has yet to acknowledge, and which of it to send, or send again.

No timer declares a parcel lost, since no timer fits both a fast link and a paused reader. Instead a `Query`
follows the parcels down their lane. When its answer comes, whatever was sent before it and is not in the
receipt was lost. So a slow peer is never sent anything twice, and the broker holds at most one window. That includes
the parcels of a withdrawn value, which count until a query behind them is answered.

Small values go in order. Of the large ones, the oldest takes turns with the shortest.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from copy import copy
from heapq import heappush
from itertools import chain, islice

from msgspec.structs import replace

from federation.protocol.clock import NEVER, Clock
from federation.protocol.effects import Parcel
from federation.protocol.listeners import Listeners
from federation.protocol.peers.presence import Peer
from federation.protocol.rows import SendState, Sent, StoredSlice
from federation.protocol.send.pacing import Pace, Speed
from federation.protocol.send.queries import Queries
from federation.protocol.send.scheduler import Scheduler
from federation.protocol.send.slots import Delivery, Slot, SlotState
from federation.wire.envelope import OVERHEAD_BYTES
from federation.wire.frames import MAX_RANGES, Cancel, Lane, Receipt, Status
from federation.wire.ranges import Ranges
from federation.wire.statement import Statement

_MAX_QUERIES = 256
_FIRST_PACE_BYTES = 5 << 19
_ASKING_BYTES = 8 << 20
_RIVALS = 16
"""How many of the oldest and newest large values are looked at to find a short one."""
_OLDEST_TURN = 4


class Window:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        listeners: Listeners,
        limit: int,
        capacity: int,
        serial: int,
        peer: Peer,
    ) -> None:
        self._peer, self._clock, self._scheduler, self._listeners, self.limit = peer, clock, scheduler, listeners, limit
        self.deliveries: dict[bytes, Delivery] = {}
        self.used = self.resent = self.slices = self.bytes_lent = 0
        self.speed = Speed()
        self.has_no_room = False
        """As the peer last said."""
        self.is_handing_over = False
        """We are leaving, so all that fits the window goes to the broker, whatever the peer's pace and room."""
        self._pace = Pace(floor=3 * capacity // 2, initial=_FIRST_PACE_BYTES, ceiling=max(limit, 2 * capacity))
        self._queries = Queries(peer, clock, serial)
        self._flying = self._cancelled_bytes = self._turn = 0
        self._values: OrderedDict[Delivery, None] = OrderedDict()
        """The deliveries that are not cancellations."""
        self._named: dict[str, dict[Delivery, None]] = {}
        """The same, by name."""
        self._withdrawn: dict[Lane, deque[tuple[bytes, Slot]]] = {Lane.CONTROL: deque(), Lane.DATA: deque()}
        """What may still be in the broker, though its attempt has ended."""
        self._is_overtaken = False
        """Whether the last large value was withdrawn on its way."""
        self._small: OrderedDict[Delivery, Slot] = OrderedDict()
        self._large: dict[Delivery, None] = {}

    def has_room(self, size: int, beyond: int = 0, freed: int = 0) -> bool:
        """Cancellations do not count, or those for a dead peer would take the room that they were made for."""
        used = self.used - self._cancelled_bytes - freed
        return used == 0 or used + size + OVERHEAD_BYTES <= self.limit + beyond

    def can_lend(self, size: int) -> bool:
        """What another process publishes goes to the broker at once, where withdrawn slices may still be."""
        return self.has_room(size) and not (self._withdrawn[Lane.DATA] or self._peer.is_outside)

    def open(self, row: Sent, is_small: bool, *, is_pressing: bool = False) -> Delivery:
        delivery = self.deliveries[row.header.attempt] = Delivery(row, is_small, is_pressing=is_pressing)
        if row.state is not SendState.CANCELLED:
            self._values[delivery] = self._named.setdefault(row.header.name, {})[delivery] = None
        return delivery

    def add_small(self, row: Sent, statement: Statement, began: float, parcel: Parcel) -> Delivery:
        """A value that is one parcel, and has no file."""
        delivery = Delivery(row, True, statement, began, {parcel.position: Slot(parcel)}, [parcel.position])
        self.deliveries[row.header.attempt], self._values[delivery] = delivery, None
        self._named.setdefault(row.header.name, {})[delivery] = None
        self.used, self.slices = self.used + parcel.size + OVERHEAD_BYTES, self.slices + 1
        return delivery

    def complete(self, delivery: Delivery, row: Sent, statement: Statement, began: float | None) -> None:
        delivery.row, delivery.statement, delivery.began = row, statement, began

    def restore(self, delivery: Delivery, *, is_handed_over: bool) -> None:
        """For one of which the peer may have any part. The slices that it lacks were acknowledged."""
        assert delivery.row.closing is not None
        delivery.is_held, delivery.is_handed_over = True, is_handed_over
        self.slices -= sum(slot.parcel.slice is not None for slot in delivery.slots.values())
        if not delivery.slots[last := delivery.row.closing.position].parcel.slice:
            delivery.freed = Ranges()
            for position in sorted(set(range(1, last)) - delivery.slots.keys()):
                delivery.freed.add(position)

    def adopt(self, delivery: Delivery, process: int) -> None:
        delivery.row = replace(delivery.row, process=process)

    def add(self, delivery: Delivery, parcel: Parcel, *, is_published: bool = False) -> None:
        """Another process may have published it."""
        slot = delivery.slots[parcel.position] = Slot(parcel)
        self.used, self.slices = self.used + parcel.size + OVERHEAD_BYTES, self.slices + (parcel.slice is not None)
        if delivery not in self._values:
            self._cancelled_bytes += parcel.size + OVERHEAD_BYTES
        heappush(delivery.queue, parcel.position)
        if is_published:
            self._send(delivery, slot, keep=True, is_paced=False)
            self.bytes_lent += parcel.size
            self.hurry()
        if delivery.is_logged:
            self._offer(delivery)

    def release(self, delivery: Delivery, is_stored: bool = True) -> None:
        """Its records are on disk, so it may be sent."""
        if self.deliveries.get(delivery.row.header.attempt) is delivery:
            delivery.is_logged, delivery.is_stored = True, is_stored
            if delivery.is_small and delivery.began is not None and not (delivery.is_held or self._peer.is_outside):
                (self._small[delivery],) = delivery.slots.values()
                self._scheduler.offer_made(self._peer.name, delivery.began)
            else:
                self._offer(delivery)

    def lend(self, delivery: Delivery, size: int, extent: int) -> None:
        self.used, delivery.sent_bytes = self.used + size, extent

    def end_loan(self, size: int) -> None:
        self.used -= size

    def drop(self, delivery: Delivery, *, is_read: bool) -> list[Parcel]:
        """Forget a delivery, and return the parcels that it held. With `is_read`, none of them is on its way."""
        del self.deliveries[(header := delivery.row.header).attempt]
        if not is_read:
            self._withdraw(delivery)
        elif delivery.row.closing and not delivery.is_small:
            self._is_overtaken = False
        self._small.pop(delivery, None) if delivery.is_small else self._large.pop(delivery, None)
        used, parcels = self.used, list(map(self._land, delivery.slots.values()))
        if self._values.pop(delivery, True):
            self._cancelled_bytes -= used - self.used
        else:
            del (alike := self._named[header.name])[delivery]
            if not alike:
                del self._named[header.name]
        if self._small or self._large or self._peer in self._listeners:
            self._on_changed()
        return parcels

    def under_way(self) -> Collection[Delivery]:
        """All but the cancellations, oldest first."""
        return self._values

    def unacknowledged(self) -> Iterator[Delivery]:
        """Finished sends, oldest first. Those still being made, or cancelled, are nobody's to wait for."""
        return (each for each in self._values if each.row.state is SendState.COMPLETE)

    def unsent(self) -> Iterator[Delivery]:
        """Those of them of which something has yet to be sent."""
        return (each for each in self._values if each.row.state is SendState.COMPLETE and each.next_slot())

    def is_sending(self, name: str) -> bool:
        return name in self._named

    def older_than(self, name: str, serial: int) -> list[Delivery]:
        """The finished values of that name. Another thread's later send may have been made sooner."""
        alike = self._named.get(name, ())
        return [each for each in alike if each.row.closing and each.is_logged and each.row.header.serial < serial]

    # What to send

    def can_send(self) -> bool:
        return bool(self._next_large()) or any(map(self._fits, islice(self._small.values(), 1)))

    def take_small(self, room: int, most: int, *, keep: bool, is_first: bool) -> list[tuple[Parcel, Statement | None]]:
        """The first parcel of a message always fits."""
        taken: list[tuple[Parcel, Statement | None]] = []
        while self._small:
            delivery, slot = next(iter(self._small.items()))
            if self._flying + slot.parcel.size + OVERHEAD_BYTES > self.limit and not self._fits(slot):
                break
            if len(taken) == most or (slot.parcel.size > room and (taken or not is_first)):
                self._scheduler.offer(self._peer.name, True)
                break
            del self._small[delivery]
            self._send(delivery, slot, keep=keep, is_paced=False)
            taken.append((slot.parcel, delivery.statement))
            room -= slot.parcel.size
        if self._peer in self._listeners:
            self.hurry()
        return taken

    def take_large(self, *, keep: bool) -> tuple[Delivery, Slot] | None:
        if found := self._next_large():
            self._send(*found, keep=keep)
            self._turn += bool(found[1].parcel.position)
            self._scheduler.offer(self._peer.name, False)
        return found

    def take_more(self, delivery: Delivery, room: int, *, keep: bool) -> Parcel | None:
        """Its next parcel, if that may share a message with the last one."""
        slot = delivery.next_slot()
        if not (slot and slot.parcel.lane is Lane.DATA and slot.parcel.size <= room and self._fits(slot)):
            return None
        self._send(delivery, slot, keep=keep)
        return slot.parcel

    def take_shared(self, attempt: bytes, parcel: Parcel) -> Delivery | None:
        """If the parcel can go now, with another peer's copy.

        On the data lane, that is worth passing the pace, unless the peer is too slow to finish a value in time.
        """
        if (delivery := self.deliveries.get(attempt)) is None or (first := self._offered_slot(delivery)) is None:
            return None
        slot = delivery.slots.get(parcel.position)
        if not (slot and slot.state is SlotState.QUEUED and first.parcel.position and self._fits(slot)):
            return None
        if slot.is_repeat or not ((parcel.lane is Lane.DATA and not self._is_overtaken) or self._pace.has_room()):
            return None
        if not delivery.sent_bytes and next(filter(self._is_yet_to_begin, self._large), None) is not delivery:
            return None
        self._send(delivery, slot, keep=False)
        return delivery

    def on_shortened(self, stored: StoredSlice, size: int, *, is_copy: bool) -> None:
        if (each := self.deliveries.get(stored.frame.attempt)) is None:
            return
        each.uploaded += (0 if is_copy else size) - stored.length
        if (slot := each.slots.get(stored.frame.position)) and slot.sent_at is not None:
            self._pace.add(size - slot.paced_bytes)
            slot.paced_bytes = size

    def take_back(self, delivery: Delivery, parcel: Parcel) -> None:
        if (slot := delivery.slots.get(parcel.position)) and slot.state is SlotState.FLYING:
            self._requeue(delivery, slot)
            self._offer(delivery)

    def resume(self) -> None:
        """The peer is no longer paused, or has entered our run."""
        for delivery in self.deliveries.values():
            self._offer(delivery)
        self._on_changed()

    def hand_over(self) -> None:
        """Queue again all that the broker would not keep without us."""
        self.is_handing_over = True
        for lane in self._withdrawn:  # Nobody will be here to learn that they were read.
            self._forget_withdrawn(lane, self._queries.serial)
        for delivery in self.deliveries.values():
            for slot in delivery.slots.values():
                if slot.state is SlotState.FLYING and not slot.is_kept:
                    self._requeue(delivery, slot)
            self._offer(delivery)

    def doubt(self) -> None:
        """Note that the broker may have lost all that was sent so far."""
        for delivery in self.deliveries.values():
            for slot in delivery.slots.values():
                slot.is_kept = False

    # Queries and receipts

    def hurry(self) -> None:
        """Ask now if the pace, or a call that waits, depends on receipts that the peer would send only later."""
        queries, is_blocked = self._queries, self._peer in self._listeners
        is_much = queries.unasked_bytes >= min(self._pace.limit // 2, _ASKING_BYTES)
        if (is_much or (is_blocked and queries.unasked and not self.can_send())) and self._peer.is_online():
            queries.ask([each for each in queries.take_unasked() if each[0] in self.deliveries], is_blocked=is_blocked)

    def tick(self) -> None:
        withdrawn = (attempt for attempt, _ in self._oldest_withdrawn())
        if self._queries.is_due(next(chain(withdrawn, self.deliveries), None)):
            self._ask_after_oldest()

    def on_reconnected(self) -> None:
        self._queries.repeat_soon()

    def on_pong(self, *, is_first: bool) -> None:
        self._pace.note_round_trip(self._peer.round_trip)
        if is_first:
            if self._queries.repeated_at == NEVER or self._peer.past_incarnations:
                self._ask_after_oldest()
            self.hurry()

    def on_receipt(self, receipt: Receipt) -> Delivery | None:
        """The delivery that it is about."""
        if receipt.answers:
            self._queries.on_answer()
            if (query := self._queries.answered_by(receipt)) and self._forget_withdrawn(query.lane, query.serial):
                self._ask_after_withdrawn()
                self._on_changed()
        if delivery := self.deliveries.get(receipt.attempt):
            self.has_no_room = receipt.status is Status.NO_ROOM
            if receipt.status is Status.COMPLETE and not delivery.is_small:
                self._note_crossing(list(delivery.slots.values()), receipt)
            if receipt.status is Status.COMPLETE and delivery.is_held:
                self._queries.repeat_soon()
        return delivery

    def is_beyond_repair(self, delivery: Delivery, receipt: Receipt) -> bool:
        """Whether the peer, asked after it acknowledged some slices, lacks them: it lost its staging."""
        query = self._queries.answered_by(receipt)
        if not (query and delivery.freed) or query.serial < delivery.freed_before:
            return False
        return not all(
            any(low <= start and stop <= high for low, high in receipt.staged)
            for start, stop in delivery.freed.pairs()
            if len(receipt.staged) < MAX_RANGES or stop <= receipt.staged[-1][1]
        )

    def acknowledge(self, delivery: Delivery, receipt: Receipt) -> list[Parcel]:
        """Apply a receipt for an unsettled attempt, and return the parcels that it frees."""
        staged, query, freed = Ranges(receipt.staged), self._queries.answered_by(receipt), []
        self._note_crossing([slot for position, slot in delivery.slots.items() if position in staged], receipt)
        for position, slot in list(delivery.slots.items()):
            if position not in staged:
                is_overtaken = query and slot.parcel.lane is query.lane and slot.sent_before <= query.serial
                if is_overtaken and slot.state is not SlotState.QUEUED:
                    self._requeue(delivery, slot)
            elif slot.parcel.closing or isinstance(slot.parcel.lead, Cancel):
                self._land(slot, SlotState.STAGED)
            else:
                freed.append(self._land(delivery.slots.pop(position)))
                delivery.freed, delivery.freed_before = delivery.freed or Ranges(), self._queries.serial
                delivery.freed.add(position)
        if (query and query.lane is delivery.lane) or self.has_no_room:
            if delivery.is_held != self.has_no_room:
                self._queries.repeat_soon()
            delivery.is_held, delivery.is_handed_over = self.has_no_room, False
        self._offer(delivery)
        self._on_changed()
        return freed

    def _ask_after_oldest(self) -> None:
        asked = ((attempt, lane) for attempt, each in self.deliveries.items() for lane in each.lanes_to_ask_on())
        oldest = [*self._oldest_withdrawn(), *islice(asked, _MAX_QUERIES)]
        self._queries.ask(oldest, is_blocked=self._peer in self._listeners, is_repeat=True)

    def _withdraw(self, delivery: Delivery) -> None:
        was_asking = any(self._withdrawn.values())
        for slot in delivery.slots.values():
            if slot.state is SlotState.FLYING:
                self._withdrawn[slot.parcel.lane].append((delivery.row.header.attempt, copy(slot)))
                slot.state, slot.sent_at = SlotState.QUEUED, None
                self._is_overtaken |= slot.parcel.lane is Lane.DATA
        if not was_asking:
            self._ask_after_withdrawn()

    def _oldest_withdrawn(self) -> list[tuple[bytes, Lane]]:
        return [(slots[0][0], lane) for lane, slots in self._withdrawn.items() if slots]

    def _ask_after_withdrawn(self) -> None:
        if (oldest := self._oldest_withdrawn()) and self._peer.is_online():
            self._queries.ask(oldest, is_blocked=self._peer in self._listeners)

    def _forget_withdrawn(self, lane: Lane, serial: int) -> bool:
        """Those that went before the query with that serial. Whether there were any."""
        before = len(slots := self._withdrawn.get(lane, deque()))
        while slots and slots[0][1].sent_before <= serial:
            self._land(slots.popleft()[1], SlotState.STAGED)
        return len(slots) < before

    def _note_crossing(self, slots: list[Slot], receipt: Receipt) -> None:
        now, paced = self._clock.now, [(slot.sent_at, slot) for slot in slots if slot.sent_at is not None]
        for sent_at, slot in paced:
            self._pace.on_crossed(slot.paced_bytes, now - sent_at)
            self.speed.on_delivered(slot.paced_bytes, sent_at)
        # Only an answer is prompt enough to time the line by.
        if (
            paced
            and (query := self._queries.answered_by(receipt))
            and (at := self._queries.asked_at(query)) is not None
        ):
            sent_at, last = paced[-1]
            self.speed.on_sample(last.mark, sent_at, now, has_queued=self._pace.has_queued(now - at))

    def _on_changed(self) -> None:
        """There may be room now, for what is queued and for the calls that wait."""
        if self._small:
            self._scheduler.offer(self._peer.name, True)
        if self._large:
            self._scheduler.offer(self._peer.name, False)
        if self._peer in self._listeners:
            self._listeners.notify(self._peer)

    def _offer(self, delivery: Delivery) -> None:
        """Let a delivery take turns, if it has something to send."""
        if (slot := self._offered_slot(delivery)) is None:
            self._small.pop(delivery, None)
            return
        if delivery.is_small:
            self._small[delivery] = slot
        else:
            self._large[delivery] = None
        self._scheduler.offer(self._peer.name, delivery.is_small)

    def _offered_slot(self, delivery: Delivery) -> Slot | None:
        is_barred = not delivery.is_logged or delivery.is_handed_over or self._peer.is_outside
        if is_barred or (slot := delivery.next_slot()) is None:
            return None
        # Large values for a lost peer would only pile up on the broker. A header takes no room, though, and without
        # it the receiver could not tell a `get` why its value is stuck.
        is_waiting = slot.parcel.position and (delivery.is_held or (self._peer.is_paused and not delivery.is_small))
        return slot if self.is_handing_over or not is_waiting else None

    def _next_large(self) -> tuple[Delivery, Slot] | None:
        while self._large and not self._offered_slot(chosen := next(iter(self._large))):
            del self._large[chosen]
        if not (self._large and (self.is_handing_over or self._pace.has_room())):
            return None
        if self._turn % _OLDEST_TURN:
            # One that is still being encoded may yet grow, and take the room that an older one needs.
            for rival in chain(islice(self._large, _RIVALS), islice(reversed(self._large), _RIVALS)):
                if rival.row.closing and len(rival.queue) < len(chosen.queue) and self._offered_slot(rival):
                    chosen = rival
            # The receiver makes room for a value at its first slice, so values begin in the order sent.
            chosen = next(each for each in self._large if each is chosen or self._is_yet_to_begin(each))
        slot = chosen.next_slot()
        return (chosen, slot) if slot and self._fits(slot) else None

    def _is_yet_to_begin(self, delivery: Delivery) -> bool:
        return not delivery.sent_bytes and self._offered_slot(delivery) is not None

    def _fits(self, slot: Slot) -> bool:
        if self._flying == 0 or self._flying + slot.parcel.size + OVERHEAD_BYTES <= self.limit:
            return True
        return isinstance(lead := slot.parcel.lead, Cancel) and self.deliveries[lead.attempt].is_pressing

    def _send(self, delivery: Delivery, slot: Slot, *, keep: bool, is_paced: bool = True) -> None:
        parcel = slot.parcel
        slot.state, slot.sent_before, slot.is_kept = SlotState.FLYING, self._queries.serial, keep
        self._flying += parcel.size + OVERHEAD_BYTES
        if parcel.slice:
            delivery.sent_bytes = max(delivery.sent_bytes, parcel.slice.frame.offset + parcel.slice.frame.size)
            delivery.uploaded += parcel.slice.length
        if is_paced := is_paced and parcel.slice is not None:
            slot.sent_at, slot.paced_bytes = self._clock.now, parcel.size
            slot.mark = self.speed.mark(self._clock.now, is_idle=not self._pace.used)
            self._pace.add(parcel.size)
        self._queries.on_sent(parcel.lane, delivery.row.header.attempt, parcel.size * is_paced)

    def _requeue(self, delivery: Delivery, slot: Slot) -> None:
        self._land(slot, SlotState.QUEUED)
        heappush(delivery.queue, slot.parcel.position)
        slot.is_repeat, delivery.resent, self.resent = True, delivery.resent + 1, self.resent + 1

    def _land(self, slot: Slot, state: SlotState = SlotState.FREED) -> Parcel:
        if slot.state is SlotState.FLYING:
            self._flying -= slot.parcel.size + OVERHEAD_BYTES
        if slot.sent_at is not None:
            self._pace.add(-slot.paced_bytes)
        if state is SlotState.FREED:
            self.used -= slot.parcel.size + OVERHEAD_BYTES
        slot.state, slot.sent_at = state, None
        return slot.parcel


class Windows(dict[Peer, Window]):
    """Each is made when it is first needed."""

    def __init__(self, make: Callable[[Peer], Window]) -> None:
        self._make = make

    def __missing__(self, peer: Peer) -> Window:
        return self.setdefault(peer, self._make(peer))
