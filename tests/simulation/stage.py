"""What every kind of world has: a seed's chance, a clock, and an eye on the product's log."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tests.simulation.tasks import Scheduler

if TYPE_CHECKING:
    from tests.simulation.machine import Machine


class Stage:
    def __init__(self, seed: int | str, on_trace: Callable[[str], None] | None) -> None:
        self.chance, self.scheduler, self._on_trace = random.Random(seed), Scheduler(), on_trace
        self.calm_at = self.recovered_at = self.scheduler.now
        """When the last fault may begin, and when all have ended."""

    def is_calm(self) -> bool:
        return self.scheduler.now >= self.calm_at

    def trace(self, line: str) -> None:
        if self._on_trace:
            self._on_trace(f"{self.scheduler.now - 1000:9.4f} {line}")

    def on_log(self, line: str) -> None:
        pass

    @contextmanager
    def _playing(self, machines: Sequence["Machine"]) -> Iterator[None]:
        """Afterwards no task is left."""
        log = logging.getLogger("federation")
        handlers, propagates = log.handlers, log.propagate
        log.handlers, log.propagate = [_Tracer(self)], False
        try:
            yield
        finally:
            self._on_trace = None
            for machine in machines:
                machine.is_finished = True
                machine.kill(away=0)
                for task in machine.process.tasks:
                    task.resume()
            log.handlers, log.propagate = handlers, propagates


class _Tracer(logging.Handler):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage

    def emit(self, record: logging.LogRecord) -> None:
        scheduler = self._stage.scheduler
        self._stage.trace(f"{record.levelname} {' '.join(record.getMessage().split())}")
        self._stage.on_log(record.getMessage())
        if record.exc_info and record.exc_info[1] and (task := scheduler.current) and not task.process.is_dead:
            scheduler.violation = scheduler.violation or record.exc_info[1]
