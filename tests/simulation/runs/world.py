"""A world of `join`: a program, the services that run it and their faults, from one seed."""

from collections import Counter
from collections.abc import Callable, Sequence

from tests.simulation.machine import playing
from tests.simulation.runs.checks import Checks
from tests.simulation.runs.faults import Faults, FaultsInSums
from tests.simulation.runs.manager import Manager
from tests.simulation.runs.programs import Averaging, Program, Swap
from tests.simulation.runs.scene import Scene
from tests.simulation.runs.sums import Summing
from tests.simulation.tasks import Violation

_MOST_STEPS = 300_000
_SECONDS_TO_FINISH = 300
"""After the last fault, for the run that was hit and a whole new one."""


class WorldOfRuns:
    _sizes: Sequence[int] = 2, 2, 3, 3, 4
    _programs: Sequence[type[Program]] = Swap, Averaging
    _faults, _stormy_seconds = Faults, (15, 30, 45)

    def __init__(self, seed: int, on_trace: Callable[[str], None] | None = None) -> None:
        self._scene = scene = Scene(seed, on_trace, self._sizes)
        chance = scene.chance
        program = chance.choice(self._programs)(scene.job.parties, chance)
        scene.calm_at = scene.recovered_at = scene.scheduler.now + chance.choice(self._stormy_seconds)
        self.checks = Checks(scene, program.can_do_without_disk_of)
        self.faults = self._faults(scene, self.checks)
        scene.leader = scene.services[0 if chance.random() < 0.8 else -1]
        for service in scene.services:
            service.start = Manager(scene, service, program, self.checks, self.faults).start

    def run(self) -> Counter[str]:
        """Returns the faults that it injected. Raises `Violation`, or whatever untyped error escaped the product."""
        scene, scheduler, checks = self._scene, self._scene.scheduler, self.checks
        for service in scene.services:
            scheduler.later(scene.chance.choice([0, 0, 0, 2, 9]), service.start)
        scheduler.later(scene.chance.random(), self.faults.strike)
        with playing(scene, scene.services, self._on_log):
            scheduler.run(
                lambda: (
                    checks.has_recovered
                    or scheduler.steps > _MOST_STEPS
                    or scheduler.now > scene.recovered_at + _SECONDS_TO_FINISH
                )
            )
            if not checks.has_recovered:
                places = "; ".join(f"{each.party} last said: {each.last_words}" for each in scene.services)
                raise Violation(f"no run ended for everyone after the faults had stopped: {places}")
        return self.faults.counts

    def _on_log(self, line: str) -> None:
        if line.startswith("the connection failed") and "the leader has started over" not in line:
            self._scene.scheduler.violate(line)
        if "there is no room to keep all" in line and (task := self._scene.scheduler.current):
            for service in self._scene.services:
                if service.process is task.process:
                    self.checks.on_out_of_room(service)


class WorldOfSums(WorldOfRuns):
    _sizes, _programs = (3, 4, 5, 5, 6), (Summing,)
    _faults, _stormy_seconds = FaultsInSums, (30, 45, 60)
