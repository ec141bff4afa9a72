"""Runs calls in the background: those of one lane in turn, and different lanes side by side."""

from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from threading import Condition, Thread, current_thread

Job = Callable[[], None]


class Lanes:
    """An executor will not do. The interpreter waits for its threads before any exit hook can end their calls."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, deque[tuple[Job, Future[None]]]] = {}
        self._threads: set[Thread] = set()
        self._changed = Condition()

    def submit(self, lane: Hashable, job: Job) -> Future[None]:
        with self._changed:
            (queue := self._lanes.setdefault(lane, deque())).append((job, future := Future[None]()))
            if len(queue) == 1:
                self._start(lane)
        return future

    def wait_for(self, is_awaited: Callable[[Hashable], bool], seconds: float | None) -> bool:
        """Whether those lanes have become empty in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not any(map(is_awaited, self._lanes)), seconds)

    def join(self, seconds: float) -> None:
        """A thread that is within torch when the interpreter ends would crash it."""
        with self._changed:
            self._changed.wait_for(lambda: self._threads <= {current_thread()}, seconds)

    def _start(self, lane: Hashable) -> None:
        (
            thread := Thread(target=self._run, args=(lane, *self._lanes[lane][0]), name="fedbus-torch", daemon=True)
        ).start()
        self._threads.add(thread)

    def _run(self, lane: Hashable, job: Job, future: Future[None]) -> None:
        try:
            job()
            finish = partial(future.set_result, None)
        except BaseException as error:
            finish = partial(future.set_exception, error)
        # The future's callbacks run on this thread, and may wait for a later call. So that one gets its own.
        with self._changed:
            self._lanes[lane].popleft()
            self._start(lane) if self._lanes[lane] else self._lanes.pop(lane)
            self._changed.notify_all()
        finish()
        with self._changed:
            self._threads.discard(current_thread())
            self._changed.notify_all()
