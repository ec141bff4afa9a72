"""One `remote` call, from the check of its name until its value is in the outbox.

A value for several parties goes at the pace of the fastest. The others' share waits on disk beyond their windows,
up to `staging.backlog` each. Past that, a peer forfeits its oldest values.
"""

import logging
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from federation.captions import caption
from federation.errors import (
    RERUN_ADVICE,
    ConfigError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    PeerLostError,
    advice_on_repeats,
    advice_to_start_over,
)
from federation.party import Party, as_party
from federation.protocol import notes
from federation.protocol.clock import Clock
from federation.protocol.effects import Begun, Ending, Manner, NobodyLeftError, Parcel
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.rows import Label, SendState, Sent, StoredSlice
from federation.protocol.send.bases import Bases
from federation.protocol.send.outbox import Outbox, final_parcel, header_parcel, slice_parcel
from federation.protocol.send.slices import Slices
from federation.protocol.send.slots import Delivery
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Windows
from federation.wire.envelope import OVERHEAD_BYTES
from federation.wire.frames import Closing, Dtype, Header, IfRepeated
from federation.wire.slicing import CLOSING_BYTES, SLICE_FRAME_BYTES

_MOST_REPEATABLE = 4096
"""Calls. Repeating an older one raises, as for any name and tag that were used."""


class Phase(Enum):
    NEW = auto()
    """Nothing of it may leave yet."""
    WITHHELD = auto()
    """It must be whole before any of it leaves. Until then it waits on the disk, whatever the window."""
    ANNOUNCED = auto()
    """Its beginning is logged, and its slices leave while it is encoded."""
    STORING = auto()
    """It is encoded, and its commit is under way."""
    MADE = auto()
    WITHDRAWN = auto()


class Send(Struct, eq=False):
    attempt: bytes
    name: str
    tag: str
    began: float
    serial: int
    supersedes: bool
    phase: Phase = Phase.NEW
    peers: list[Peer] = []
    """A receiver that fails is left behind, in `errors`, and the others still get the value."""
    asked: list[str] = []
    claimed: list[Label] = []
    errors: list[FederationError] = []
    deliveries: dict[Peer, Delivery] = {}
    parcels: list[Parcel] = []
    size: int = 0
    stands: bool = False
    """Whether it stays, in case a receiver loses it. One that supersedes does."""


class Sending(dict[bytes, Send]):
    """The calls that are under way, by attempt."""

    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        peers: Peers,
        windows: Windows,
        outbox: Outbox,
        bases: Bases,
        slices: Slices,
        standing: StandingValues,
        resumes: bool,
        backlog: int,
        first_serial: int,
    ) -> None:
        self._clock, self._ledger, self._peers = clock, ledger, peers
        self._windows, self._outbox, self._bases = windows, outbox, bases
        self._slices, self._standing = slices, standing
        self._resumes, self._backlog, self._serials = resumes, backlog, count(first_serial)
        self._claimed: set[Label] = set()
        self._repeatable: dict[tuple[str, str], set[str]] = {}
        """By name and tag, the peers that were served by a call that failed for another. Repeating it skips them."""

    def begin(self, attempt: bytes, name: str, tag: str, parties: Sequence[Party], manner: Manner) -> Begun:
        ours, (may_repeat, supersedes, stands) = self._ledger.process, manner
        send = Send(attempt, name, tag, self._clock.now, next(self._serials), supersedes, stands=stands)
        repeatable, receivers, repeats = self._repeatable.get((name, tag), ()), [], []
        for party in parties:
            if not (peer := self._peers[party]).is_listed:
                raise ConfigError(f"{party} is no longer among the parties", party, name, tag)
            row = self._outbox.sent_under(label := (peer.name, name, tag))
            if label in self._claimed or (row and row.process == ours and not (may_repeat or peer.name in repeatable)):
                raise DuplicateTransferError("this name and tag were already sent; use a new tag", party, name, tag)
            if row and row.process < ours and not self._resumes:
                raise DuplicateTransferError(f"an earlier process already sent this; {RERUN_ADVICE}", party, name, tag)
            send.asked.append(peer.name)
            if row:
                repeats.append(row)
            else:
                receivers.append(party)
                send.peers.append(peer)
                send.claimed.append(label)
        for row in repeats:
            self._ledger.log(f"not sending {caption(name, tag)}, to {row.peer} again: it was sent before", logging.INFO)
            if row.process < ours:
                self._outbox.adopt(self._peers.by_name[row.peer], row)
        for peer in send.peers:
            if peer.met_at is None:
                peer.meet()
        self[attempt] = send
        self._claimed.update(send.claimed)
        if stands:
            self._standing.begin(attempt)
        return Begun(send.serial, self._peers.own.origin, receivers, repeats)

    def send_at_once(
        self,
        name: str,
        tag: str,
        parties: list[Party],
        closing: Closing,
        stored: StoredSlice,
        body: bytes,
        if_repeated: IfRepeated,
    ) -> bool:
        """`begin`, `finish_small` and `end` in one. If any has more to do than usual, it does nothing, and says so."""
        peers, size = list(map(self._peers.__getitem__, parties)), SLICE_FRAME_BYTES + len(body) + CLOSING_BYTES
        if (name, tag) in self._repeatable:
            return False
        for peer in peers:
            if not (peer.is_listed and peer.met_at is not None and self._windows[peer].has_room(size)):
                return False
            if (label := (peer.name, name, tag)) in self._claimed or self._outbox.sent_under(label):
                return False
        send = Send(closing.attempt, name, tag, self._clock.now, next(self._serials), False, Phase.STORING, peers)
        header = Header(
            send.attempt,
            name,
            tag,
            Dtype.OBJECT,
            0,
            closing.size,
            send.serial,
            b"",
            self._peers.own.origin,
            if_repeated,
        )
        ending = Ending(header, stored.frame.stride, closing, {})
        _, send.deliveries = self._outbox.add_small(ending, stored, body, peers, send.began, False)
        self[send.attempt] = send
        self._ledger.then(partial(self._on_stored, send, ends=True))
        return True

    def on_different_repeats(self, rows: list[tuple[Sent, bytes | None]], attempt: bytes, is_error: bool) -> None:
        """Each with the digest of the value that was not sent, if that could be worked out."""
        for row, digest in rows:
            reason = "it differs from the value" if digest else "it could not be compared with the value"
            reason += (
                f" that an earlier {'process' if row.process < self._ledger.process else 'call'} sent, which stands"
            )
            shown = digest.hex() if digest else None
            self._ledger.note(notes.Repeat(*row.label, attempt=row.header.attempt.hex(), digest=shown, reason=reason))
            if not is_error:
                what = f"{caption(row.header.name, row.header.tag)}, to {row.peer}"
                self._ledger.log(f"not sending {what}: {reason}; {advice_to_start_over(self._peers.own.run)}")
        if is_error:
            send = self[attempt]
            self.allow_repeat(send.name, send.tag, set(send.asked) - {peer.name for peer in send.peers})
            problem = f"the value was not sent: {reason}. {advice_on_repeats(self._peers.own.run)}"
            raise DuplicateTransferError(problem, as_party(row.peer), send.name, send.tag)

    def receivers(self, attempt: bytes) -> list[Party]:
        return [peer.party for peer in self[attempt].peers]

    def withhold(self, attempt: bytes) -> None:
        if (send := self[attempt]).phase is Phase.NEW:
            send.phase = Phase.WITHHELD

    def blockers(self, send: Send, size: int) -> list[Peer]:
        """The peers that must make room before `size` more bytes are stored."""
        if send.deliveries or not send.peers:
            self._check(send)
        full = []
        for peer in send.peers if send.phase is not Phase.WITHHELD else ():
            if not (self._windows[peer].has_room(size) or self._has_room(send, peer, size)):
                full.append(peer)
        if 0 < len(full) < len(send.peers):
            full = [peer for peer in full if not self._make_backlog_room(send, peer, size)]
        if full:
            self.announce(send.attempt)
        return full

    def open(self, header: Header, stride: int) -> None:
        """For a value that is more than one message."""
        self._check(send := self[header.attempt])
        for peer in send.peers:
            row = Sent(peer.name, header, SendState.OPEN, self._ledger.process, stride)
            send.deliveries[peer] = self._windows[peer].open(row, False)
        self._outbox.hold(header_parcel(row), send.deliveries)

    def announce(self, attempt: bytes) -> None:
        if (send := self[attempt]).phase is Phase.NEW and send.deliveries:
            send.phase, me = Phase.ANNOUNCED, self._peers.me.name
            for peer, delivery in send.deliveries.items():
                self._ledger.note(notes.Begin(*delivery.row.label, sender=me, attempt=send.attempt.hex()))
                self._ledger.put(delivery.row)
                self._ledger.then(partial(self._windows[peer].release, delivery, False))

    def add(self, send: Send, stored: StoredSlice, published_to: Sequence[Peer]) -> None:
        """Queue a slice whose file is written. Another process may have published it to some peers."""
        self._drop_refusers(send)
        send.parcels.append(parcel := slice_parcel(stored))
        send.size += stored.frame.size
        self._bases.add(send.name, stored, send.peers)
        self._outbox.hold(parcel, send.deliveries, published_to)
        if send.deliveries:
            self._standing.add(send.attempt, parcel)
        if send.size >= notes.UNLOGGED_BYTES:
            self.announce(send.attempt)

    def lend(self, send: Send, size: int, extent: int) -> list[Party]:
        """The parties to which another process may now publish `size` bytes, which reach to `extent` in the stream."""
        peers = [
            peer for peer in send.deliveries if self._windows[peer].can_lend(size) and send.phase is not Phase.WITHHELD
        ]
        for peer in peers:
            self._windows[peer].lend(send.deliveries[peer], size, extent)
        return [peer.party for peer in peers]

    def finish(self, ending: Ending, whole: StoredSlice | None) -> None:
        """`whole` is the slice of a value that is one message."""
        ledger, header, stride, closing = self._ledger, ending.header, ending.stride, ending.closing
        self._drop_refusers(send := self[header.attempt])
        if whole and send.peers:
            self._bases.add(send.name, whole, send.peers)
        elif whole:
            ledger.remove_unrecorded(whole)
        self._check(send)
        seconds, slice_size = self._clock.now - send.began, stride if closing.size > stride else None
        for peer in send.peers:
            ledger.put(row := Sent(peer.name, header, SendState.COMPLETE, ledger.process, stride, closing, bool(whole)))
            if whole:
                send.deliveries[peer] = self._windows[peer].open(row, False)
            signed = self._outbox.complete(peer, send.deliveries[peer], row, send.began)
            ledger.note(
                notes.Send(peer.name, signed, seconds, slice_size, **ending.summary, supersedes=send.supersedes)
            )
        self._outbox.hold(final := final_parcel(header, closing, whole), send.deliveries)
        self._supersede(send, final)
        self._slices.record([*send.parcels, final])
        send.phase = Phase.STORING
        ledger.then(partial(self._on_stored, send))

    def finish_small(self, ending: Ending, stored: StoredSlice, body: bytes) -> int:
        """Returns 0, or else the room that it must first wait for."""
        if self.blockers(send := self[ending.header.attempt], size := SLICE_FRAME_BYTES + len(body) + CLOSING_BYTES):
            return size
        parcel, send.deliveries = self._outbox.add_small(ending, stored, body, send.peers, send.began, send.supersedes)
        self._supersede(send, parcel)
        send.phase = Phase.STORING
        self._ledger.then(partial(self._on_stored, send))
        return 0

    def withdraw(self, attempt: bytes, cause: str, fails_receiver: bool) -> None:
        if (send := self.get(attempt)) and send.phase not in (Phase.MADE, Phase.WITHDRAWN):
            self._drop_refusers(send)
            self._bases.drop(send.attempt)
            for peer in list(send.peers):
                self._leave(send, peer, cause, fails_receiver=fails_receiver)
            send.phase = Phase.WITHDRAWN

    def withdraw_all(self) -> None:
        for send in self.values():
            if send.claimed and send.phase is not Phase.STORING:
                self.withdraw(send.attempt, "the connection was closed", fails_receiver=False)

    def go_on_without(self, peer: Peer, cause: str, told: str) -> None:
        for send in self.values():
            self._drop_refusers(send)
            if peer in send.peers:
                send.errors.append(PeerLostError(cause, peer.party, send.name, send.tag))
                self._leave(send, peer, told, fails_receiver=True)

    def leave_behind(self, send: Send, peer: Peer, error: FederationError, cause: str) -> None:
        if peer.has_finished():  # As with a value that fits its window, nobody is waiting for it.
            self._ledger.log(f"not sending it: {error}")
        else:
            send.errors.append(error)
        self._leave(send, peer, cause, fails_receiver=False)

    def end(self, attempt: bytes) -> list[FederationError]:
        """Why some receivers did not get it."""
        if (send := self.pop(attempt, None)) is None:
            return []
        self._claimed.difference_update(send.claimed)
        if send.stands:
            self._standing.end(attempt)
        if send.errors:
            self.allow_repeat(send.name, send.tag, set(send.asked) - {str(error.peer) for error in send.errors})
        elif (peers := self._repeatable.get((send.name, send.tag))) and send.phase is not Phase.WITHDRAWN:
            peers.difference_update(send.asked)
        return send.errors

    def allow_repeat(self, name: str, tag: str, peers: Iterable[str]) -> None:
        """Also for a caller that never learnt whether its send was made."""
        for peer in peers:
            self._repeatable.setdefault((name, tag), set()).add(peer)
        if len(self._repeatable) > _MOST_REPEATABLE:
            del self._repeatable[next(iter(self._repeatable))]

    def _leave(self, send: Send, peer: Peer, cause: str, *, fails_receiver: bool) -> None:
        """Go on without one receiver. Unless it is to fail, it is left waiting for the caller's next try."""
        send.peers.remove(peer)
        self._standing.forget(peer.name, send.attempt)
        delivery = send.deliveries.pop(peer, None)
        if delivery and send.phase not in (Phase.NEW, Phase.WITHHELD):
            self._outbox.note_incomplete(delivery.row, delivery, cause)
        if fails_receiver or (delivery and delivery.is_logged):
            header = delivery.row.header if delivery else Header(send.attempt, send.name, send.tag, Dtype.OBJECT)
            header = replace(header, serial=send.serial)
            row = Sent(peer.name, header, SendState.OPEN, self._ledger.process)
            self._outbox.cancel(peer, row, cause if fails_receiver else "")
        elif delivery:
            self._outbox.forget(peer, delivery)

    def _supersede(self, send: Send, final: Parcel) -> None:
        """Only once the value is made, since until then it may fail."""
        if send.stands:
            self._standing.add(send.attempt, final)
            for peer, delivery in send.deliveries.items():
                if send.supersedes:
                    self._outbox.supersede(peer, send.name, send.tag, send.serial)
                self._standing.stand(delivery.row)

    def _has_room(self, send: Send, peer: Peer, size: int, beyond: int = 0) -> bool:
        """It may have the room of the values that it is going to supersede."""
        older = self._windows[peer].older_than(send.name, send.serial) if send.supersedes else ()
        freed = sum(slot.parcel.size + OVERHEAD_BYTES for each in older for slot in each.slots.values())
        return self._windows[peer].has_room(size, beyond, freed)

    def _on_stored(self, send: Send, ends: bool = False) -> None:
        if send.phase is Phase.STORING:
            if send.parcels:  # Some of it may have left.
                self._drop_refusers(send)
            send.phase = Phase.MADE
            for peer, delivery in send.deliveries.items():
                self._windows[peer].release(delivery)
            if ends:
                del self[send.attempt]

    def _drop_refusers(self, send: Send) -> None:
        """An attempt that is settled before it is made has failed, and the call itself says so."""
        for peer, delivery in list(send.deliveries.items()):
            if self._windows[peer].deliveries.get(send.attempt) is not delivery:
                del send.deliveries[peer]
                send.peers.remove(peer)
                if error := self._outbox.failures.take_one(peer.name, send.attempt):
                    send.errors.append(error)

    def _make_backlog_room(self, send: Send, peer: Peer, size: int) -> bool:
        """False if the values that are still being encoded take it all, or the peer must forfeit none."""
        window = self._windows[peer]
        while not self._has_room(send, peer, size, self._backlog):
            if self._peers.own.run and not peer.is_excused:  # After a checkpoint, it would never be sent again.
                return False
            others = (each for each in window.unsent() if not (send.supersedes and each.row.header.name == send.name))
            if (oldest := next((each for each in others if each.is_logged), None)) is None:
                return False
            problem = f"the receiver fell more than {self._backlog:,} bytes behind (the sender's staging.backlog)"
            self._outbox.give_up(peer, oldest, LimitError(f"{problem}, and forfeited the value"))
        return True

    def _check(self, send: Send) -> None:
        self._drop_refusers(send)
        if send.phase is Phase.WITHDRAWN:
            raise FederationError("the connection is closed")
        if not send.peers:
            raise NobodyLeftError("every receiver has failed")
