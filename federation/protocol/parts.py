"""Makes the parts of the protocol, hands each the others that it needs, and gives them what the last process left."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from federation.config import Config
from federation.errors import FederationError
from federation.party import Party, as_party
from federation.protocol.clock import Clock
from federation.protocol.effects import (
    Emit,
    Wake,
)
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import Listeners
from federation.protocol.memory import Memory
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.membership import Membership
from federation.protocol.peers.presence import Identity, Peers
from federation.protocol.peers.runs import Runs
from federation.protocol.peers.wants import Wants
from federation.protocol.receive.drops import Drops
from federation.protocol.receive.inbox import Inbox
from federation.protocol.receive.losses import Losses
from federation.protocol.receive.routing import Router
from federation.protocol.receive.space import Space
from federation.protocol.rows import (
    UNSYNCED,
    Acquaintance,
    Checkpoint,
    Contact,
    Failure,
    History,
    Newest,
    Process,
    Received,
    ReceiveState,
    Row,
    Run,
    Sent,
    Standing,
    StoredSlice,
)
from federation.protocol.send.bases import Bases
from federation.protocol.send.messages import Messages
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.scheduler import Scheduler
from federation.protocol.send.sending import Sending
from federation.protocol.send.slices import Slices
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Window, Windows
from federation.protocol.waits.explaining import Explainer
from federation.protocol.waits.judge import Judge
from federation.protocol.waits.waiting import Waits
from federation.wire.envelope import message_capacity

_SERIALS_PER_PROCESS = 1 << 28
_Kind = TypeVar("_Kind")


class Parts:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        emit: Emit,
        on_sync_due: Wake,
        fail: Callable[[FederationError], None],
        history: History,
        incarnation: bytes,
        free_disk: int,
        is_same_process: bool,
        run: Run | None,
    ) -> None:
        rows = history.rows()
        last = next((row for row in rows if isinstance(row, Process)), Process(0, is_closed=True))
        # The clock keeps serials rising if state_dir is lost, and the journal if the clock is set back.
        first_serial = max(int((clock.epoch + clock.now) * 1e9), last.first_serial + _SERIALS_PER_PROCESS)
        own = self.own = Identity(config, run.id if run else "", incarnation, last.origin or first_serial)
        self.clock, self.checkpoint = clock, next((row for row in rows if isinstance(row, Checkpoint)), None)
        ledger = self.ledger = Ledger(history, clock, emit, last.number + (not is_same_process), on_sync_due)
        first_of_job = last.first_of_job if config.resume or not last.has_ended_well else ledger.process
        self.process = Process(ledger.process, first_serial=first_serial, first_of_job=first_of_job, origin=own.origin)
        listeners, scheduler = self.listeners, self.scheduler = Listeners(), Scheduler(clock, ledger, config.window)
        peers = self.peers = Peers(own, clock, ledger, scheduler)
        broker = self.broker = Broker(clock, peers)
        keeps_unsaved = run is not None and run.is_resumable
        space = self.space = Space(config.staging, clock, ledger, free_disk, keeps_unsaved=keeps_unsaved)
        limits = config.window, message_capacity(config.max_message_size), int.from_bytes(incarnation[:7])
        windows = self.windows = Windows(partial(Window, clock, scheduler, listeners, *limits))
        spare = min(config.staging.limit, max(0, free_disk)) // 4
        bases = self.bases = Bases(own, ledger, windows, space, spare)
        slices = self.slices = Slices(clock, ledger, bases)
        standing = self.standing = StandingValues(ledger, slices, spare)
        outbox = self.outbox = Outbox(own, clock, ledger, windows, bases, slices, standing)
        inbox = self.inbox = Inbox(clock, ledger, listeners, peers, broker, scheduler, space, outbox.failures)
        settings = config.resume, min(config.staging.backlog, max(0, free_disk) // 2), first_serial
        sending = self.sending = Sending(clock, ledger, peers, windows, outbox, bases, slices, standing, *settings)
        self.messages = Messages(config, peers, broker, scheduler, windows, bases)
        membership = self.membership = Membership(config, ledger, peers, scheduler, sending, outbox, inbox)
        job = config.resume, first_of_job
        losses = self.losses = Losses(clock, ledger, peers, windows, outbox, standing, inbox, space, *job)
        drops = self.drops = Drops(ledger)
        runs = self.runs = Runs(run, clock, ledger, listeners, peers, drops, fail)
        wants = self.wants = Wants(own, clock, scheduler)
        explainer = self.explainer = Explainer(clock, broker, wants, windows, outbox, inbox.arrivals, space, drops)
        judge = Judge(config, clock, ledger, broker, inbox, space, explainer, own.run)
        waits = self.waits = Waits(clock, emit, listeners, scheduler, judge, losses, wants)
        parts = peers, broker, membership, windows, outbox, bases, standing, inbox, losses, runs, drops, waits
        self.router = Router(own, clock, ledger, listeners, *parts)
        self.memory = Memory(own, ledger, peers, space, standing)
        self.former_members = self._restore(rows, last, run)
        """Those that were removed while we were not running, and whose values we still hold."""

    def _restore(self, rows: list[Row], last: Process, run: Run | None) -> list[Party]:
        def all_of(kind: type[_Kind]) -> list[_Kind]:
            return [row for row in rows if isinstance(row, kind)]

        for own in filter(None, [self.process, run]):
            self.ledger.put(own)
        known = {row.peer: Acquaintance.MET for row in rows if isinstance(row, Sent | Received)}
        known |= {row.peer: row.acquaintance for row in all_of(Contact)}
        is_same_job = self.process.first_of_job < self.process.number
        for name, acquaintance in known.items():
            self.peers[as_party(name)].restore(acquaintance, is_same_job=is_same_job)
        self.outbox.restore(all_of(Sent), all_of(Standing), all_of(StoredSlice))
        # What a power cut takes was sent after the last checkpoint, so a run sends it again if it still wants to.
        self.outbox.failures.restore(row for row in all_of(Failure) if not (run and row.problem == UNSYNCED))
        received = all_of(Received)
        if self.checkpoint:
            self.space.on_saved([])
        self.space.restore([row for row in received if row.state is not ReceiveState.PARTIAL], all_of(Newest))
        self.inbox.restore([row for row in received if row.state is ReceiveState.PARTIAL], was_closed=last.is_closed)
        former = self.membership.restore(known, is_handed_over=last.is_handed_over)
        senders = {peer for peer, _, _ in self.space.values}
        return [party for party in former if str(party) in senders]
