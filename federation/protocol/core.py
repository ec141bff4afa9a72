"""The only way into the protocol: an event goes in, and its effects come out.

The driver sets the clock and calls one method at a time. Afterwards it performs what `effects` describes. The
"glances" only read one field, so any thread may call them at any time.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum, auto
from operator import attrgetter
from typing import Any, cast

from msgspec.structs import replace

from federation.codec.contents import Summary
from federation.config import Config
from federation.errors import CorruptDataError, FederationError
from federation.party import Party
from federation.progress import Progress
from federation.protocol import notes
from federation.protocol.activity import activity_of
from federation.protocol.clock import Clock
from federation.protocol.effects import (
    Admitted,
    Answers,
    Begun,
    Emit,
    Ending,
    Intake,
    KeptValue,
    Loan,
    Manner,
    Parcel,
    Pause,
    Publish,
    Request,
    Result,
    Sync,
    Ticket,
    Wake,
    Whole,
)
from federation.protocol.listeners import PUBLISHED
from federation.protocol.parts import Parts
from federation.protocol.peers.membership import shared_settings as shared_settings
from federation.protocol.rows import (
    DELIVERED,
    Checkpoint,
    History,
    Label,
    Received,
    ReceiveState,
    Run,
    StoredSlice,
)
from federation.protocol.viewing import view_of
from federation.protocol.views import Activity, Presence, View
from federation.protocol.waits import choosing, closing, delivering, runs
from federation.protocol.waits.fetching import Fetch
from federation.protocol.waits.waiting import Wait
from federation.wire.envelope import Message
from federation.wire.frames import Abort, Closing, IfRepeated, Lane, NoBase, as_reason
from federation.wire.statement import Proof

_FEW_STRANGERS = 8


class Life(IntEnum):
    """A connection goes through these in order, though a `destroy` that fails goes back to being open."""

    OPEN = auto()
    CLOSING = auto()
    """No send may begin."""
    LEAVING = auto()
    """Nothing is received."""
    SILENT = auto()
    """Nothing is published."""
    CLOSED = auto()


class Core:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        emit: Emit,
        on_sync_due: Wake,
        history: History,
        incarnation: bytes,
        free_disk: int,
        is_same_process: bool = False,
        run: Run | None = None,
    ) -> None:
        """The history's live rows are those that the last process left, or else our own last core."""
        self._config, self._clock, self._life, self._run = config, clock, Life.OPEN, run
        self._failure: BaseException | None = None
        start = history, incarnation, free_disk, is_same_process, run
        parts = self._parts = Parts(config, clock, emit, on_sync_due, self.fail, *start)
        ledger, sending, outbox, space, memory = parts.ledger, parts.sending, parts.outbox, parts.space, parts.memory
        self._ledger, self._sending, self._outbox, self._space = ledger, sending, outbox, space
        self._peers, self._broker, self._membership = parts.peers, parts.broker, parts.membership
        self._windows, self._slices, self._bases = parts.windows, parts.slices, parts.bases
        self._standing, self._scheduler, self._messages = parts.standing, parts.scheduler, parts.messages
        self._router, self._inbox, self._waits = parts.router, parts.inbox, parts.waits
        self._listeners, self._checkpoint = parts.listeners, parts.checkpoint

        # The events that concern one part alone.
        self.take_commit, self.on_committed, self.on_commit_failed = ledger.take, ledger.on_committed, ledger.on_failed
        self.open_send, self.finish_send, self.end_send = sending.open, sending.finish, sending.end
        self.withhold, self.announce, self.withdraw = sending.withhold, sending.announce, sending.withdraw
        self.receivers, self.allow_repeat = sending.receivers, sending.allow_repeat
        self.note, self.on_different_repeats = ledger.note, sending.on_different_repeats
        self.fetched = space.fetched
        self.is_acknowledged, self.on_succession = outbox.is_acknowledged, parts.membership.on_succession
        self.take_failure, self.is_settled = outbox.failures.take, outbox.is_settled
        self.on_performed, self.on_dropped = self._router.on_performed, self._router.on_dropped
        self.recorded_ahead, self.on_measured = space.recorded_ahead, space.on_measured
        self.on_sync_failed = ledger.on_sync_failed
        self.on_stalled, self.on_packed = parts.broker.on_stalled, self._messages.on_packed
        self.remember, self.recall, self.forget = memory.remember, memory.recall, memory.forget
        self.keep, self.kept, self.omit, self.unfetched = space.keep, memory.kept, space.omit, memory.unfetched
        self.incarnation_of = memory.incarnation_of

    # Glances

    is_committed: bool = property(attrgetter("_ledger.is_committed"))  # type: ignore[assignment]
    due_at: float = property(attrgetter("_scheduler.due_at"))  # type: ignore[assignment]
    """When there may be a message to publish, or confirms to wait for."""
    sync_due_at: float = property(attrgetter("_ledger.sync_due_at"))  # type: ignore[assignment]

    def life(self) -> Life:
        return self._life

    # Syncs

    def take_sync(self, takes_all: bool) -> Sync:
        """Call it between two commits."""
        self._scheduler.on_sync_begun()
        chores = self._ledger.take_chores()
        return Sync(*self._slices.due_for_sync(takes_all=takes_all), chores)

    def on_synced(self, sync: Sync) -> None:
        self._ledger.on_synced(len(sync.chores))
        self._slices.on_synced(sync.slices)
        self._scheduler.on_synced()

    def is_outbox_overdrawn(self, supersedes: bool) -> bool:
        """Whether so many of its files wait for a sync to remove them that the sender should wait for it too."""
        return self._ledger.leaving_outbox > (0 if supersedes else self._config.window // 8)

    # Waits

    def poll(self, ticket: Ticket[Result], wake: Wake) -> Result | Pause:
        """A wait ends with its result. If this raises, or the driver gives up, `end_wait` must follow."""
        assert isinstance(ticket, Wait)
        if (self._failure or self._life is Life.CLOSED) and not ticket.outlives_failure:
            self.check_open()
        outcome: Result | Pause = ticket.poll(wake)
        return outcome

    def end_wait(self, ticket: Ticket[Any], error: BaseException) -> None:
        cast(Wait[Any], ticket).give_up(error)

    def progress(self, ticket: Ticket[Any]) -> list[Progress]:
        return cast(Wait[Any], ticket).progress()

    # Sending

    def begin_send(self, attempt: bytes, name: str, tag: str, parties: list[Party], manner: Manner) -> Begun:
        if self._failure or self._life is not Life.OPEN:
            self.check_open()
            raise FederationError("the connection is closed, or closing", None, name, tag)
        return self._sending.begin(attempt, name, tag, parties, manner)

    def room_for(self, attempt: bytes, size: int, deadline: float) -> Ticket[None] | None:
        """None if the windows have room for that many more bytes."""
        if self._sending.blockers(send := self._sending[attempt], size):
            return delivering.WindowRoom(self._waits, self._windows, deadline, send, self._sending, size)
        return None

    def make_way(self, size: int, free_disk: int) -> None:
        """Gives up what we merely keep, for a slice that the disk has no room for. Standing values go last."""
        self._bases.drop_all()
        self._space.on_measured(free_disk)
        self._space.make_way(size)
        if self._ledger.is_committed and not self._ledger.chores:
            self._standing.drop_all()
            self._bases.drop_all()

    def disk_room_for(self, attempt: bytes, error: FederationError, since: float, deadline: float) -> Ticket[None]:
        self._sending.announce(attempt)
        send = self._sending[attempt]
        return delivering.DiskRoom(self._waits, self._windows, deadline, send, self._ledger, error, since)

    def commit_of(self, attempt: bytes, deadline: float) -> Ticket[None] | None:
        """None if another thread has seen to it."""
        return delivering.Stored(self._waits, deadline, self._sending[attempt]) if attempt in self._sending else None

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
        is_open = self._life is Life.OPEN and not self._failure and bool(parties)
        return is_open and self._sending.send_at_once(name, tag, parties, closing, stored, body, if_repeated)

    def lend(self, attempt: bytes, size: int, extent: int) -> Loan:
        return Loan(self._sending.lend(self._sending[attempt], size, extent), size, self._broker.generation)

    def end_loan(self, loan: Loan) -> None:
        for party in loan.parties:
            self._windows[self._peers[party]].end_loan(loan.size)

    def add_slice(self, stored: StoredSlice, published_under: Loan | None = None) -> None:
        is_sent = published_under and published_under.generation == self._broker.generation
        peers = [self._peers[party] for party in published_under.parties] if published_under and is_sent else []
        self._sending.add(self._sending[stored.frame.attempt], stored, peers)

    def send_small(self, ending: Ending, stored: StoredSlice, body: bytes, deadline: float) -> Ticket[None] | None:
        """All of a small value in one event. If there is no room, it must be offered again after the wait."""
        if size := self._sending.finish_small(ending, stored, body):
            send = self._sending[ending.header.attempt]
            return delivering.WindowRoom(self._waits, self._windows, deadline, send, self._sending, size)
        return None

    def flush(self, parties: Sequence[Party] | None, deadline: float) -> Ticket[None]:
        peers = self._windows if parties is None else map(self._peers.__getitem__, parties)
        return delivering.Flush(self._waits, self._windows, deadline, peers, self._outbox.failures)

    # Fetching

    def new_fetch(self, request: Request) -> Ticket[Answers]:
        """No event, since it changes nothing. So the driver holds the ticket before there is anything to abandon."""
        return Fetch(self._waits, self._config, self._ledger, self._broker, self._inbox, self._space, request)

    def start_fetch(self, fetch: Ticket[Answers], parties: Sequence[Party]) -> None:
        if self._failure or self._life is Life.CLOSED:
            self.check_open()
        assert isinstance(fetch, Fetch)
        fetch.start(map(self._peers.__getitem__, parties))

    def fail_answer(self, fetch: Ticket[Answers], party: Party, error: FederationError) -> None:
        cast(Fetch, fetch).fail(party, error)

    def finish_fetch(
        self, fetch: Ticket[Answers], summaries: Mapping[str, Summary], on_room: Wake
    ) -> dict[Party, FederationError]:
        if self._failure or self._life is Life.CLOSED:
            self.check_open()
        assert isinstance(fetch, Fetch)
        if self._broker.stalled:
            self._waits.emit(on_room)
        return fetch.finish(summaries)

    def abandon_fetch(self, fetch: Ticket[Answers]) -> None:
        cast(Fetch, fetch).abandon()

    def latest(self, name: str, party: Party, deadline: float) -> Ticket[Answers]:
        parts = self._waits, self._inbox, self._space, self._config.resume
        return choosing.Latest(*parts, name, deadline, self._ledger, self._broker, self._peers.me, self._peers[party])

    def incoming(
        self, parties: Sequence[Party] | None, is_wanted: Callable[[Label], bool], deadline: float, needs_all: bool
    ) -> Ticket[Answers]:
        asked = None if parties is None else [self._peers[party] for party in parties]
        parts = self._waits, self._inbox, self._space
        return choosing.Incoming(*parts, deadline, is_wanted, self._membership, self._peers, asked, needs_all=needs_all)

    def on_undecodable(self, row: Received, error: FederationError, is_damaged: bool) -> None:
        if self._life is not Life.CLOSED:
            self._inbox.on_undecodable(row, error, is_damaged=is_damaged)

    def pass_over(self, row: Received, error: FederationError) -> None:
        """A value that cannot be decoded must not keep a server from the others."""
        self.check_open()
        self._ledger.log(f"going on without a value: {error}")
        if row.state is ReceiveState.READY:
            self._space.note_late(row.label)
        elif row.label in self._space.values and row.label not in self._space.claimed:
            self._space.note_fetched(row.label)

    def not_yet_met(self, name: str, tag: str, parties: Sequence[Party]) -> list[Party]:
        """A barrier's content does not matter, so a resumed job need not have it staged."""

        def was_fetched_earlier(party: Party) -> bool:
            row = self._space.values.get(label := (str(party), name, tag)) or self._ledger.find(DELIVERED, label)
            return row is not None and 0 < row.process < self._ledger.process

        return [party for party in parties if not (self._config.resume and was_fetched_earlier(party))]

    # Runs

    def admission(self, known: Admitted | None, needs_leader: bool) -> Ticket[Admitted] | None:
        """None if our run is `known` to be the one for us, as it is at the leader."""
        assert self._run is not None
        parts = self._waits, self._ledger, self._parts.runs, self._peers, self._membership
        return runs.admission(*parts, self._run, known, needs_leader)

    def checkpoint(self) -> Checkpoint | None:
        return self._checkpoint

    def save(self, checkpoint: Checkpoint, fetched: list[Label]) -> None:
        """In one commit with the release of what was fetched before it."""
        self.check_open()
        self._checkpoint = checkpoint
        self._ledger.put(checkpoint)
        self._ledger.note(notes.Save(size=checkpoint.size))
        self._space.on_saved(fetched)

    def excuse(self, parties: Iterable[Party]) -> None:
        for party in parties:
            self._peers[party].excuse(for_good=True)

    # Messages that come in

    def on_message(
        self,
        message: Message,
        lane: Lane,
        proof: Proof,
        wholes: Sequence[Whole],
        free_disk: int,
        stuck: set[bytes] | None,
    ) -> Intake | None:
        """None once we have stopped receiving. `proof` is that of the message's signature."""
        if self._life >= Life.LEAVING:
            return None
        self._space.on_measured(free_disk)
        return self._router.on_message(message, lane, proof, wholes, stuck)

    def checks_left_undone(self) -> list[Intake]:
        return [Intake(peer.party, Lane.DATA, None, [each], set()) for peer, each in self._inbox.checks_left_undone()]

    def find_base(self, sender: Party, attempt: bytes) -> KeptValue | Received | None:
        return self._bases.find(self._peers[sender], attempt)

    def on_base_missing(self, sender: Party, attempt: bytes) -> None:
        self._peers[sender].tell(NoBase(attempt))

    def take_plain_slices_only(self) -> None:
        """Other processes receive them from now on."""
        self._peers.own.take_plain_slices_only()
        for peer in self._peers.contacts():
            peer.ping()

    # Messages that go out

    def next_message(self, unconfirmed: int, small_only: bool) -> Publish | None:
        if self._life >= Life.SILENT or not self._broker.is_connected:
            return None
        self._broker.on_confirms(unconfirmed)
        is_awaited = PUBLISHED in self._listeners and bool(self._scheduler.urgent or self._scheduler.turns)
        message = self._messages.next(small_only)
        if is_awaited and self._scheduler.due_at == math.inf:
            self._listeners.notify(PUBLISHED)
        if small_only and self._broker.flushed < self._broker.flush_wanted:  # That is for the background thread.
            self._scheduler.rouse()
        return message

    def confirms_awaited(self) -> int | None:
        """If anything waits for the broker's confirms, the count of messages so far, to be given to `on_flushed`."""
        broker = self._broker
        is_awaited = broker.flushed < broker.flush_wanted or (self._scheduler.turns and not broker.pace.has_room())
        return broker.handed if is_awaited else None

    def on_flushed(self, handed: int) -> None:
        self._broker.on_flushed(handed)
        self._listeners.notify(PUBLISHED)

    def on_unreadable(self, party: Party, parcel: Parcel, error: FederationError) -> None:
        self._outbox.on_unreadable(self._peers[party], parcel, error)
        if not isinstance(error, CorruptDataError):
            self._scheduler.pause()

    # The broker and the time

    def on_connected(self, can_share: bool) -> None:
        self._broker.on_connected(can_share)
        for peer in self._peers.values():
            self._outbox.on_reconnected(peer)

    def on_fault(self, fault: str) -> float:
        """Returns how long to wait before connecting again."""
        self._broker.on_fault(fault)
        self._scheduler.on_disconnected()
        for window in self._windows.values():
            window.doubt()
        return self._broker.retry_pause()

    def is_idle(self) -> bool:
        """Whether the next tick can wait, since nothing is owed either way."""
        is_owed = self._scheduler.owes_receipts() or any(window.used for window in self._windows.values())
        return self._ledger.is_committed and not is_owed

    def on_tick(self) -> bool:
        """Ask after silent peers, unacknowledged parcels and the broker. False if its connection seems dead."""
        now, awaited = self._clock.now, self._waits.awaited()
        for peer in self._peers.values():
            peer.tick()
            self._scheduler.tick(peer.name, peer.slack())
            (window := self._windows[peer]).tick()
            # Pings for a peer that is long gone would pile up on the broker. It greets us when it is back.
            if peer in awaited or (window.used and now - peer.heard_at < self._clock.timeouts.peer):
                peer.ping_if_unsure()
            if peer in awaited and peer is not self._peers.me and self._waits.wants.is_due(peer, awaited[peer]):
                self._waits.tell(peer)
        if self._scheduler.has_read_again():
            self._ledger.clear_fault("outbox")
        self._inbox.tick()
        self._parts.losses.tick()
        self._ledger.hurry_notes()
        self._space.trim()
        return self._broker.tick(min((wait.began for wait in self._waits), default=now))

    # The connection's life

    def check_open(self) -> None:
        if self._life is Life.CLOSED:
            raise FederationError("the connection is closed")
        if isinstance(self._failure, FederationError):
            raise type(self._failure)(self._failure.args[0], self._failure.peer)
        if self._failure:
            raise FederationError(f"the connection failed: {type(self._failure).__name__}") from self._failure

    def reload(self, config: Config, has_new_key: bool) -> None:
        self._config = config
        self._space.on_reloaded(config.staging)
        self._membership.on_reloaded(config, has_new_key)
        self._waits.wake_all()

    def enter(self, life: Life) -> None:
        if life is Life.CLOSING and self._life is Life.OPEN:
            self._sending.withdraw_all()
        self._life = life if self._life is Life.CLOSING else max(self._life, life)

    def fail(self, error: BaseException, *, is_logged: bool = True) -> None:
        """The connection cannot go on. Every later call raises."""
        if self._life is not Life.CLOSED and self._failure is None:
            self._failure = error
            if is_logged:
                self._ledger.log(f"the connection failed: {error}", logging.ERROR)
            self._waits.wake_all()

    def last_receipts(self, ends_run: bool) -> Ticket[None]:
        parts = self._waits, self._windows, self._ledger, self._inbox.arrivals
        if ends_run and self._run:
            return runs.RunReceipts(*parts, self._standing, self._run)
        return closing.LastReceipts(*parts)

    def hand_over(self, seconds: float = math.inf) -> Ticket[None]:
        return closing.HandOver(self._waits, self._broker, seconds, self._ledger, self._windows, self._outbox)

    def linger(self) -> Ticket[None]:
        return closing.Linger(self._waits, self._windows, self._peers.contacts())

    def farewell(self, abort_reason: str | None, may_return: bool, ends_run: bool) -> Ticket[None]:
        told, others = self._peers.contacts(), self._membership.others()
        # A party that has yet to deal with us is told too, so that it does not wait out `timeouts.join`.
        # In a large federation that would be everyone telling everyone, which only an abort is worth.
        if abort_reason is not None or len(others) - len(told) <= _FEW_STRANGERS:
            told = [self._peers[party] for party in others]
        return closing.Farewell(self._waits, self._broker, self._windows, told, abort_reason, may_return, ends_run)

    def repeat_abort(self, reason: str) -> None:
        """Opening this connection has told the peers that we are back."""
        for peer in self._peers.contacts():
            peer.tell(Abort(as_reason(reason), None))

    def close(self, has_ended_well: bool) -> None:
        """One last commit may follow."""
        self._life = Life.CLOSED
        self._inbox.note_unfinished("the connection was closed before it was whole")
        self._parts.drops.record()
        self._space.close(is_job_over=(is_job_over := has_ended_well and not self._config.resume))
        if is_job_over:
            self._standing.drop_all()
        if has_ended_well:
            self._membership.on_ended_well()
        self._bases.drop_all()
        self._ledger.note(notes.Close(finished=self._peers.own.run or None if has_ended_well else None))
        process, handed = self._parts.process, self._outbox.is_handed_over
        self._ledger.put(replace(process, is_closed=True, has_ended_well=has_ended_well, is_handed_over=handed))
        self._waits.wake_all()

    # Views

    def former_members(self) -> list[Party]:
        return self._parts.former_members

    def presence(self, parties: Iterable[Party]) -> dict[Party, Presence]:
        """Silence shows only while some call waits for these parties, and so has them pinged."""
        return {party: self._peers[party].presence(self._broker.echoed_at) for party in parties}

    def view(self) -> View:
        return view_of(self._parts)

    def on_watched(self) -> Activity:
        """Call it a few times a second while someone is watching. The peers are asked whether they are there."""
        for peer in self._peers.contacts() if self._life < Life.LEAVING and self._broker.is_connected else ():
            peer.call_roll()
        return activity_of(self._peers, self._windows, self._inbox.arrivals)
