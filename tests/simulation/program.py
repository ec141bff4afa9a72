"""What a careful user would write for one site.

It has a `sender`, a `receiver` and, for `news`, a third thread. Each tries again after an error, and a new process
repeats all its sends under `resume`.
"""

import math
import random
from dataclasses import replace
from functools import partial

from federation import CorruptDataError, Federation, FederationError
from federation.config import Config
from federation.config.schema import Staging
from tests.simulation.calls import Calls
from tests.simulation.checks import Checks
from tests.simulation.faults import Faults
from tests.simulation.job import EGRESS, GET_SECONDS
from tests.simulation.machine import SimulatedSystem
from tests.simulation.news import News
from tests.simulation.receiver import Receiver
from tests.simulation.scene import Scene
from tests.simulation.sender import Sender
from tests.simulation.site import Site
from tests.simulation.tasks import Process


class Program:
    def __init__(self, scene: Scene, site: Site, checks: Checks, faults: Faults) -> None:
        self._scene, self._site, self._checks, self._faults = scene, site, checks, faults
        self._calls = calls = Calls(scene, site, checks)
        self._news = news = News(scene, site, calls, checks.excuses, faults)
        self._sender = Sender(scene, site, calls, checks, faults, news)
        self._receiver = Receiver(scene, site, calls, checks, news)

    def start(self) -> None:
        site = self._site
        site.process, site.fed, site.leave_by, site.calls = Process(self._scene.scheduler), None, None, {}
        site.has_sent_all = False
        self._choose_settings(self._scene.chance)
        site.process.spawn(partial(self._main, site.process))

    def _kill_if_running(self, process: Process) -> None:
        if process is self._site.process:
            self._site.kill(away=1)

    def _choose_settings(self, chance: random.Random) -> None:
        site, job = self._site, self._scene.job
        limit = max(site.least_limit, job.smallest_limit() * (25 if site.is_roomy else chance.choice([1, 2, 10])))
        backlog = chance.choice([0, 20_000 * job.unit, 1 << 30, 1 << 30])
        window = chance.choice([4096, 16_384, 1 << 20]) * job.unit
        keep_tags, keep_for = 1000 if site.is_roomy else chance.choice([0, 1, 2]), chance.choice([None, None, 0, 3])
        site.config = replace(
            self._scene.operators.applied_to(site.config),
            max_message_size=chance.choice([4096, 4096, 8192]) * job.unit,
            window=window,
            compress=chance.random() < 0.9,
            staging=Staging(limit, backlog, keep_tags, job.fsync, keep_for),
            egress=EGRESS if job.has_egress else None,
        )
        site.smallest_limit, site.largest_limit = min(site.smallest_limit, limit), max(site.largest_limit, limit)
        site.largest_share = max(site.largest_share, window + backlog)

    def _main(self, process: Process) -> None:
        scene, site = self._scene, self._site
        hooks = partial(self._faults.before_disk, site, process), partial(self._faults.before_publish, site, process)
        try:
            system = SimulatedSystem(site, *hooks)
            fed = site.fed = Federation(site.config, None, system, self._read_party_file)
        except FederationError as error:
            process.check()
            self._checks.on_connect_error(site, error)
            if isinstance(error, CorruptDataError):  # As its operator would.
                site.volume.clear()
            return site.kill(away=1)
        site.absent_until, site.connections = scene.scheduler.now, site.connections + 1
        for work in () if scene.has_done_job else (self._sender.run, self._receiver.run, self._news.follow):
            process.spawn(partial(work, fed, process))
        while not (site.leave_by or self._checks.is_job_done()):
            if not scene.operators.is_up_to_date(site) or scene.chance.random() < 0.02:
                self._reload(fed)
            process.sleep(0.5)
        if not site.leave_by and scene.job.server == site.party and not scene.is_unsound:
            self._receiver.serve_to_the_end(fed, process)
        site.absent_until = math.inf
        site.is_finished = site.leave_by is None
        how = site.leave_by = site.leave_by or scene.chance.choice(["close", "destroy"])
        if scene.is_unsound:  # A peer that gave up on a lost value may never make room.
            scene.scheduler.later(10 * GET_SECONDS, partial(self._kill_if_running, process))
        with self._calls.calling("main", how) as errors:
            fed.abort("told to") if how == "abort" else fed.close() if how == "close" else fed.destroy()
        if how == "destroy" and not errors:
            self._checks.space.on_destroyed(site)
        elif how == "destroy":
            with self._calls.calling("main", "close"):
                fed.close()
        site.kill(away=scene.chance.choice([0.1, 3]))

    def _read_party_file(self) -> Config:
        self._read = self._scene.operators.applied_to(self._site.config)
        return self._read

    def _reload(self, fed: Federation) -> None:
        site = self._site
        records = self._checks.audits.reloads_of(site)
        with self._calls.calling("main", "reload"):
            fed.reload()
            if self._read == site.config and self._checks.audits.reloads_of(site) > records:
                self._scene.scheduler.violate(f"{site.party} logged its keys again, though nothing had changed")
            site.config = self._read
