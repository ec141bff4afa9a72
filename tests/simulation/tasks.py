"""Threads and time. One task runs at a time, and the clock jumps to whatever is due next."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from itertools import count

from greenlet import getcurrent, greenlet

from federation.runtime.system import Signal


class Killed(BaseException):
    """Unwinds a task of a process that was killed. Whatever it tries on the way raises this again."""


class Violation(BaseException):
    """A broken promise. It is no `Exception`, so that the product cannot take it for a fault to handle."""


class Scheduler:
    def __init__(self) -> None:
        self.now = 1000.0
        self.current: Task | None = None
        self.violation: BaseException | None = None
        self.steps = 0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._hub = getcurrent()

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run(self, is_over: Callable[[], bool]) -> None:
        while self._due and not is_over():
            self.now, _, action = heapq.heappop(self._due)
            self.steps += 1
            action()
            if self.violation:
                raise self.violation

    def violate(self, problem: str) -> None:
        self.violation = self.violation or Violation(f"at {self.now - 1000:.3f} s: {problem}")


class Task:
    def __init__(self, process: "Process", work: Callable[[], None]) -> None:
        self.process, self._work = process, work
        self._greenlet = greenlet(self._run, process.scheduler._hub)
        self._sleeps = 0
        self.is_done = False

    def wake(self, after: float = 0) -> None:
        """Ends its present sleep, and no later one."""
        sleep = self._sleeps
        self.process.scheduler.later(after, lambda: self.resume() if sleep == self._sleeps else None)

    def resume(self) -> None:
        scheduler = self.process.scheduler
        if not self.is_done:
            self._sleeps, scheduler.current = self._sleeps + 1, self
            self._greenlet.switch()
            scheduler.current = None

    def _run(self) -> None:
        scheduler = self.process.scheduler
        try:
            self.process.check()
            self._work()
        except Killed:
            pass
        except BaseException as error:
            if not self.process.is_dead:
                scheduler.violation = scheduler.violation or error
        finally:
            self.is_done = True


class Process:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.is_dead = scheduler, False
        self.tasks: list[Task] = []

    def spawn(self, work: Callable[[], None]) -> Callable[[float], None]:
        self.tasks = [*(each for each in self.tasks if not each.is_done), task := Task(self, work)]
        task.wake()

        def join(seconds: float) -> None:
            until = self.scheduler.now + seconds
            while not task.is_done and self.scheduler.now < until:
                self.sleep(min(0.01, seconds))

        return join

    def sleep(self, seconds: float) -> None:
        """Until then, or until woken. Even the shortest takes a moment, so that no loop can hold the clock."""
        self.check()
        task = self.scheduler.current
        assert task is not None
        if seconds < math.inf:
            task.wake(max(seconds, 1e-5))
        self.scheduler._hub.switch()
        self.check()

    def check(self) -> None:
        if self.is_dead:
            raise Killed

    def kill(self) -> None:
        self.is_dead = True
        for task in self.tasks:
            self.scheduler.later(0, task.resume)


class SimulatedSignal(Signal):
    def __init__(self, process: Process) -> None:
        self._process, self._is_set = process, False
        self._sleeper: Task | None = None

    def set(self) -> None:
        if self._sleeper and not self._is_set:
            self._sleeper.wake()
        self._is_set = True

    def sleep(self, seconds: float) -> None:
        self._sleeper = None if self._is_set else self._process.scheduler.current
        self._process.sleep(0 if self._is_set else seconds)
        self._sleeper, self._is_set = None, False


class SimulatedLock:
    """Its owner may take it again, as with `threading.RLock`."""

    def __init__(self, process: Process) -> None:
        self._process, self._is_held = process, False
        self._owner: Task | None = None
        self._repeats = 0
        self._waiting: deque[Task | None] = deque()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._is_owned():
            self._repeats += 1
            return True
        if self._is_held:
            scheduler = self._process.scheduler
            until = math.inf if timeout < 0 else scheduler.now + timeout
            self._waiting.append(task := scheduler.current)
            try:
                while self._is_held:
                    if not blocking or scheduler.now >= until:
                        return False
                    self._process.sleep(until - scheduler.now)
            finally:
                self._waiting.remove(task)
        self._is_held, self._owner = True, self._process.scheduler.current
        return True

    def release(self) -> None:
        if self._repeats:
            self._repeats -= 1
            return
        self._is_held = False
        for task in self._waiting:
            if task:
                task.wake()

    def _is_owned(self) -> bool:
        return self._is_held and self._owner is self._process.scheduler.current

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
