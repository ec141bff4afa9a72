"""A world of `join`: a program, the services that run it and their faults, from one seed."""

from collections import Counter
from collections.abc import Callable, Sequence

from federation import Party
from tests.simulation.broker import Broker
from tests.simulation.job import Job
from tests.simulation.operators import Operators
from tests.simulation.runs.checks import Checks
from tests.simulation.runs.faults import Faults, FaultsInSums
from tests.simulation.runs.programs import Averaging, Program, Swap
from tests.simulation.runs.service import Service
from tests.simulation.runs.sums import Summing
from tests.simulation.stage import Stage
from tests.simulation.tasks import Violation

_MOST_STEPS = 300_000
_SECONDS_TO_FINISH = 300
"""After the last fault, for the run that was hit and a whole new one."""


class WorldOfRuns(Stage):
    _sizes: Sequence[int] = 2, 2, 3, 3, 4
    _programs: Sequence[type[Program]] = Swap, Averaging
    _faults, _stormy_seconds = Faults, (15, 30, 45)

    def __init__(self, seed: int, on_trace: Callable[[str], None] | None = None) -> None:
        super().__init__(f"runs {seed}", on_trace)
        chance = self.chance
        parties = [Party("site", number) for number in range(chance.choice(self._sizes))]
        self.job = Job(parties, 1, chance.random() < 0.5, chance.choice([None, None, None, True]), False, None)
        self.program = chance.choice(self._programs)(parties, chance)
        self.calm_at = self.recovered_at = self.scheduler.now + chance.choice(self._stormy_seconds)
        self.operators, self.faults, self.checks = Operators(self.job), self._faults(self), Checks(self)
        self.broker = Broker(self.scheduler, self.faults.mangle)
        self.services = [Service(self, party) for party in parties]
        self.leader = self.services[0] if chance.random() < 0.8 else self.services[-1]

    def run(self) -> Counter[str]:
        """Returns the faults that it injected. Raises `Violation`, or whatever untyped error escaped the product."""
        scheduler, checks = self.scheduler, self.checks
        for service in self.services:
            scheduler.later(self.chance.choice([0, 0, 0, 2, 9]), service.start)
        scheduler.later(self.chance.random(), self.faults.strike)
        with self._playing(self.services):
            scheduler.run(
                lambda: (
                    checks.has_recovered
                    or scheduler.steps > _MOST_STEPS
                    or scheduler.now > self.recovered_at + _SECONDS_TO_FINISH
                )
            )
            if not checks.has_recovered:
                places = "; ".join(f"{each.party} last said: {each.last_words}" for each in self.services)
                raise Violation(f"no run ended for everyone after the faults had stopped: {places}")
        return self.faults.counts

    def on_log(self, line: str) -> None:
        if line.startswith("the connection failed") and "the leader has started over" not in line:
            self.scheduler.violate(line)
        if "there is no room to keep all" in line and (task := self.scheduler.current):
            for service in self.services:
                if service.process is task.process:
                    self.checks.on_out_of_room(service)


class WorldOfSums(WorldOfRuns):
    _sizes, _programs = (3, 4, 5, 5, 6), (Summing,)
    _faults, _stormy_seconds = FaultsInSums, (30, 45, 60)
