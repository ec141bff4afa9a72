"""Whoever waits for a call: a thread, or an asyncio task, which may be cancelled at any moment."""

import queue
from collections.abc import Callable

Step = Callable[[], None]


class CallCancelled(BaseException):
    """Unwinds the call of a cancelled task, from a place where it waits or pauses."""


class Signal:
    """Ends one thread's next sleep. It costs a tenth of a `threading.Event`."""

    def __init__(self) -> None:
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def sleep(self, seconds: float) -> None:
        try:  # noqa: SIM105
            self._tokens.get(timeout=max(0, seconds))
        except queue.Empty:
            pass


class Caller:
    """A thread. It cannot be cancelled, so it gets whatever its call returns."""

    def pause(self) -> None:
        """Called between the parts of a long job, with no lock held."""

    def if_cancelled(self, undo: Step) -> None:
        """`undo` runs if the caller never learns how its call ended."""

    def on_return(self, take: Step, record: Step | None = None) -> None:
        """`take` is quick, and runs only once the caller is sure to get the result or the error.

        The call itself ends with `record`. If `take` runs later than that, `record` runs again.
        """
        take()
