"""A world of `connect`: a job, its sites and its faults, from one seed."""

import math
from collections import Counter
from collections.abc import Callable

from tests.simulation.checks import Checks
from tests.simulation.faults import Faults
from tests.simulation.machine import playing
from tests.simulation.program import Program
from tests.simulation.scene import Scene
from tests.simulation.tasks import Violation

_MOST_STEPS = 500_000
"""Several times what the longest run takes. It ends one that is busy and gets nowhere."""
_SECONDS_TO_FINISH = {False: 700, True: 6000}
"""After the last fault, by whether a disk has lost values. Each of those costs some timeouts."""


class World:
    def __init__(self, seed: int, on_trace: Callable[[str], None] | None = None) -> None:
        self._scene = scene = Scene(seed, on_trace)
        self.checks = Checks(scene)
        self._faults = Faults(scene, self.checks)
        for site in scene.sites:
            site.is_roomy = scene.chance.random() < 0.2
            site.start = Program(scene, site, self.checks, self._faults).start

    def run(self) -> Counter[str]:
        """Returns the faults that it injected. Raises `Violation`, or whatever untyped error escaped the product."""
        scene, scheduler = self._scene, self._scene.scheduler
        for site in scene.sites:
            site.line.upload = site.line.usual_upload = scene.chance.choice([math.inf, 100_000 * scene.job.unit])
            scheduler.later(scene.chance.choice([0, 0, 0, 2, 9]), site.start)
        self._faults.begin()
        with playing(scene, scene.sites, self._on_log):
            scheduler.run(
                lambda: (
                    self._has_ended()
                    or scheduler.steps > _MOST_STEPS
                    or scheduler.now > scene.recovered_at + _SECONDS_TO_FINISH[scene.is_unsound]
                )
            )
            if not self._has_ended():
                raise Violation(f"the job did not end after the faults had stopped: {self._describe_sites()}")
            self.checks.audits.check()
            if scheduler.violation:
                raise scheduler.violation
        return self._faults.counts

    def _on_log(self, line: str) -> None:
        self.checks.excuses.on_log(line)
        if line.startswith("the connection failed") and (task := self._scene.scheduler.current):
            self._scene.failures[task.process] = line

    def _has_ended(self) -> bool:
        return self._scene.has_done_job and all(site.is_finished and site.process.is_dead for site in self._scene.sites)

    def _describe_sites(self) -> str:
        lines = []
        for site in self._scene.sites:
            lacking = [(str(each.sender), each.tag) for each in site.unfetched][:5]
            progress = f"lacks {lacking}, is at edition {site.edition}, has sent all: {site.has_sent_all}"
            held = [] if self._scene.is_unsound else self.checks.space.held_by(site)[:2]
            lines.append(f"{site.party} is in {site.calls}, {progress}, and holds {held}")
        return "; ".join(lines)
