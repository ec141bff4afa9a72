"""Whether each party that we deal with is there.

A party greets a peer when it first deals with it. While it depends on a peer that is silent, it pings, and the peer's
background thread answers. So an idle job costs nothing, and each party applies its own timeouts. Any authentic
message is a sign of life.
"""

import math
from collections import deque

from federation.config import Config
from federation.party import Party
from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.peers.roll_call import RollCall
from federation.protocol.rows import Acquaintance, Contact
from federation.protocol.send.scheduler import Scheduler
from federation.protocol.views import Presence
from federation.wire.frames import Abort, Feature, Frame, Goodbye, Lane, Ping, Pong, PresenceFrame, as_reason
from federation.wire.notices import Notice

_NOBODY = bytes(16)


class Identity:
    """What we tell our peers of ourselves."""

    def __init__(self, config: Config, run: str, incarnation: bytes, origin: int) -> None:
        self.party, self.name, self.incarnation, self.origin = config.party, str(config.party), incarnation, origin
        self.run, self.scope = run, (config.session, run)
        self.features = int(Feature.SHARED | Feature.PATCH if config.compress else Feature.SHARED)

    def take_plain_slices_only(self) -> None:
        self.features = 0


class Peer:
    def __init__(self, party: Party, own: Identity, clock: Clock, ledger: Ledger, scheduler: Scheduler) -> None:
        self.party, self.name = party, str(party)
        self._own, self._clock, self._ledger, self._scheduler = own, clock, ledger, scheduler
        self.is_listed = True
        """One that is not gets nothing but notices."""
        self.must_keep = False
        """Set for good by a farewell that should wait for a peer that has not started."""
        self.met_at: float | None = None
        self.acquaintance, self._is_same_job = Acquaintance.MET, False
        """What this process or an earlier one last knew of it, and whether it is then expected back promptly."""
        self.is_outside = bool(own.run) and party != own.party
        """Whether it has yet to enter our run, or has finished it. It would drop our values, so they wait."""
        self.other_run = ""
        """The one that it last said it is in, since we last heard from it in ours."""
        self.is_excused = self._stays_excused = False
        """Whether the job has gone on without it, since we last heard from it or for good."""
        self.origin, self.renewed_at = 0, NEVER
        """That of its present state, and when we learnt of it."""
        self.has_past = False
        """Whether either of us has restarted since we began to deal. Only then can one have lost what it had."""
        self._first_acknowledger: bytes | None = None
        self.heard_at = self.pinged_at = self.ponged_at = self._doubted_until = NEVER
        self.unanswered_since: float | None = None
        """When we first pinged it after we last heard from it."""
        self.last_ping = self.had_receipts_at_ping = self.features = 0
        """The second is the latest of our pings to which it answered that it has all our receipts."""
        self.round_trip, self.roll_call = 0.0, RollCall(clock, own.incarnation)
        self.incarnation: bytes | None = None
        self.past_incarnations: deque[bytes] = deque(maxlen=256)
        self.answered = False
        """Whether that incarnation has answered this process. Other frames may have waited in the broker."""
        self.farewell: Goodbye | Abort | None = None
        self._checked_at = math.inf
        """Our first ping after its farewell."""
        self.mismatch: str | None = None
        """Why its latest message could not be opened. Anyone could have forged that message."""
        self._unopened = 0
        self.is_paused = self._was_given_up = False
        """Since we last heard from it: whether it has been silent for too long, and whether a wait has said so."""

    def is_online(self) -> bool:
        return self.answered and self.farewell is None and self._clock.now - self.heard_at < self._clock.timeouts.peer

    def silence_limit(self) -> tuple[str, float]:
        timeouts = self._clock.timeouts
        is_awaited = self.heard_at == NEVER and not (self._is_same_job and self.acquaintance is Acquaintance.CLOSED)
        return ("join", timeouts.join) if is_awaited else ("peer", timeouts.peer)

    def has_closed(self) -> bool:
        return self.acquaintance is Acquaintance.CLOSED or not self.is_listed

    def has_finished(self) -> bool:
        return bool(self._own.run) and self.acquaintance is Acquaintance.CLOSED

    def has_ignored_pings(self, seconds: float | None = None) -> bool:
        """By default, for as long as its timeout."""
        since = self.unanswered_since
        return since is not None and self._clock.now - since >= (seconds or self.silence_limit()[1])

    def is_lost(self, broker_echoed_at: float) -> bool:
        """Whether its silence has already outlasted its timeout, in one wait or in several."""
        asked_at = math.inf if self.unanswered_since is None else self.unanswered_since
        return self._was_given_up or broker_echoed_at - asked_at > self.silence_limit()[1]

    def presence(self, broker_echoed_at: float) -> Presence:
        if self.farewell is not None or self.has_finished() or self.is_lost(broker_echoed_at):
            return Presence.CLOSED if self.has_closed() else Presence.GONE
        return Presence.ONLINE if self.answered else Presence.UNSURE

    def abort_reason(self) -> str | None:
        """Only once a ping has had time to find it restarted."""
        if isinstance(self.farewell, Abort) and self._clock.now - self._checked_at >= GRACE_SECONDS:
            return as_reason(self.farewell.reason)
        return None

    def slack(self) -> float:
        """Timers are longer for a peer that is slow to answer, so that they do not add to an overload."""
        return min(4 * self.round_trip, self._clock.ping_interval)

    def restore(self, acquaintance: Acquaintance, *, is_same_job: bool) -> None:
        self.met_at, self.acquaintance, self._is_same_job = self._clock.now, acquaintance, is_same_job
        self.has_past = True
        self._note_place()

    @property
    def expected_until(self) -> float:
        is_stale = self.is_listed and self.heard_at == NEVER and not self._is_same_job
        return self._clock.began + min(self._clock.timeouts.peer, self._clock.timeouts.join / 2) if is_stale else NEVER

    def may_have_left(self) -> bool:
        """Just after we were away ourselves, its goodbye may still be behind what we read."""
        return not self.is_online() or self._clock.now < self._doubted_until

    def expect_again(self) -> None:
        """The job has ended, so its goodbye says nothing of the next."""
        if self.acquaintance is Acquaintance.CLOSED:
            self._remember(Acquaintance.HEARD)

    def meet(self, *, greet: bool = True) -> None:
        if self.met_at is None:
            self.met_at = self._clock.now
            self._ledger.put(Contact(self.name, self.acquaintance))
            if greet:
                self.ping()

    def tell(self, frame: Frame, lane: Lane = Lane.CONTROL) -> None:
        if self.is_listed:
            self._scheduler.tell(self.name, frame, lane)

    def ping(self) -> None:
        """The serial is our clock in milliseconds, so an answer says when it was asked for."""
        now = self._clock.now
        self.pinged_at, self._checked_at = now, min(self._checked_at, now)
        if self.unanswered_since is None:
            self.unanswered_since = now
        self.last_ping = max(self.last_ping + 1, int((now - self._clock.began) * 1000))
        self.tell(Ping(self._own.incarnation, self.last_ping, self._own.features, self.has_past))

    def ping_if_unsure(self) -> None:
        """The pause between unanswered pings doubles, up to the interval."""
        now, interval = self._clock.now, self._clock.ping_interval
        if not self.is_listed or (self.answered and self.farewell is None and now - self.heard_at < interval):
            return
        asked_for = 0 if self.unanswered_since is None else self.pinged_at - self.unanswered_since
        if now - self.pinged_at >= min(interval, max(GRACE_SECONDS if self.farewell else interval / 4, asked_for)):
            # A peer that is merely slow to start needs no introduction.
            if self.heard_at == NEVER and self.has_ignored_pings(0.75 * interval) and self.name != self._own.name:
                self._scheduler.notify(self.name, Notice.INTRODUCTION)
            self.ping()

    def call_roll(self) -> None:
        """Only one that we deal with anyway, and that has not left."""
        is_expected = self.answered and self.farewell is None and not self.is_outside
        if is_expected and (serial := self.roll_call.take_serial()) is not None:
            self.tell(Ping(self.roll_call.asker, serial, self._own.features, self.has_past))

    def show_life(self) -> None:
        """For when its pings may be stuck behind messages that we have yet to read. One that had left may be back."""
        self.tell(Pong(_NOBODY, 0, True, self._own.features))

    def take_leave(self, abort_reason: str | None, *, may_return: bool, has_finished: bool) -> None:
        self._scheduler.hurry(self.name)
        if abort_reason is None:
            self.must_keep = has_finished or (may_return and self.heard_at == NEVER)
            self.tell(Goodbye(has_finished))
        elif self.farewell is None:
            self.meet(greet=False)
            self.must_keep = may_return
            self.tell(Abort(as_reason(abort_reason), self.incarnation))

    def give_up(self) -> None:
        self._was_given_up = self.is_paused = self.is_excused = True

    def excuse(self, *, for_good: bool = False) -> None:
        self.is_excused, self._stays_excused = True, self._stays_excused or for_good

    def tick(self) -> None:
        self.is_paused |= self.has_ignored_pings()

    def unlist(self) -> None:
        self.is_listed = False

    def remove(self) -> None:
        self.is_listed, self.answered, self.farewell = False, False, Goodbye()

    def list_again(self) -> None:
        self.is_listed, self.farewell = True, None
        self.expect_again()
        self.meet(greet=False)

    def on_reconnected(self) -> None:
        """Its silence so far may have been our broker's fault."""
        self.unanswered_since = None
        if self.met_at is not None:
            self.ping()

    def on_heard(self) -> None:
        if self._clock.now - self.heard_at > self._clock.patience:
            self._doubted_until = self._clock.now + self._clock.ping_interval * (self.heard_at != NEVER)
        self.heard_at, self.unanswered_since, self.mismatch, self._unopened = self._clock.now, None, None, 0
        self.is_paused = self._was_given_up = False
        self.is_excused, self.other_run = self._stays_excused, ""
        if self.met_at is None:
            self.meet(greet=False)
        if not self.acquaintance:
            self._remember(Acquaintance.HEARD)

    def on_receipt(self, incarnation: bytes) -> None:
        """Its pings may all have been lost, but not this."""
        self._first_acknowledger = self._first_acknowledger or incarnation
        self.has_past |= self.incarnation not in (None, incarnation)

    def on_origin(self, origin: int, *, is_sure: bool = False) -> None:
        """A later one is taken to be the present one, unless an answer says otherwise."""
        if origin > self.origin or (is_sure and origin != self.origin):
            self.has_past |= bool(self.origin)
            self.origin, self.renewed_at = origin, self._clock.now

    def on_elsewhere(self, run: str, *, has_finished_ours: bool) -> None:
        self.other_run = run
        if has_finished_ours:
            self._remember(Acquaintance.CLOSED)

    def on_new_slice(self) -> None:
        """It is no replay, however old its message."""
        self.heard_at = self._clock.now

    def on_round_trip(self, seconds: float) -> None:
        self.round_trip = max(0.0, seconds)

    def on_mismatch(self, reason: str | None) -> None:
        self.mismatch = reason

    def on_unopened(self, reason: str | None) -> None:
        """A real peer must see the mismatch too, and a forger's claim is undone by the real one's answer."""
        self._unopened += 1
        if reason and (self._unopened > 1 or self.heard_at == NEVER):  # Once its keys have worked, one may be damaged.
            self.mismatch = reason
        if self._clock.now - self.pinged_at >= self._clock.ping_interval:
            self.ping()

    def on_presence(self, frame: PresenceFrame, incarnation: bytes, *, lacks_receipts: bool) -> bool:
        """Whether it answers a ping of this process."""
        own, clock = self._own, self._clock
        is_answer = isinstance(frame, Pong) and frame.asker == own.incarnation
        if own.run and frame == Goodbye(has_finished=True):
            self._remember(Acquaintance.CLOSED)
        if incarnation != self.incarnation:
            if incarnation in self.past_incarnations and not is_answer:
                # It is the real one, if an earlier one's message came late. Its side may have erred alike.
                if isinstance(frame, Ping) and clock.now - self.ponged_at >= clock.ping_interval:
                    self._pong(frame, lacks_receipts)
                    self.ping()
                return False
            if self.incarnation is not None:
                self.past_incarnations.append(self.incarnation)
            self.incarnation, self.answered, self.farewell, self.ponged_at = incarnation, False, None, NEVER
            self.has_past |= bool(self.past_incarnations) or self._first_acknowledger not in (None, incarnation)
            # If this is a replay of an earlier run, the real incarnation's answer puts it right.
            if isinstance(frame, Ping) or self.past_incarnations:
                self.ping()
        if isinstance(frame, Ping | Pong):
            self.has_past |= frame.has_past
        if isinstance(frame, Ping):
            self.features &= frame.features
            # When two greetings cross, each is followed by a second ping, which the first pong answers.
            if self.answered or clock.now - self.ponged_at >= clock.ping_interval / 4:
                self._pong(frame, lacks_receipts)
        elif isinstance(frame, Pong):
            self.roll_call.on_pong(frame)
            if is_answer:
                self._on_answer(frame)
        elif isinstance(frame, Abort) and frame.addressee not in (None, own.incarnation):
            self.farewell = self.farewell or Goodbye()
        elif not isinstance(self.farewell, Abort):
            self.farewell, self._checked_at = frame, math.inf
        if is_answer or not self.has_finished():  # It may have been killed just before it had finished for good.
            self._remember(self._as_last_heard())
        return is_answer

    def _as_last_heard(self) -> Acquaintance:
        if self.farewell is None:
            return Acquaintance.HEARD
        is_closed = isinstance(self.farewell, Goodbye) and (self.farewell.has_finished or not self._own.run)
        return Acquaintance.CLOSED if is_closed else Acquaintance.ABORTED

    def _note_place(self) -> None:
        is_absent = self.acquaintance in (Acquaintance.MET, Acquaintance.CLOSED)
        self.is_outside = bool(self._own.run) and is_absent and self.name != self._own.name

    def _pong(self, ping: Ping, lacks_receipts: bool) -> None:
        self.ponged_at = self._clock.now
        self.tell(Pong(ping.asker, ping.serial, lacks_receipts, self._own.features, self.has_past, self._own.origin))

    def _remember(self, acquaintance: Acquaintance) -> None:
        if acquaintance is not self.acquaintance:
            self.acquaintance = acquaintance
            self._ledger.put(Contact(self.name, acquaintance))
            self._note_place()

    def _on_answer(self, pong: Pong) -> None:
        self.on_round_trip(self._clock.now - self._clock.began - pong.serial / 1000)
        if not pong.lacks_receipts:
            self.had_receipts_at_ping = max(self.had_receipts_at_ping, pong.serial)
        self.features, self.answered = pong.features, True
        self.on_origin(pong.origin, is_sure=True)


class Peers(dict[Party, Peer]):
    """Holds nothing for a party until we deal with it."""

    def __init__(self, own: Identity, clock: Clock, ledger: Ledger, scheduler: Scheduler) -> None:
        self.own = own
        self._shared = own, clock, ledger, scheduler
        self.by_name: dict[str, Peer] = {}
        self.me = self[own.party]

    def __missing__(self, party: Party) -> Peer:
        peer = self[party] = self.by_name[str(party)] = Peer(party, *self._shared)
        return peer

    def contacts(self) -> list[Peer]:
        return [peer for peer in self.values() if peer.met_at is not None and peer.is_listed and peer is not self.me]
