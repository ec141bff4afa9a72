"""A run for a program that knows nothing of checkpoints: all the parties start it together, and none can come back.

Each process shows the leader a random number, and the leader answers once it has everyone's. A process whose number is
not in that answer has come too late for this run. It tells the others, and waits for the next.
"""

from collections.abc import Callable
from dataclasses import replace
from threading import Event
from typing import Any

from federation.config import Config
from federation.connection import Federation
from federation.errors import CorruptDataError, FederationError, PeerAbortedError, PeerLostError
from federation.party import Party
from federation.protocol.rows import Label
from federation.runs.entering import Entrance, is_fresh_asked
from federation.runtime import log
from federation.runtime.dialogue import Dialogue
from federation.runtime.lifetime import Lifetime

_START = "fedbus.start"
_TOO_LATE = "it was started again"


class Together(Federation):
    """The first party leads."""

    def __init__(self, config: Config, instead_of: str) -> None:
        self._leader = config.everyone[0]
        self._entrance = Entrance(
            self._leader, Event(), is_fresh=is_fresh_asked(), resumes=False, instead_of=instead_of
        )
        super().__init__(replace(config, resume=False))
        self._dialogue = Dialogue(self._life)
        self.run_id = self._dialogue.run

    def first_of(self, parties: list[Party], is_wanted: Callable[[Label], bool], timeout: float) -> Label:
        """Waits until one of them has sent a value that is wanted, and leaves that unfetched."""
        downloads, deadline = self._life.endpoint.downloads, self._system.now() + timeout
        for _, row in downloads.await_any(parties, is_wanted, deadline, needs_all=True):
            return row.label
        raise PeerLostError("all the parties that could have sent it have finished")

    def _open(self, engine: Any) -> Lifetime:
        return self._entrance.enter(self._config, self._system, engine)

    def _meet(self) -> bool:
        """False if we are too late."""
        try:
            is_in_time = self._lead() if self.party == self._leader else self._follow()
        except BaseException:
            self._life.discard()  # The others go on waiting, since we may well be started again.
            raise
        if not is_in_time:
            self.abort(_TOO_LATE)
        return is_in_time

    def _lead(self) -> bool:
        others = self.parties()
        try:
            self._dialogue.send(self.get(_START, 0, others), _START, "0", others)
        except FederationError as error:
            problem = f"{error.peer} has not joined" if error.peer else f"the leader met {type(error).__name__}"
            self._dialogue.send(problem, _START, "0", [party for party in others if party != error.peer])
            self.abort(problem)
            raise
        return True

    def _follow(self) -> bool:
        self._dialogue.send(number := self._system.random_bytes(16), _START, "0", [self._leader])
        try:
            (answer,) = self.get(_START, 0, self._leader)
        except (PeerAbortedError, PeerLostError, CorruptDataError):
            return False  # The last says that the answer went to an earlier process.
        if isinstance(answer, str):
            raise PeerLostError(f"the leader has given up: {answer!r:.200}", self._leader)
        return isinstance(answer, list) and number in answer


def start_together(config: Config) -> Together:
    """Returns once every party has called it."""
    instead_of = ""
    while not (fed := Together(config, instead_of))._meet():
        log.warning("run %s cannot take us in, so we wait until %s is started again", fed.run_id, config.everyone[0])
        instead_of = fed.run_id
    return fed
