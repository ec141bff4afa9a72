"""One party of a job that uses `connect`.

Its program is what a careful user would write. It has a `sender`, a `receiver` and, for `news`, a third thread. Each
tries again after an error, and a new process repeats all its sends under `resume`.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from federation import CorruptDataError, Federation, FederationError, Party
from federation.config import Config
from federation.config.schema import Staging
from tests.simulation.job import EGRESS, GET_SECONDS
from tests.simulation.machine import Machine, SimulatedSystem
from tests.simulation.news import News
from tests.simulation.receiver import Receiver
from tests.simulation.sender import Sender
from tests.simulation.tasks import Process

if TYPE_CHECKING:
    from tests.simulation.world import World

_TRIES_WHEN_UNSOUND = 2


class Site(Machine):
    def __init__(self, world: "World", party: Party, config: Config) -> None:
        super().__init__(world, party)
        self.world, self.config = world, config
        """The last is what its running process has taken."""
        self.fed: Federation | None = None
        self.is_roomy = world.chance.random() < 0.2
        """Whether it never lacks the room to keep a value."""
        self.largest_limit = self.largest_share = self.least_limit = 0
        self.smallest_limit = 1 << 62
        self.sender, self.receiver, self.news = Sender(self), Receiver(self), News(self)
        self.leave_by: str | None = None
        """Asks the process to `close` or `abort`, and to start again."""
        self.calls: dict[str, tuple[str, float, tuple[Party, ...]]] = {}
        """By thread: the call that it is in, since when, and with whom."""
        self._tries: dict[object, int] = {}

    def start(self) -> None:
        self.process, self.fed, self.leave_by, self.calls = Process(self.world.scheduler), None, None, {}
        self.sender.is_done = False
        self._choose_settings(self.world.chance)
        self.process.spawn(partial(self._main, self.process))

    def kill(self, away: float) -> None:
        if not self.process.is_dead:
            super().kill(away)
            self.fed, self.sender.is_done = None, False
            self.world.checks.note_absence(self.party)

    def is_up_to_date(self) -> bool:
        return self.process.is_dead or self.config == self.world.operators.applied_to(self.config)

    def is_done(self) -> bool:
        # A receiver that has given up on a lost value may hold its senders back for good.
        has_sent_all = self.sender.is_done or (self.world.is_unsound and self.fed is not None)
        return has_sent_all and not (self.receiver.unfetched or self.leave_by) and self.news.is_done()

    @contextmanager
    def calling(self, thread: str, call: str, parties: tuple[Party, ...] = ()) -> Iterator[list[FederationError]]:
        """Yields a list, which takes the call's error. Any other kind of exception ends the run."""
        errors: list[FederationError] = []
        calls, process, began = self.calls, self.process, self.world.scheduler.now
        calls[thread] = call, began, parties
        try:
            yield errors
        except FederationError as error:
            process.check()
            errors.append(error)
            self.world.trace(f"{self.party} {call}: {type(error).__name__}: {' '.join(str(error).split())}")
            self.world.checks.on_error(self, call, began, error)
            if (
                "the connection failed" in str(error)
                or "it was deleted" in str(error)
                or process in self.world.failures
            ):
                self.leave_by = self.leave_by or "abort"
        finally:
            del calls[thread]

    def gives_up(self, task: object) -> bool:
        """Where records were damaged or never synced, trying again may never help."""
        if self.world.is_unsound and self.world.is_calm():
            self._tries[task] = self._tries.get(task, 0) + 1
        return self._tries.get(task, 0) > _TRIES_WHEN_UNSOUND

    def on_full_staging(self) -> None:
        self._tries["room"] = tries = self._tries.get("room", 0) + 1
        if tries % 3 == 0:  # As the error advises.
            self.least_limit, self.leave_by = 10 * self.world.job.smallest_limit(), self.leave_by or "abort"

    def progress(self) -> Callable[[Any], None] | None:
        return partial(self.world.checks.on_progress, self) if self.world.chance.random() < 0.15 else None

    def _kill_if_running(self, process: Process) -> None:
        if process is self.process:
            self.kill(away=1)

    def _choose_settings(self, chance: random.Random) -> None:
        job = self.world.job
        limit = max(self.least_limit, job.smallest_limit() * (25 if self.is_roomy else chance.choice([1, 2, 10])))
        backlog = chance.choice([0, 20_000 * job.unit, 1 << 30, 1 << 30])
        window = chance.choice([4096, 16_384, 1 << 20]) * job.unit
        keep_tags, keep_for = 1000 if self.is_roomy else chance.choice([0, 1, 2]), chance.choice([None, None, 0, 3])
        self.config = replace(
            self.world.operators.applied_to(self.config),
            max_message_size=chance.choice([4096, 4096, 8192]) * job.unit,
            window=window,
            compress=chance.random() < 0.9,
            staging=Staging(limit, backlog, keep_tags, job.fsync, keep_for),
            egress=EGRESS if job.has_egress else None,
        )
        self.smallest_limit, self.largest_limit = min(self.smallest_limit, limit), max(self.largest_limit, limit)
        self.largest_share = max(self.largest_share, window + backlog)

    def _main(self, process: Process) -> None:
        world = self.world
        hooks = partial(world.faults.before_disk, self, process), partial(world.faults.before_publish, self, process)
        try:
            system = SimulatedSystem(self, world.broker, *hooks)
            fed = self.fed = Federation(self.config, None, system, self._read_party_file)
        except FederationError as error:
            process.check()
            world.checks.on_connect_error(self, error)
            if isinstance(error, CorruptDataError):  # As its operator would.
                self.volume.clear()
            return self.kill(away=1)
        world.checks.note_presence(self.party)
        for work in () if world.has_done_job else (self.sender.run, self.receiver.run, self.news.follow):
            process.spawn(partial(work, fed, process))
        while not (self.leave_by or world.is_job_done()):
            if not self.is_up_to_date() or world.chance.random() < 0.02:
                self._reload(fed)
            process.sleep(0.5)
        if not self.leave_by and world.job.server == self.party and not world.is_unsound:
            self.receiver.serve_to_the_end(fed, process)
        world.checks.note_absence(self.party)
        self.is_finished = self.leave_by is None
        how = self.leave_by = self.leave_by or world.chance.choice(["close", "destroy"])
        if world.is_unsound:  # A peer that gave up on a lost value may never make room.
            world.scheduler.later(10 * GET_SECONDS, partial(self._kill_if_running, process))
        with self.calling("main", how) as errors:
            fed.abort("told to") if how == "abort" else fed.close() if how == "close" else fed.destroy()
        if how == "destroy" and not errors:
            world.space.on_destroyed(self)
        elif how == "destroy":
            with self.calling("main", "close"):
                fed.close()
        self.kill(away=world.chance.choice([0.1, 3]))

    def _read_party_file(self) -> Config:
        self._read = self.world.operators.applied_to(self.config)
        return self._read

    def _reload(self, fed: Federation) -> None:
        records = self.world.audits.reloads_of(self)
        with self.calling("main", "reload"):
            fed.reload()
            if self._read == self.config and self.world.audits.reloads_of(self) > records:
                self.world.scheduler.violate(f"{self.party} logged its keys again, though nothing had changed")
            self.config = self._read
