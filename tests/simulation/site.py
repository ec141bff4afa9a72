"""One party of a job that uses `connect`: its machine, its settings, and how far it has come."""

import math
from collections import deque
from pathlib import Path

from federation import Federation, Party
from federation.config import Config
from federation.config.broker import Broker
from tests.simulation.job import SESSION, TIMEOUTS, Job, Transfer
from tests.simulation.machine import Machine
from tests.simulation.stage import Stage


class Site(Machine):
    def __init__(self, stage: Stage, party: Party, job: Job) -> None:
        super().__init__(stage, party)
        broker = Broker(url=("file:///simulated",))
        self.config = Config(
            SESSION, party, (), state_dir=Path("/state"), broker=broker, timeouts=TIMEOUTS, resume=True
        )
        """What its running process has taken."""
        self.is_roomy = False
        """Whether it never lacks the room to keep a value."""
        self.largest_limit = self.largest_share = self.least_limit = 0
        self.smallest_limit = 1 << 62
        self.fed: Federation | None = None
        self.absent_until, self.connections = math.inf, 0
        self.leave_by: str | None = None
        """Asks the process to `close` or `abort`, and to start again."""
        self.calls: dict[str, tuple[str, float, tuple[Party, ...]]] = {}
        """By thread: the call that it is in, since when, and with whom."""
        self.has_sent_all = False
        self.unfetched = deque(each for each in job.transfers if party in each.receivers)
        self.fetched: list[Transfer] = []
        self.maybe_fetched: set[Transfer] = set()
        """A call for them ended with their process, or went on without them."""
        self.edition = 0
        """The latest news that it has sent or worked through, as its checkpoint says."""

    def kill(self, away: float) -> None:
        if not self.process.is_dead:
            super().kill(away)
            self.fed, self.has_sent_all, self.absent_until = None, False, math.inf
