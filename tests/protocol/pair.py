"""Real connections, joined in memory on the simulation's clock, disk and broker.

One task runs at a time, until it waits, and the clock then jumps to whatever is due next. So a timeout costs no
time, and a test takes the same course in every run. One that still waits after a simulated hour fails.

    Run a call beside the test, or let time pass    `in_background`, `sleep`, `wait_until`; never threads or real sleeps
    Kill a party, and restart it                    `job.kill(party)`, `job.connect(party)`
    Take what it had not synced, or its whole disk  `job.cut_power(party, seed)`, `job.replace(party)`
    See, drop or alter messages                     `job.tap.sent`, `job.tap.alter = dropping(...)`
    Look into a topic, add to it, or wipe all       `job.queue`, `job.inject`, `job.wipe_broker`
    Hold messages back                              `with job.not_reading(party)`, `with job.sending_together(party)`
    Slow a line down, or cut it                     `job.line(party)`
    Fill or break a disk                            `job.volumes[party]`, `job.connect(party, disk=Failing(...))`
    Read what a party stored                        `job.staged_bytes`, `job.files`, `job.rows`, `job.log_of`
"""

import random
from collections import defaultdict
from contextlib import contextmanager
from functools import partial

from greenlet import getcurrent

from federation import Federation
from federation.config import load_config
from federation.party import as_party
from federation.runs.joined import JoinedFederation, entrance_for
from federation.runtime.addressing import Topics
from federation.runtime.system import System
from federation.staging.area import staging_folder
from federation.staging.journal import read_rows
from federation.wire.frames import Lane
from tests.deployments import Deployment
from tests.jobs import Job, inline_bytes
from tests.simulation.broker import Broker, Line, SimulatedBackend
from tests.simulation.disk import SimulatedDisk, Volume
from tests.simulation.tasks import Process, Scheduler, SimulatedLock, SimulatedSignal
from tests.taps import Tap

_LONGEST_SECONDS = 3600


def sleep(seconds):
    getcurrent().process.sleep(seconds)


def wait_until(condition, what, seconds=60):
    scheduler = getcurrent().process.scheduler
    deadline = scheduler.now + seconds
    while not (found := condition()):
        assert scheduler.now < deadline, f"timed out waiting for {what}"
        sleep(0.01)
    return found


def in_background(function, *arguments, **options):
    return _Call(getcurrent().process, partial(function, *arguments, **options))


class _Call:
    """A task of the test's own. It has the methods of a `Future` that tests use."""

    def __init__(self, process, function):
        self.outcome = None
        """Its value and its error, once it has ended."""

        def run():
            getcurrent().process = process  # By which `sleep` and its kin find the clock.
            try:
                self.outcome = function(), None
            except Exception as error:
                self.outcome = None, error

        process.spawn(run)

    def done(self):
        return self.outcome is not None

    def result(self, timeout=200):
        value, error = wait_until(lambda: self.outcome, "a call in the background", timeout)
        if error:
            raise error
        return value


class _System(System):
    owns_process = False

    def __init__(self, process, disk, chance, open_backend):
        super().__init__(disk)
        self.now = self.wall_clock = lambda: process.scheduler.now
        self.random_bytes, self.open_backend, self._process = chance.randbytes, open_backend, process
        self.lock, self.signal = partial(SimulatedLock, process), partial(SimulatedSignal, process)

    def spawn(self, name, work):
        return self._process.spawn(work)


class JobInMemory(Job):
    """Only its key files, and the copies of logs that a test asks for, are in `folder`."""

    def __init__(self, folder):
        super().__init__(Deployment("file:///memory"), folder)
        self.session, self.tap = "memory", Tap(self)
        self.volumes = defaultdict(partial(Volume, capacity=1 << 40))
        """Each party's disk."""
        self._scheduler, self._chance = Scheduler(), random.Random(0)
        self._broker = Broker(self._scheduler, lambda sender, topic, message: [(0, message)])
        self._test, self._processes, self._lines = Process(self._scheduler), defaultdict(list), {}

    def run(self, test):
        """Runs `test` as a task, and raises what it or any of the connections' own tasks raised."""
        scheduler, call = self._scheduler, _Call(self._test, test)
        deadline = scheduler.now + _LONGEST_SECONDS
        scheduler.run(lambda: call.done() or scheduler.now > deadline)
        assert call.done(), f"the test was still waiting after {_LONGEST_SECONDS} simulated seconds"
        if error := call.outcome[1]:
            raise error

    def connect(self, party, disk=None, **overrides):
        """In a process of its own. Of `disk`, a `FaultyDisk`, only the faults are used.

        `reload` takes the job's settings as they then are.
        """
        system, read = self._start(party, disk, overrides)
        return Federation(read(), None, system, read)

    def join(self, party, disk=None, leader=None, fresh=False, **overrides):
        system, read = self._start(party, disk, overrides)
        return JoinedFederation(read(), entrance_for(read(), leader, fresh), None, system, read)

    def _start(self, party, disk, overrides):
        self._processes[party].append(process := Process(self._scheduler))

        def before(operation, path):
            process.check()
            if disk:
                disk.before(operation, path)

        def open_backend(settings):
            line = self.line(party)
            return self.tap.attach(SimulatedBackend(settings, self._broker, line, process, lambda *_: process.check()))

        system = _System(process, SimulatedDisk(self.volumes[party], process, before), self._chance, open_backend)

        def read():
            return load_config(self.config(party, **overrides))

        return system, read

    def start_in(self, party, function):
        """As a task of the party's latest process, which ends with it."""
        self.process_of(party).spawn(function)

    def process_of(self, party):
        return self._processes[party][-1]

    def kill(self, party):
        for process in self._processes[party]:
            process.kill()
        self.line(party).cut()

    def cut_power(self, party, seed=0):
        """Its disk loses, tears or keeps whatever was not synced, as the seed decides."""
        self.kill(party)
        self.volumes[party].lose_power(random.Random(seed))

    def replace(self, party):
        """It is killed, and its next process finds an empty disk."""
        self.kill(party)
        del self.volumes[party]

    def pause(self, seconds):
        """Any task may, also a connection's own."""
        self._scheduler.current.process.sleep(seconds)

    def wait_until_answered(self, *connections):
        for meeting in [in_background(each.barrier, "hello") for each in connections]:
            meeting.result()
        sleep(2)

    def end(self):
        processes = [self._test, *(each for own in self._processes.values() for each in own)]
        for process in processes:
            process.kill()
        for task in [task for process in processes for task in process.tasks]:
            task.resume()

    # The broker

    def line(self, party):
        """The party's way to the broker, which a test may slow down or cut."""
        return self._lines.setdefault(party, Line(party))

    def queue(self, party, lane):
        """What waits in the broker."""
        return [message for message, _ in self._broker.queues.get(self._topic(party, lane), ())]

    def wipe_broker(self):
        for line in self._lines.values():
            line.cut()
        self._broker.restart(is_wiped=True)

    def inject(self, party, message, lane=Lane.CONTROL):
        self._broker.put(self._topic(party, lane), message, keep=True)

    @contextmanager
    def not_reading(self, party, lanes=tuple(Lane)):
        """Its messages wait in the broker meanwhile, as if it were paused."""

        def hold(message):
            while is_held and message.receiver == party and message.lane in lanes:
                self._test.sleep(0.05)

        is_held, self.tap.before_reading = True, hold
        try:
            yield
        finally:
            is_held = False

    @contextmanager
    def sending_together(self, party):
        """Nothing leaves before the block ends, in which no call may wait."""
        line, sent = self.line(party), len(self.tap.sent)
        # On a line of limited speed only the connection's own task publishes, and that runs when the test waits.
        usual, line.upload = line.upload, 1e12
        yield
        line.upload = usual
        assert len(self.tap.sent) == sent, "a call waited, so something left"

    # The disks

    def files(self, party, side):
        """The content of each file in that folder of its staging, by path."""
        return {path: inode.content for path, inode in self.volumes[party].files.items() if f"/{side}/" in path}

    def disk_of(self, party):
        return SimulatedDisk(self.volumes[party], self._test, lambda *_: None)

    def rows(self, party):
        return read_rows(self.disk_of(party), str(staging_folder(load_config(self.config(party)))))

    def staged_bytes(self, party, side):
        return inline_bytes(self.rows(party), side) + sum(map(len, self.files(party, side).values()))

    def log_of(self, party):
        """A copy as of now, where the `audit` command finds it."""
        (path := super().log_of(party)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.volumes[party].files[str(path)].content)
        return path

    def _topic(self, party, lane):
        return Topics(self.session)[as_party(party), lane].name
