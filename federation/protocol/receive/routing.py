"""Hands each frame of a message to the part that it concerns, and follows the work that the message calls for."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from federation.errors import FederationError
from federation.protocol import notes
from federation.protocol.clock import NEVER, Clock
from federation.protocol.effects import Check, Intake, Outcome, Task, Whole, Write
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import ANSWERED, Listeners
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.membership import Membership, shared_settings
from federation.protocol.peers.presence import Identity, Peer, Peers
from federation.protocol.peers.runs import Runs
from federation.protocol.receive.drops import Drops
from federation.protocol.receive.inbox import PROMPT, Inbox, Next
from federation.protocol.receive.losses import Losses
from federation.protocol.rows import LOBBY
from federation.protocol.send.bases import Bases
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Windows
from federation.protocol.waits.waiting import Waits
from federation.wire import frames
from federation.wire.envelope import VERSION, Message, SeenMessages, version_mismatch
from federation.wire.frames import Abort, Lane, Payload, Ping, Pong, PresenceFrame, Receipt, ValueFrame, as_reason
from federation.wire.notices import StrangerError, UnlistedError
from federation.wire.statement import Proof

_PROFILE_SECONDS = 0.25


class Router:
    def __init__(
        self,
        own: Identity,
        clock: Clock,
        ledger: Ledger,
        listeners: Listeners,
        peers: Peers,
        broker: Broker,
        membership: Membership,
        windows: Windows,
        outbox: Outbox,
        bases: Bases,
        standing: StandingValues,
        inbox: Inbox,
        losses: Losses,
        runs: Runs,
        drops: Drops,
        waits: Waits,
    ) -> None:
        self._own, self._clock, self._ledger, self._listeners = own, clock, ledger, listeners
        self._peers, self._broker, self._membership = peers, broker, membership
        self._windows, self._outbox, self._bases, self._inbox = windows, outbox, bases, inbox
        self._standing, self._losses, self._waits = standing, losses, waits
        self._runs, self._drops, self._seen = runs, drops, SeenMessages()
        self.bytes: defaultdict[Peer, int] = defaultdict(int)
        self.replays: defaultdict[Peer, int] = defaultdict(int)
        self._profiled_at: dict[Peer, float] = {}

    def on_message(
        self, message: Message, lane: Lane, proof: Proof, wholes: Sequence[Whole], stuck: set[bytes] | None
    ) -> Intake:
        """A message that was `stuck` is offered again, for those attempts."""
        peer = self._peers[message.sender]
        found: list[Next | Task] = []
        intake = Intake(peer.party, lane, message, [], set(), stuck is not None)
        if not (peer.is_listed and (intake.is_retry or self._admit(peer, message))):
            return self._go_on(peer, intake, found)
        attempts: dict[bytes, list[tuple[ValueFrame, Payload]]] = {}
        has_receipts = False
        for frame, payload in message.frames:
            if type(frame) is frames.Small or type(frame) is frames.Signature:
                continue
            if isinstance(frame, ValueFrame):
                if stuck is None or frame.attempt in stuck:
                    attempts.setdefault(frame.attempt, []).append((frame, payload))
            elif intake.is_retry:
                continue
            elif isinstance(frame, Receipt):
                has_receipts = True
                found.append(self._outbox.on_receipt(peer, frame, proof))
            elif isinstance(frame, frames.Query):
                self._inbox.on_query(peer, frame)
            elif isinstance(frame, frames.Refusal):
                self._outbox.on_refusal(peer, frame)
            elif isinstance(frame, frames.NoBase):
                self._bases.on_lacking(peer, frame.attempt)
            elif isinstance(frame, frames.NewKey):
                found.append(frame.succession)
            elif isinstance(frame, PresenceFrame):
                self._on_presence(peer, frame, message)
            elif isinstance(frame, frames.LossFrame):
                self._losses.on_frame(peer, frame)
            elif isinstance(frame, frames.Wanting):
                self._waits.wants.on_frame(peer, frame, message)
        if has_receipts:
            peer.on_receipt(message.incarnation)
        for each in attempts.values():
            found.append(self._inbox.on_frames(peer, each, proof))
        for whole in wholes:
            if stuck is None or whole.closing.attempt in stuck:
                found.append(self._inbox.on_small(peer, whole))
        if not intake.is_retry:
            self._broker.on_read(message.size, is_proof=has_receipts or bool(wholes or attempts))
            # Until the peer answers, we cannot tell whether the message was left in the broker long ago.
            if not peer.answered and peer.farewell is None:
                peer.ping_if_unsure()
        return self._go_on(peer, intake, found)

    def on_performed(self, intake: Intake, outcomes: Sequence[Outcome]) -> Intake:
        peer, has_progressed = self._peers[intake.sender], False
        found: list[Next | Task] = []
        for task, outcome in zip(intake.tasks, outcomes, strict=True):
            if isinstance(task, Write):
                found.append(self._inbox.on_written(peer, task, outcome))
            elif isinstance(task, Check) and task.claim == "sent":
                found.append(self._inbox.on_checked(peer, task, outcome))
            elif isinstance(task, Check):
                self._outbox.on_checked(peer, task, outcome.problem)
                has_progressed = True
        if has_progressed:
            self._broker.on_progress()
        return self._go_on(peer, intake, found)

    def on_dropped(self, error: FederationError) -> None:
        """A message could not be opened."""
        if isinstance(error, UnlistedError):
            if (peer := self._peers[error.peer]).mismatch is None:
                self._ledger.log(str(error))
            return peer.on_mismatch(error.args[0])
        self._drops.note_unopened(error, is_stranger=isinstance(error, StrangerError))
        if isinstance(error, StrangerError):
            self._membership.on_stranger(error.peer)
        elif error.peer:
            (peer := self._peers[error.peer]).on_unopened(f"the peer's messages cannot be opened: {error.args[0]}")
            self._show_profile(peer)

    def _go_on(self, peer: Peer, intake: Intake, found: list[Next | Task]) -> Intake:
        tasks, stuck = [], set(intake.stuck)
        for each in filter(None, found):
            if not isinstance(each, Receipt):
                tasks.append(each)
                continue
            stuck.add(each.attempt)
            if not intake.is_retry:
                self._inbox.send(peer, each, PROMPT)
        if not tasks:
            if stuck:  # They may have the disk that it needs.
                self._bases.drop_all()
                if self._inbox.arrivals.lacks_disk(peer.name):
                    self._standing.drop_all()
            if stuck and not (peer.is_online() or self._inbox.arrivals.blocks_for_good(peer, stuck)):
                self._broker.on_stalled(intake.lane, True)
            elif intake.message:
                stuck = set()
                self._ledger.then(partial(self._on_taken, intake.message, intake.lane))
        return Intake(intake.sender, intake.lane, intake.message, tasks, stuck, intake.is_retry, peer.may_have_left())

    def _on_taken(self, message: Message, lane: Lane) -> None:
        self._seen.add(message)
        if self._broker.stalled:
            self._broker.on_stalled(lane, False)

    def _admit(self, peer: Peer, message: Message) -> bool:
        """Whether it is news from the peer's connection."""
        self.bytes[peer] += message.size
        is_newest = self._seen.is_newest(message)
        if not is_newest and message in self._seen:
            self.replays[peer] += 1
            self._drops.note(peer.name, "it was replayed, or delivered twice")
            return False
        first = message.frames[0][0] if message.frames else None
        if isinstance(first, frames.Probe):
            self._show_profile(peer)
            return False
        # Replays must not keep a dead peer alive, nor the pings of an earlier release one that cannot hear us.
        is_outdated = message.version < VERSION and isinstance(first, Ping)
        if message.run != self._own.run or (self._own.run == LOBBY and peer is not self._peers.me):
            self._on_outdated(peer, message.version) if is_outdated else self._runs.on_message(peer, message)
            return False
        if not is_outdated and (is_newest or not self._seen.may_have_forgotten(message)):
            was_paused = peer.is_paused or peer.is_outside
            peer.on_heard()
            if was_paused:
                self._windows[peer].resume()
        return True

    def _on_presence(self, peer: Peer, frame: PresenceFrame, message: Message) -> None:
        incarnation, window = message.incarnation, self._windows[peer]
        if peer is self._peers.me:
            if not (isinstance(frame, Ping) and incarnation == self._own.incarnation):
                return
            self._broker.on_echo(frame.serial)
            frame = Pong(incarnation, frame.serial, features=frame.features)
        elif message.version < VERSION and isinstance(frame, Ping | Pong):
            return self._on_outdated(peer, message.version)
        elif isinstance(frame, Pong):
            self._broker.on_read(0, is_proof=True)
        elif isinstance(frame, Abort):
            self._ledger.note(notes.Abort(as_reason(frame.reason), peer.name))
        is_first, was_outside = not peer.answered or peer.incarnation != incarnation, peer.is_outside
        if peer.on_presence(frame, incarnation, lacks_receipts=window.used > 0):
            window.on_pong(is_first=is_first)
            self._listeners.notify(ANSWERED)
            if was_outside:
                window.resume()
        if isinstance(frame, Ping) and peer.ponged_at == self._clock.now:
            self._waits.tell(peer)
        self._listeners.notify(peer)

    def _on_outdated(self, peer: Peer, version: int) -> None:
        """It may have waited in the broker while the peer was upgraded, unless our own ping has come back since."""
        if self._broker.echoed_at == NEVER:
            self._peers.me.ping_if_unsure()
        else:
            peer.on_mismatch(version_mismatch(version))
        peer.on_unopened(None)

    def _show_profile(self, peer: Peer) -> None:
        if self._clock.now - self._profiled_at.get(peer, NEVER) >= _PROFILE_SECONDS:
            self._profiled_at[peer] = self._clock.now
            peer.tell(frames.Profile(shared_settings(self._membership.config)), Lane.PROBE)
