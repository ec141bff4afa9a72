"""A world of `connect`: a job, its sites and its faults, from one seed."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from federation import Party
from federation.config import Config
from federation.config.broker import Broker as BrokerSettings
from tests.simulation.audits import Audits
from tests.simulation.broker import Broker
from tests.simulation.checks import Checks
from tests.simulation.faults import Faults
from tests.simulation.job import SESSION, TIMEOUTS, Job
from tests.simulation.operators import Operators
from tests.simulation.site import Site
from tests.simulation.space import Space
from tests.simulation.stage import Stage
from tests.simulation.tasks import Process, Violation

_MOST_STEPS = 500_000
"""Several times what the longest run takes. It ends one that is busy and gets nowhere."""
_SECONDS_TO_FINISH = {False: 700, True: 6000}
"""After the last fault, by whether a disk has lost values. Each of those costs some timeouts."""


class World(Stage):
    def __init__(self, seed: int, on_trace: Callable[[str], None] | None = None) -> None:
        super().__init__(seed, on_trace)
        self.job = Job.draw(self.chance)
        self.may_lose_data = self.chance.random() < 0.2
        self.may_forget = self.chance.random() < 0.7
        """Whether a party may lose its disk, or its last records to a power cut."""
        self.is_unsound = False
        """Whether a party's records were damaged, or lost under `fsync: false`. Few promises hold after that."""
        self.calm_at = self.recovered_at = self.scheduler.now + self.chance.choice([10, 20, 40])
        self.failures: dict[Process, str] = {}
        """The processes whose connections have ended for good, with what they logged."""
        self.operators, self.faults = Operators(self.job), Faults(self)
        self.broker = Broker(self.scheduler, self.faults.mangle)
        self.sites = [Site(self, party, self._config_of(party)) for party in self.job.parties]
        self.checks, self.space, self.audits = Checks(self), Space(self), Audits(self)
        self.has_done_job, self.done_at = False, math.inf

    def run(self) -> Counter[str]:
        """Returns the faults that it injected. Raises `Violation`, or whatever untyped error escaped the product."""
        scheduler = self.scheduler
        for site in self.sites:
            site.line.upload = site.line.usual_upload = self.chance.choice([math.inf, 100_000 * self.job.unit])
            scheduler.later(self.chance.choice([0, 0, 0, 2, 9]), site.start)
        self.faults.begin()
        with self._playing(self.sites):
            scheduler.run(
                lambda: (
                    self._has_ended()
                    or scheduler.steps > _MOST_STEPS
                    or scheduler.now > self.recovered_at + _SECONDS_TO_FINISH[self.is_unsound]
                )
            )
            if not self._has_ended():
                raise Violation(f"the job did not end after the faults had stopped: {self._describe_sites()}")
            self.audits.check()
            if scheduler.violation:
                raise scheduler.violation
        return self.faults.counts

    def is_job_done(self) -> bool:
        """That takes all space to be free again, too."""
        if not self.has_done_job and self.scheduler.now > self.recovered_at and all(map(Site.is_done, self.sites)):
            self.has_done_job = self.is_unsound or not any(map(self.space.held_by, self.sites))
            self.done_at = self.scheduler.now
        return self.has_done_job

    def on_log(self, line: str) -> None:
        self.checks.on_log(line)
        if line.startswith("the connection failed") and (task := self.scheduler.current):
            self.failures[task.process] = line

    def _config_of(self, party: Party) -> Config:
        broker = BrokerSettings(url=("file:///simulated",))
        return Config(SESSION, party, (), state_dir=Path("/state"), broker=broker, timeouts=TIMEOUTS, resume=True)

    def _has_ended(self) -> bool:
        return self.has_done_job and all(site.is_finished and site.process.is_dead for site in self.sites)

    def _describe_sites(self) -> str:
        lines = []
        for site in self.sites:
            lacking = [(str(each.sender), each.tag) for each in site.receiver.unfetched][:5]
            progress = f"lacks {lacking}, is at edition {site.news.edition}, has sent all: {site.sender.is_done}"
            held = [] if self.is_unsound else self.space.held_by(site)[:2]
            lines.append(f"{site.party} is in {site.calls}, {progress}, and holds {held}")
        return "; ".join(lines)
