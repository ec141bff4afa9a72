"""`join`: the wait to learn which run is the current one."""

from federation.errors import ConfigError, PeerLostError
from federation.protocol.clock import GRACE_SECONDS
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import ANSWERED
from federation.protocol.peers.presence import Peer
from federation.protocol.peers.runs import Runs
from federation.protocol.rows import LOBBY, Run
from federation.protocol.waits.judge import MISMATCH_SECONDS
from federation.protocol.waits.waiting import Wait, Waits


class Admission(Wait[str]):
    """Gives the id of the run to be in, which may be the one that we are in. The leader's word goes first."""

    what = "the leader to let us into a run"

    def __init__(self, waits: Waits, ledger: Ledger, runs: Runs, run: Run, leader: Peer, needs_leader: bool) -> None:
        super().__init__(waits, None, None)
        self._ledger, self._runs, self._run, self._leader, self._needs_leader = ledger, runs, run, leader, needs_leader
        self._choice = ""

    def end(self) -> None:
        self._listeners.remove(ANSWERED, self._wake)
        super().end()

    def _advance(self) -> bool:
        self._wait_for([self._leader])
        self._listeners.add(ANSWERED, self._wake)
        self._choice = self._choice or self._by_the_leader() or self._without_the_leader()
        if self._choice == self._run.id:
            self._runs.on_entered()
        return bool(self._choice)

    def _result(self) -> str:
        return self._choice

    def _by_the_leader(self) -> str:
        if self._leader.other_run:
            return self._invitation_of(self._leader) or ("" if self._run.id == LOBBY else LOBBY)
        return self._run.id if self._leader.answered and self._run.id != LOBBY else ""

    def _without_the_leader(self) -> str:
        """One that has finished the run is not going to answer. It has a moment, in case it has begun another."""
        if self._run.id == LOBBY:
            found = next(filter(None, map(self._invitation_of, self._runs.answers)), "")
        else:
            found = self._run.id if self._leader.has_finished() else ""
        return found if self._has_stood(self, found, GRACE_SECONDS) and not self._needs_leader else ""

    def _invitation_of(self, peer: Peer) -> str:
        return peer.other_run if self._runs.answers[peer].admits and peer.other_run != self._run.previous else ""

    def _judge(self) -> None:
        leader, limit = self._leader, self._clock.timeouts.join
        if self._has_stood(leader, leader.mismatch, min(limit, MISMATCH_SECONDS)) and leader.mismatch:
            raise ConfigError(leader.mismatch, leader.party)
        if self._clock.now - self.began <= limit:
            return
        problem = "is still in a run that we have finished" if leader.other_run else "never came"
        error = self._explained(PeerLostError, f"the leader {problem} (timeouts.join is {limit:g} s)")
        if self._run.id == LOBBY or self._needs_leader:
            raise error
        self._ledger.log(f"going on with run {self._run.id}: {error}")
        self._choice = self._run.id
