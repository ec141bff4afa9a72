"""Runs a connection's blocking calls for asyncio tasks.

Each call runs as a greenlet on one of a few threads, so encoding and the disk never hold up the event loop. Where a
thread would sleep, the greenlet is set aside, and its task waits on the loop instead.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from greenlet import greenlet

from federation.runtime.system import CallCancelled, Caller, Signal, Step, System

_Result = TypeVar("_Result")
_TURN_SECONDS = 0.02

_current: ContextVar["_Task | None"] = ContextVar("fedbus call", default=None)


class TaskSystem(System):
    """Gives a call the signal and the caller that belong to its task, if it has one."""

    def __init__(self) -> None:
        super().__init__()
        thread = self.caller()
        self.signal = lambda: _current.get() or Signal()
        self.caller = lambda: _current.get() or thread


class Threads:
    """Each starts when it is first needed, and ends when this object is collected."""

    def __init__(self, name: str, count: int) -> None:
        self._calls: dict[ThreadPoolExecutor, list[str]] = {ThreadPoolExecutor(1, name): [] for _ in range(count)}

    async def run(self, call: Callable[[], _Result], name: str = "") -> _Result:
        """Calls of one name begin in order. If it is cancelled, it waits until the call has let go of all it holds."""
        # A greenlet cannot move to another thread.
        thread = min(self._calls, key=lambda each: (name not in self._calls[each], len(self._calls[each])))
        task = _Task(call)
        self._calls[thread].append(name)
        try:
            while (seconds := await asyncio.wrap_future(thread.submit(task.resume))) is not None:
                await task.woken(seconds)
            for take, record in task.last_steps:
                take()
                if record:
                    thread.submit(record)
        except BaseException as error:
            task.is_cancelled = True
            unwound = thread.submit(task.unwind)
            if isinstance(error, Exception | asyncio.CancelledError):
                await asyncio.shield(asyncio.wrap_future(unwound))
            raise
        finally:
            self._calls[thread].remove(name)
        result: _Result = task.outcome.result()
        return result


class _Task(Signal, Caller):
    """One call. `woken` runs on the loop, `set` anywhere, and the rest on the call's thread."""

    can_be_cancelled = True

    def __init__(self, call: Callable[[], Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.last_steps: list[tuple[Step, Step | None]] = []
        self.is_cancelled = False
        self._call, self._context = call, copy_context()
        self._undos: list[Step] = []
        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()
        self._greenlet: greenlet | None = None
        self._resumed_at = 0.0

    def resume(self) -> float | None:
        """Returns the longest that the call now wants to wait, or None once it has ended."""
        if self._greenlet is None:
            if self.is_cancelled:  # An executor keeps the work for which it could not start a thread.
                return None
            self._greenlet = greenlet(self._run)
            self._greenlet.gr_context = self._context
        self._resumed_at = time.monotonic()
        seconds: float | None = self._greenlet.switch()
        return seconds

    def unwind(self) -> None:
        while self._greenlet:  # It is true from its start until its end.
            self._greenlet.throw(CallCancelled)
        for undo in self._undos:
            undo()

    async def woken(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._event.set)
        try:
            await self._event.wait()
        finally:
            timer.cancel()
        self._event.clear()

    def set(self) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._event.set)

    def sleep(self, seconds: float) -> None:
        assert self._greenlet is not None
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch(max(0, seconds))

    def pause(self) -> None:
        if self.is_cancelled or time.monotonic() - self._resumed_at > _TURN_SECONDS:
            self.sleep(0)

    def if_cancelled(self, undo: Step) -> None:
        self._undos.append(undo)

    def on_return(self, take: Step, record: Step | None = None) -> None:
        self.last_steps.append((take, record))

    def _run(self) -> None:
        _current.set(self)
        try:
            self.outcome.set_result(self._call())
        except BaseException as error:
            self.outcome.set_exception(error)
        finally:
            _current.set(None)  # Otherwise a cycle would keep the value until the collector runs.
