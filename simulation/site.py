"""One party: its disk and line, which last, and its processes, which come and go.

Its program is what a careful user would write. One thread sends and one fetches. Each tries again after an error, and
a new process repeats all its sends under `resume`.
"""

import atexit
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from federation import (
    BrokerError,
    CorruptDataError,
    DuplicateTransferError,
    Federation,
    FederationError,
    LimitError,
    Party,
    PeerLostError,
    TransferTimeoutError,
    UnsafePayloadError,
)
from federation.config import Config
from federation.config.schema import Staging
from federation.runtime.system import System
from federation.staging.journal import Thresholds
from simulation.broker import Line, SimulatedBackend
from simulation.disk import SimulatedDisk, Volume
from simulation.job import TIMEOUTS, Kind, SourceError, Transfer
from simulation.tasks import Process, SimulatedLock, SimulatedSignal

if TYPE_CHECKING:
    from simulation.world import World

GET_SECONDS = 5 * TIMEOUTS.peer
_TRIES_WHEN_UNSOUND = 2


class SimulatedSystem(System):
    def __init__(self, site: "Site", process: Process) -> None:
        world = site.world
        super().__init__(SimulatedDisk(site.volume, process, partial(world.faults.before_disk, site, process)))
        self.thresholds = Thresholds(stale_bytes=4096, recent_names=8, buckets=4)
        self.now = self.wall_clock = lambda: world.scheduler.now
        self.random_bytes = world.chance.randbytes
        self.lock, self.signal = partial(SimulatedLock, process), partial(SimulatedSignal, process)
        before_publish = partial(world.faults.before_publish, site, process)
        self.open_backend = lambda settings: SimulatedBackend(
            settings, world.broker, site.line, process, before_publish
        )
        self._process = process

    def spawn(self, name: str, work: Callable[[], None]) -> Callable[[float], None]:
        return self._process.spawn(work)


class Site:
    def __init__(self, world: "World", party: Party, config: Config) -> None:
        self.world, self.party, self.config = world, party, config
        self.volume, self.line = Volume(capacity=1 << 40), Line(str(party))
        self.process = Process(world.scheduler)
        self.process.kill()
        self.fed: Federation | None = None
        self.edition = 0
        """The latest that it has sent or fetched, as its checkpoint says."""
        self.largest_limit = self.largest_share = self.least_limit = 0
        self.unfetched = deque(each for each in world.job.transfers if party in each.receivers)
        self.fetched: list[Transfer] = []
        self.maybe_fetched: set[Transfer] = set()
        """A call for them ended with their process, or went on without them."""
        self.has_sent_all = self.is_finished = False
        self.leave_by: str | None = None
        """Asks the process to `close` or `abort`, and to start again."""
        self.calls: dict[str, tuple[str, float, tuple[Party, ...]]] = {}
        """By thread: the call that it is in, since when, and with whom."""
        self._tries: dict[object, int] = {}

    def start(self) -> None:
        self.process, self.fed, self.leave_by, self.calls = Process(self.world.scheduler), None, None, {}
        self.has_sent_all = False
        self._choose_settings(self.world.chance)
        self.process.spawn(partial(self._main, self.process))

    def kill(self, away: float) -> None:
        if not self.process.is_dead:
            self.process.kill()
            self.line.cut()
            if fed := self.fed:
                atexit.unregister(fed._close_at_exit)
            self.fed, self.has_sent_all = None, False
            self.world.checks.note_absence(self.party)
            if not self.is_finished:
                self.world.scheduler.later(away, self.start)

    def _kill_if_running(self, process: Process) -> None:
        if process is self.process:
            self.kill(away=1)

    def _choose_settings(self, chance: random.Random) -> None:
        job = self.world.job
        limit = max(self.least_limit, job.smallest_limit() * chance.choice([1, 2, 10]))
        backlog = chance.choice([0, 20_000 * job.unit, 1 << 30, 1 << 30])
        window = chance.choice([4096, 16_384, 1 << 20]) * job.unit
        self.config = replace(
            self.config,
            max_message_size=chance.choice([4096, 4096, 8192]) * job.unit,
            window=window,
            compress=chance.random() < 0.9,
            staging=Staging(limit, backlog, chance.choice([0, 1, 2]), job.fsync),
        )
        self.largest_limit, self.largest_share = (
            max(self.largest_limit, limit),
            max(self.largest_share, window + backlog),
        )

    def _main(self, process: Process) -> None:
        world = self.world
        try:
            fed = self.fed = Federation(self.config, None, SimulatedSystem(self, process))
        except FederationError as error:
            process.check()
            world.checks.on_connect_error(self, error)
            if isinstance(error, CorruptDataError):  # As its operator would.
                self.volume.files.clear()
                self.volume.synced_names.clear()
            return self.kill(away=1)
        world.checks.note_presence(self.party)
        for work in self._send_all, self._fetch_all, self._follow_news:
            process.spawn(partial(work, fed, process))
        while not (self.leave_by or world.is_job_done()):
            process.sleep(0.5)
        world.checks.note_absence(self.party)
        self.is_finished = self.leave_by is None
        how = self.leave_by = self.leave_by or world.chance.choice(["close", "destroy"])
        if world.is_unsound:  # A peer that gave up on a lost value may never make room.
            world.scheduler.later(10 * GET_SECONDS, partial(self._kill_if_running, process))
        with self._calling("main", how, ()):
            fed.abort("told to") if how == "abort" else fed.close() if how == "close" else fed.destroy()
        self.kill(away=world.chance.choice([0.1, 3]))

    @contextmanager
    def _calling(self, thread: str, call: str, parties: tuple[Party, ...]) -> Iterator[list[FederationError]]:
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
            if "the connection failed" in str(error) or process in self.world.failures:
                self.leave_by = self.leave_by or "abort"
        finally:
            del calls[thread]

    def _gives_up(self, task: object) -> bool:
        """Where a disk has lost what was acknowledged, trying again may never help."""
        if self.world.is_unsound and self.world.is_calm():
            self._tries[task] = self._tries.get(task, 0) + 1
        return self._tries.get(task, 0) > _TRIES_WHEN_UNSOUND

    def _send_all(self, fed: Federation, process: Process) -> None:
        world, chance = self.world, self.world.chance
        mine = {(each.name, each.tag): each for each in world.job.transfers if each.sender == self.party}
        unsent = deque((each, each.receivers) for each in mine.values())
        self._repeat_with_another_value(fed)
        self._publish_news(fed, process)
        while not self.leave_by:
            if unsent:
                transfer, receivers = unsent.popleft()
                if not (self._send(fed, transfer, receivers) or self._gives_up(transfer)):
                    is_split = chance.random() < 0.3
                    unsent.extend([(transfer, (each,)) for each in receivers] if is_split else [(transfer, receivers)])
                    process.sleep(0.5)
                elif chance.random() < 0.5 and not world.is_calm():
                    process.sleep(chance.random() * 4)
                continue
            with self._calling("sender", "flush", ()) as errors:
                fed.flush(GET_SECONDS if world.is_unsound else None, progress=self._progress())
            if not errors or self._gives_up("flush"):
                self.has_sent_all = not self.leave_by
                return
            error = errors[0]
            is_refusal = not isinstance(error, BrokerError | PeerLostError | TransferTimeoutError | UnsafePayloadError)
            failed = mine.get((error.name or "", error.tag or ""))
            if is_refusal and error.name == "news":
                self._publish_news(fed, process)
            if is_refusal and error.peer and failed and not _is_too_large(failed, error):
                unsent.append((failed, (error.peer,)))
            process.sleep(0.2)

    def _send(self, fed: Federation, transfer: Transfer, receivers: tuple[Party, ...]) -> bool:
        world = self.world
        fails = transfer.kind is Kind.TABLE and not world.is_calm() and world.chance.random() < 0.2
        try:
            with self._calling("sender", "remote", receivers) as errors:
                fed.remote(
                    transfer.value(fails=fails), transfer.name, transfer.tag, receivers, progress=self._progress()
                )
        except SourceError:
            world.faults.count("a source raises")
            return False
        if not errors:
            world.checks.on_sent(self, transfer, receivers)
            return True
        error = errors[0]
        return len(receivers) == 1 and (_is_too_large(transfer, error) or isinstance(error, DuplicateTransferError))

    def _publish_news(self, fed: Federation, process: Process) -> None:
        """Any edition from the last planned one on is the end. A new process sends one, in case that one was lost."""
        job = self.world.job
        if job.editions and self.party == job.parties[0]:
            last = max(job.editions, self.edition + 1)
            while self.edition < last and not self.leave_by:
                self.edition += 1
                news = job.news(self.edition)
                with self._calling("sender", "remote", ()) as errors:
                    fed.remote(news.value(), news.name, news.tag, news.receivers, supersede=True)
                last += bool(errors) and self.edition == last and not self._gives_up("news")
                process.sleep(self.world.chance.random() * 2)

    def _follow_news(self, fed: Federation, process: Process) -> None:
        job, last = self.world.job, 0
        while self.party != job.parties[0] and self.edition < job.editions and not self.leave_by:
            with self._calling("news", "latest", ()) as errors:
                tag, value = fed.latest("news", job.parties[0], timeout=GET_SECONDS)
                self.world.checks.on_news(self, last, tag, value)
                self.edition = last = int(tag)
            if errors and (self._gives_up("news") or "the staged value was" in str(errors[0])):
                self.edition = job.editions
            process.sleep(self.world.chance.random() * 3)

    def _repeat_with_another_value(self, fed: Federation) -> None:
        """What a receiver has fetched was made by an earlier process, so this must do nothing."""
        sent = [(each, site) for site in self.world.sites for each in site.fetched if each.sender == self.party]
        if sent and not self.world.may_lose_data:
            transfer, site = self.world.chance.choice(sent)
            for _ in range(2):
                with self._calling("sender", "remote", ()):
                    fed.remote(self.world.chance.choice([0, print]), transfer.name, transfer.tag, site.party)

    def _fetch_again(self, fed: Federation) -> None:
        transfer = self.world.chance.choice(self.fetched)
        with self._calling("receiver", "get again", ()):
            self.world.checks.on_value(
                self, transfer, fed.get(transfer.name, transfer.tag, transfer.sender, timeout=0)[0]
            )

    def _fetch_all(self, fed: Federation, process: Process) -> None:
        world = self.world
        while self.unfetched and not self.leave_by:
            if not world.is_calm() and world.chance.random() < 0.3:
                self.unfetched.rotate(-world.chance.randrange(4))
                process.sleep(world.chance.random() * 4)
                if self.fetched:
                    self._fetch_again(fed)
            first = self.unfetched[0]
            alike = [each for each in self.unfetched if (each.name, each.tag) == (first.name, first.tag)]
            wanted = {each.sender: each for each in alike[: world.chance.choice([1, 5])]}
            were_uncertain = self.maybe_fetched & set(wanted.values())
            self.maybe_fetched.update(wanted.values())
            with self._calling("receiver", "get", tuple(wanted)) as errors:
                self._fetch(fed, first.name, first.tag, wanted)
            if errors:
                self.maybe_fetched -= set(wanted.values()) - were_uncertain
                self._on_fetch_error(wanted, errors[0])
                process.sleep(0.2)
        if not self.leave_by:
            with self._calling("receiver", "barrier", ()):
                fed.barrier("end", world.job.parties, timeout=2)

    def _fetch(self, fed: Federation, name: str, tag: str, wanted: dict[Party, Transfer]) -> None:
        chance, senders = self.world.chance, list(wanted)
        options: Any = {"timeout": GET_SECONDS, "progress": self._progress()}
        if (method := chance.random()) < 0.15:
            for sender, value in fed.as_completed(name, tag, senders, **options):
                self._on_value(wanted[sender], value)
        elif method < 0.3 and not self.world.is_calm():
            options["timeout"] = chance.choice([0, 2, GET_SECONDS])
            answers = fed.gather(name, tag, senders, at_least=chance.randint(0, len(senders)), **options)
            for sender, value in answers.items():
                self._on_value(wanted[sender], value)
        else:
            for sender, value in zip(senders, fed.get(name, tag, senders, **options), strict=True):
                self._on_value(wanted[sender], value)

    def _on_value(self, transfer: Transfer, value: Any) -> None:
        self.world.checks.on_value(self, transfer, value)
        self.fetched.append(transfer)
        self.unfetched.remove(transfer)

    def _on_fetch_error(self, wanted: dict[Party, Transfer], error: FederationError) -> None:
        self.unfetched.rotate(-1)
        transfer = wanted.get(error.peer) or next(iter(wanted.values()))
        if transfer in self.unfetched and (
            self.world.checks.is_final(self, transfer, error) or self._gives_up(transfer)
        ):
            self.unfetched.remove(transfer)
        elif isinstance(error, LimitError) and "staging is full" in str(error):
            self._tries["room"] = tries = self._tries.get("room", 0) + 1
            if tries % 3 == 0:  # As the error advises.
                self.least_limit, self.leave_by = 10 * self.world.job.smallest_limit(), "abort"

    def _progress(self) -> Callable[[Any], None] | None:
        return partial(self.world.checks.on_progress, self) if self.world.chance.random() < 0.15 else None


def _is_too_large(transfer: Transfer, error: FederationError) -> bool:
    return transfer.kind is Kind.OVERSIZED and "needs at least" in str(error)
