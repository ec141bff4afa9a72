"""What every kind of world has: a seed's chance, a clock, a broker, and an eye on the product's log."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tests.simulation.broker import Broker
from tests.simulation.tasks import Scheduler


class Stage:
    def __init__(self, seed: int | str, on_trace: Callable[[str], None] | None) -> None:
        self.chance, self.scheduler, self.on_trace = random.Random(seed), Scheduler(), on_trace
        self.broker = Broker(self.scheduler)
        self.calm_at = self.recovered_at = self.scheduler.now
        """When the last fault may begin, and when all have ended."""

    def is_calm(self) -> bool:
        return self.scheduler.now >= self.calm_at

    def trace(self, line: str) -> None:
        if self.on_trace:
            self.on_trace(f"{self.scheduler.now - 1000:9.4f} {line}")

    @contextmanager
    def reading_log(self, on_log: Callable[[str], None]) -> Iterator[None]:
        log = logging.getLogger("federation")
        handlers, propagates = log.handlers, log.propagate
        log.handlers, log.propagate = [_Tracer(self, on_log)], False
        try:
            yield
        finally:
            log.handlers, log.propagate = handlers, propagates


class _Tracer(logging.Handler):
    def __init__(self, stage: Stage, on_log: Callable[[str], None]) -> None:
        super().__init__()
        self._stage, self._on_log = stage, on_log

    def emit(self, record: logging.LogRecord) -> None:
        scheduler = self._stage.scheduler
        self._stage.trace(f"{record.levelname} {' '.join(record.getMessage().split())}")
        self._on_log(record.getMessage())
        if record.exc_info and record.exc_info[1] and (task := scheduler.current) and not task.process.is_dead:
            scheduler.violation = scheduler.violation or record.exc_info[1]
