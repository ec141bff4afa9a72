"""One party's disk and line, which last, and its processes, which come and go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from federation import Party
from federation.runtime.system import System
from federation.staging.journal import Thresholds
from tests.simulation import broker, disk
from tests.simulation.stage import Stage
from tests.simulation.tasks import Process, SimulatedLock, SimulatedSignal


class Machine:
    start: Callable[[], None]
    """Starts its next process. Its world installs that."""

    def __init__(self, stage: Stage, party: Party) -> None:
        self.stage, self.party = stage, party
        self.volume, self.line = disk.Volume(disk.AMPLE_BYTES), broker.Line(str(party))
        self.process = Process(stage.scheduler)
        self.process.kill()
        self.is_finished = False

    def kill(self, away: float) -> None:
        """Its next process starts that much later."""
        if not self.process.is_dead:
            self.process.kill()
            self.line.cut()
            if not self.is_finished:
                self.stage.scheduler.later(away, self.start)


@contextmanager
def playing(stage: Stage, machines: Sequence[Machine], on_log: Callable[[str], None]) -> Iterator[None]:
    """Afterwards no task is left."""
    with stage.reading_log(on_log):
        try:
            yield
        finally:
            stage.on_trace = None
            for machine in machines:
                machine.is_finished = True
                machine.kill(away=0)
                for task in machine.process.tasks:
                    task.resume()


class SimulatedSystem(System):
    """For the machine's present process."""

    owns_process = False

    def __init__(self, machine: Machine, before_disk: disk.Hook, before_publish: broker.Hook) -> None:
        stage, process = machine.stage, machine.process
        super().__init__(disk.SimulatedDisk(machine.volume, process, before_disk))
        self.thresholds = Thresholds(stale_bytes=4096, recent_names=8, buckets=4)
        self.now = self.wall_clock = lambda: stage.scheduler.now
        self.random_bytes = stage.chance.randbytes
        self.lock, self.signal = partial(SimulatedLock, process), partial(SimulatedSignal, process)
        self.open_backend = lambda settings: broker.SimulatedBackend(
            settings, stage.broker, machine.line, process, before_publish
        )
        self._process = process

    def spawn(self, name: str, work: Callable[[], None]) -> Callable[[float], None]:
        return self._process.spawn(work)
