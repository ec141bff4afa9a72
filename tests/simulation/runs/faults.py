"""What goes wrong in a world of runs. Many of its kills are aimed at `join`, `save` and `close`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from mq_backends import Topic
from tests.simulation.disk import AMPLE_BYTES
from tests.simulation.interference import DISK_MARGIN_BYTES, FAILING_OPERATIONS, Interference
from tests.simulation.job import TIMEOUTS
from tests.simulation.runs.checks import Checks
from tests.simulation.runs.scene import Scene
from tests.simulation.runs.service import Service
from tests.simulation.tasks import Process


class ProgramError(Exception):
    pass


class Faults(Interference):
    _effects: Mapping[str, int] = {"join": 120, "save": 20, "close": 50}
    """About how many disk operations and messages each call takes."""
    _strikes_per_second = 0.25

    def __init__(self, scene: Scene, checks: Checks) -> None:
        super().__init__(scene)
        self._scene, self._checks, chance = scene, checks, scene.chance
        self._kill_rate, self._raise_rate = chance.choice([0, 0.0005, 0.002]), chance.choice([0, 0.01, 0.05])
        self._aim_rates = {call: chance.choice([0, 0.1, 0.4]) for call in self._effects}
        self._fuses: dict[Process, tuple[int, str]] = {}
        """How many more effects each process has, and the call that it is in."""
        self._failing: dict[Service, tuple[int, str]] = {}
        """The error of a disk that is failing, and the part of the paths that it concerns."""
        self._recorded: list[tuple[str, bytes]] = []
        self._deaths: list[Callable[[Service], None]] = [self._kill, self._lose_power, self._lose_power]
        if chance.random() < 0.35:
            self._deaths += [self._replace_disk]
        kinds = [self._start_over, self._fail_disk, self._fill_disk, self._restart_broker, self._take_line_down]
        self._kinds = chance.sample([*kinds, *self._deaths, self._replay, self._replay], chance.randint(1, 6))

    def strike(self) -> None:
        if not self._scene.is_calm():
            self._chance.choice(self._kinds)(self._chance.choice(self._scene.services))
            self._scene.scheduler.later(self._chance.expovariate(self._strikes_per_second), self.strike)

    @contextmanager
    def aiming_at(self, service: Service, call: str) -> Iterator[None]:
        process, is_aimed = service.process, self._happens(self._aim_rates.get(call, 0))
        moment = self._chance.choice(["before", "inside", "inside", "inside", "after"]) if is_aimed else None
        if moment == "before":
            self._end(service, f"before {call}")
        elif moment == "inside":
            self._fuses[process] = self._chance.randrange(self._effects[call]), call
        try:
            yield
        finally:
            is_unspent = self._fuses.pop(process, None)
        if moment == "after" or is_unspent:
            self._end(service, f"after {call}")

    def maybe_replay(self, service: Service) -> None:
        """As a run begins, when old values would come ahead of the new."""
        if self._replay in self._kinds and self._happens(0.5):
            self._replay(service)

    def maybe_raise(self, service: Service) -> None:
        if self._happens(self._raise_rate):
            self.count("the program raises", service)
            raise ProgramError

    def mangle(self, sender: str, topic: Topic, message: bytes) -> list[tuple[float, bytes]]:
        self._recorded.append((topic.name, message))
        return super().mangle(sender, topic, message)

    def before_publish(self, service: Service, process: Process, topics: Sequence[Topic], message: bytes) -> None:
        self._between_effects(service, process)

    def before_disk(self, service: Service, process: Process, operation: str, path: str) -> None:
        if operation == "read" and path.endswith("/archive"):  # The core reads it under its lock, and cannot try again.
            return process.check()
        self._between_effects(service, process)
        error, part = self._failing.get(service, (0, ""))
        if error and operation in FAILING_OPERATIONS[error] and part in path:
            self.count("disk operation failed", service)
            raise OSError(error, os.strerror(error))

    def at_pause(self, service: Service) -> None:
        """Between the parts of a long computation."""

    def _happens(self, rate: float) -> bool:
        return not self._scene.is_calm() and self._chance.random() < rate

    def _between_effects(self, service: Service, process: Process) -> None:
        process.check()
        if process in self._fuses:
            left, call = self._fuses[process]
            self._fuses[process] = left - 1, call
            if not left:
                self._end(service, f"inside {call}")
        if self._happens(self._kill_rate):
            self._end(service, "between two effects")
        if (draw := self._chance.random()) < 0.1:
            process.sleep(draw / 50)  # Another thread gets its turn.

    def _end(self, service: Service, moment: str) -> None:
        if not self._scene.is_calm():
            self._scene.trace(f"{service.party} ends {moment}")
            self._checks.moments[moment] += 1
            self._chance.choice(self._deaths)(service)
            service.process.check()

    def _lose_power(self, service: Service) -> None:
        self._kill(service)
        self.count("power lost", service)
        service.volume.lose_power(self._chance)
        self._checks.on_power_lost(service)

    def _replace_disk(self, service: Service) -> None:
        self._kill(service)
        self.count("disk replaced", service)
        self._checks.on_replacing_disk(service)
        service.volume.clear()

    def _start_over(self, _: Service) -> None:
        self.count("fresh start", leader := self._scene.leader)
        leader.is_fresh = True
        self._kill(leader)

    def _fail_disk(self, service: Service) -> None:
        if service not in self._failing:
            parts = ["", "", "/audit/", "/journal", "/checkpoint", "/checkpoint", "/in/", "/out/"]
            self._failing[service] = self._chance.choice(list(FAILING_OPERATIONS)), self._chance.choice(parts)
            self._for_a_while(partial(self._failing.pop, service), longest=2 * TIMEOUTS.peer)

    def _fill_disk(self, service: Service) -> None:
        self.count("disk filled", service)
        self._checks.on_disk_filled(service)
        service.volume.capacity = self._chance.choice([0, DISK_MARGIN_BYTES + 50_000])
        self._for_a_while(partial(setattr, service.volume, "capacity", AMPLE_BYTES), longest=2 * TIMEOUTS.peer)

    def _take_line_down(self, service: Service) -> None:
        self.count("line down", service)
        service.line.is_down = True
        service.line.cut()
        self._for_a_while(partial(setattr, service.line, "is_down", False), longest=2 * TIMEOUTS.broker)

    def _restart_broker(self, _: Service) -> None:
        self.count("broker wiped" if (is_wiped := self._chance.random() < 0.7) else "broker restarted")
        for service in self._scene.services:
            service.line.cut()
        self._scene.broker.restart(is_wiped=is_wiped)

    def _replay(self, _: Service) -> None:
        """A stretch of what was said, in this run or any before it."""
        self.count("messages replayed")
        start = self._chance.randint(0, len(self._recorded))
        for topic, message in self._recorded[start : start + self._chance.choice([3, 30, 300])]:
            self._scene.broker.put(topic, message, keep=True)


class FaultsInSums(Faults):
    """A sum has many steps, so the other faults are rarer, or few sums would get as far as their last."""

    _effects: Mapping[str, int] = {"contribute": 260, "aggregate": 700}
    _strikes_per_second = 0.1

    def __init__(self, scene: Scene, checks: Checks) -> None:
        super().__init__(scene, checks)
        self.message_rate, self._kill_rate, self._raise_rate = self.message_rate / 10, 0, self._raise_rate / 5
        self._aim_rates["contribute"] = self._chance.choice([0.1, 0.2, 0.4])

    def at_pause(self, service: Service) -> None:
        """A site is about to upload, so the others' masks must be rebuilt. Or the arbiter is removing them."""
        if self._happens(self._aim_rates["contribute"] / 5):
            self._end(service, "while it masks")
