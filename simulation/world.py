"""One run: a job, its sites and its faults, from one seed."""

import hashlib
import logging
import math
import random
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

from federation import Party
from federation.config import Config
from federation.config.broker import Broker as BrokerSettings
from federation.config.schema import Member
from federation.wire.envelope import Envelopes
from federation.wire.keyring import Keyring
from federation.wire.keys import PrivateKey
from simulation.broker import Broker
from simulation.checks import Checks
from simulation.faults import Faults
from simulation.job import ROGUE, TIMEOUTS, Job
from simulation.site import Site
from simulation.tasks import Process, Scheduler, Violation

_MOST_STEPS = 500_000
"""Several times what the longest run takes. It ends one that is busy and gets nowhere."""
_SESSION = "simulation"
_SECONDS_TO_FINISH = {False: 1000, True: 6000}
"""After the last fault, by whether a disk has lost values. Each of those costs some timeouts."""


@cache
def _key_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def _key_of(party: Party) -> tuple[PrivateKey, Path]:
    key, file = PrivateKey(hashlib.sha512(str(party).encode()).digest()), Path(_key_folder().name, str(party))
    file.write_text(key.reveal())
    return key, file


class World:
    def __init__(self, seed: int, on_trace: Callable[[str], None] | None = None) -> None:
        self.chance, self.scheduler, self._on_trace = random.Random(seed), Scheduler(), on_trace
        self.job = Job.draw(self.chance)
        self.may_lose_data = self.chance.random() < 0.2
        self.is_unsound = False
        """Whether a disk has lost or changed a party's records, after which a value may be lost with an error."""
        self.calm_at = self.recovered_at = self.scheduler.now + self.chance.choice([10, 20, 40])
        """When the last fault may begin, and when all have ended."""
        self.failures: dict[Process, str] = {}
        """The processes whose connections have ended for good, with what they logged."""
        self.faults = Faults(self)
        self.broker = Broker(self.scheduler, self.faults.mangle)
        self.sites = [Site(self, party, self._config_of(party)) for party in self.job.parties]
        self.checks = Checks(self)
        self._is_job_done = False

    def run(self) -> Counter[str]:
        """Returns the faults that it injected. Raises `Violation`, or whatever untyped error escaped the product."""
        scheduler, log = self.scheduler, logging.getLogger("federation")
        handlers, propagates = log.handlers, log.propagate
        log.handlers, log.propagate = [_Tracer(self)], False
        for site in self.sites:
            site.line.upload = site.line.usual_upload = self.chance.choice([math.inf, 100_000 * self.job.unit])
            scheduler.later(self.chance.choice([0, 0, 0, 2, 9]), site.start)
        scheduler.later(self.chance.random(), self.faults.strike)
        try:
            scheduler.run(
                lambda: (
                    self._has_ended()
                    or scheduler.steps > _MOST_STEPS
                    or scheduler.now > self.recovered_at + _SECONDS_TO_FINISH[self.is_unsound]
                )
            )
            if not self._has_ended():
                raise Violation(f"the job did not end after the faults had stopped: {self._describe_sites()}")
            self.checks.audit_logs()
            if scheduler.violation:
                raise scheduler.violation
        finally:
            self._unwind()
            log.handlers, log.propagate = handlers, propagates
        return self.faults.counts

    def is_calm(self) -> bool:
        return self.scheduler.now >= self.calm_at

    def is_job_done(self) -> bool:
        if self.scheduler.now > self.recovered_at:
            # A receiver that has given up on a lost value may hold its senders back for good.
            self._is_job_done |= all(
                (site.has_sent_all or (self.is_unsound and site.fed))
                and not (site.unfetched or site.leave_by)
                and site.edition >= self.job.editions
                for site in self.sites
            )
        return self._is_job_done

    def envelopes_of(self, party: Party, incarnation: bytes) -> Envelopes:
        everyone = [*self.job.parties, ROGUE]
        keys = Keyring(party, [_key_of(party)[0]], {each: _key_of(each)[0].public for each in everyone})
        return Envelopes(_SESSION, party, everyone, incarnation, keys if self.job.is_sealed else None)

    def trace(self, line: str) -> None:
        if self._on_trace:
            self._on_trace(f"{self.scheduler.now - 1000:9.4f} {line}")

    def _config_of(self, party: Party) -> Config:
        is_sealed = self.job.is_sealed
        members = [
            Member(each.role, each.party_id, _key_of(each)[0].public if is_sealed else None)
            for each in [*self.job.parties, ROGUE]
        ]
        return Config(
            _SESSION,
            party,
            tuple(members),
            private_key=_key_of(party)[1] if is_sealed else None,
            state_dir=Path("/state"),
            broker=BrokerSettings(url=("file:///simulated",)),
            timeouts=TIMEOUTS,
            resume=True,
        )

    def _has_ended(self) -> bool:
        return self._is_job_done and all(site.is_finished and site.process.is_dead for site in self.sites)

    def _describe_sites(self) -> str:
        lines = []
        for site in self.sites:
            lacking = [(str(each.sender), each.tag) for each in site.unfetched]
            progress = f"lacks {lacking}, is at edition {site.edition}, and has sent all: {site.has_sent_all}"
            lines.append(f"{site.party} is in {site.calls}, {progress}")
        return "; ".join(lines)

    def _unwind(self) -> None:
        self._on_trace = None
        for site in self.sites:
            site.is_finished = True
            site.kill(away=0)
            for task in site.process.tasks:
                task.resume()


class _Tracer(logging.Handler):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def emit(self, record: logging.LogRecord) -> None:
        self._world.trace(f"{record.levelname} {' '.join(record.getMessage().split())}")
        if record.getMessage().startswith("the connection failed") and (task := self._world.scheduler.current):
            self._world.failures[task.process] = record.getMessage()
        if (
            record.exc_info
            and record.exc_info[1]
            and (task := self._world.scheduler.current)
            and not task.process.is_dead
        ):
            self._world.scheduler.violation = self._world.scheduler.violation or record.exc_info[1]
