"""The waits at the two ends of a run: to learn which is the current one, and for its last receipts."""

from federation.captions import caption
from federation.errors import FRESH_ADVICE, ConfigError, FederationError, PeerLostError
from federation.party import as_party
from federation.protocol.clock import GRACE_SECONDS
from federation.protocol.effects import Admitted
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import ANSWERED
from federation.protocol.peers.membership import Membership
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.peers.runs import PAUSE_SECONDS, Runs
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.rows import LOBBY, Run
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Windows
from federation.protocol.waits.closing import LastReceipts
from federation.protocol.waits.judge import MISMATCH_SECONDS
from federation.protocol.waits.waiting import Wait, Waits
from federation.wire.frames import Whereabouts


class Admission(Wait[Admitted]):
    """Gives the run to be in, which may be the one that we are in. The leader's word goes first."""

    what, is_brisk = "the leader to let us into a run", True

    def __init__(self, waits: Waits, ledger: Ledger, runs: Runs, run: Run, leader: Peer, needs_leader: bool) -> None:
        super().__init__(waits, None, None)
        self._ledger, self._runs, self._run, self._leader, self._needs_leader = ledger, runs, run, leader, needs_leader
        self._choice: Admitted | None = None

    def end(self) -> None:
        self._listeners.remove(ANSWERED, self._wake)
        super().end()

    def _advance(self) -> bool:
        self._wait_for([self._leader])
        self._listeners.add(ANSWERED, self._wake)
        if self._choice is None:
            self._choice = self._by_the_leader() if self._leader.other_run else self._without_the_leader()
        if self._choice and self._choice.run == self._run.id:
            self._runs.on_entered(self._choice)
        return self._choice is not None

    def _result(self) -> Admitted:
        assert self._choice is not None
        return self._choice

    def _by_the_leader(self) -> Admitted | None:
        """It is in another run. But others may still need us in the one before, if we have not finished that."""
        answer, ours = self._runs.answers[self._leader], self._run
        if not self._may_be_needed_in(answer):
            invited = self._invitation_of(self._leader)
            return Admitted(invited or LOBBY) if invited or ours.id != LOBBY else None
        if answer.lingering and (answer.lingering == ours.id or answer.lingering in self._invitations()):
            return Admitted(answer.lingering, is_without_leader=True)
        if self._clock.now - self._leader.pinged_at >= PAUSE_SECONDS + (self._clock.now - self.began) / 20:
            self._leader.ping()
        return None

    def _may_be_needed_in(self, answer: Whereabouts) -> bool:
        ours = self._run
        if answer.lingering == "" or self._clock.now - self.began > self._clock.timeouts.join / 2:
            return False
        if ours.id != LOBBY:
            return answer.lingering in (None, ours.id) and not self._needs_leader
        return not ours.previous or ours.previous != (answer.lingering or answer.previous)

    def _without_the_leader(self) -> Admitted | None:
        """One that has finished the run is not going to answer. It has a moment, in case it has begun another."""
        if self._run.id == LOBBY:
            found = next(iter(self._invitations()), None)
        elif self._leader.answered:
            return Admitted(self._run.id)
        else:
            found = self._run.id if self._leader.has_finished() else None
        is_due = self._has_stood(self, found, GRACE_SECONDS) and not self._needs_leader
        return Admitted(found, is_without_leader=True) if found and is_due else None

    def _invitations(self) -> list[str]:
        return list(filter(None, map(self._invitation_of, self._runs.answers)))

    def _invitation_of(self, peer: Peer) -> str | None:
        return peer.other_run if self._runs.answers[peer].admits and peer.other_run != self._run.previous else None

    def _judge(self) -> None:
        leader, limit = self._leader, self._clock.timeouts.join
        if self._has_stood(leader, leader.mismatch, min(limit, MISMATCH_SECONDS)) and leader.mismatch:
            raise ConfigError(leader.mismatch, leader.party)
        if self._clock.now - self.began <= limit:
            return
        problem = "never came, or only to finish its last run"
        if leader.other_run:
            problem = f"has not left a run that we have finished; {FRESH_ADVICE}"
        error = self._explained(PeerLostError, f"the leader {problem} (timeouts.join is {limit:g} s)")
        if self._run.id == LOBBY or self._needs_leader:
            raise error
        self._ledger.log(f"going on with run {self._run.id}: {error}")
        self._choice = Admitted(self._run.id)


def admission(
    waits: Waits,
    ledger: Ledger,
    runs: Runs,
    peers: Peers,
    membership: Membership,
    run: Run,
    known: Admitted | None,
    needs_leader: bool,
) -> Admission | None:
    leader = peers[as_party(run.leader)]
    if not (known or leader is peers.me):
        return Admission(waits, ledger, runs, run, leader, needs_leader)
    # The leader greets everyone, so that those who wait, or are in an earlier run, hear of this one.
    for party in membership.others() if leader is peers.me else [leader.party]:
        peers[party].meet()
    runs.on_entered(known or Admitted(run.id))
    return None


class RunReceipts(LastReceipts):
    """A run that has ended sends nothing more, so it waits for every peer that may still want what it is owed."""

    what = "receipts before the run ends"

    def __init__(
        self, waits: Waits, windows: Windows, ledger: Ledger, arrivals: Arrivals, standing: StandingValues, run: Run
    ) -> None:
        super().__init__(waits, windows, ledger, arrivals)
        self._kept, self._leader = standing, run.leader
        """The leader is never left behind, since no new run can begin until it has finished this one."""

    def _advance(self) -> bool:
        if is_over := super()._advance():
            for peer, window in self._windows.items():
                if lacking := [each.row.header for each in window.unacknowledged()]:
                    last = caption(lacking[-1].name, lacking[-1].tag)
                    more = f", and {len(lacking) - 1:,} before it" if len(lacking) > 1 else ""
                    self._ledger.log(f"the run ends, though {peer.name} has not acknowledged {last}{more}")
        return is_over

    def _is_awaited(self, peer: Peer) -> bool:
        is_away = peer.farewell is not None or peer.has_ignored_pings(GRACE_SECONDS)
        is_excused = peer.is_excused and peer.name != self._leader
        # The receipts of one that has finished may be just behind its goodbye.
        is_over = peer.has_finished() and self._clock.now - peer.heard_at >= GRACE_SECONDS
        if peer in self._lost or is_over or (is_excused and is_away and not peer.has_finished()):
            return False
        return any(self._windows[peer].unacknowledged())

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        """A job that supersedes its values has said that a peer may miss them."""
        attempts = (each.row.header.attempt for each in self._windows[peer].unacknowledged())
        may_miss = peer.name != self._leader and all(self._kept.stands_for(peer.name, each) for each in attempts)
        if not (peer.has_finished() or may_miss):
            raise error
        self._lost.add(peer)
