"""`connect_async`: the calls of `connect`, as coroutines and async iterators."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from threading import Event
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from federation.arguments import Parties, Tag, as_text
from federation.base import Arrived, Collector
from federation.config import ConfigSource
from federation.connection import Federation, party_file_reader
from federation.errors import ConfigError
from federation.party import Party
from federation.progress import Progress, ProgressCallback, Stats
from federation.runs.joined import JoinedFederation, entrance_for
from federation.runtime.tasks import TaskSystem, Threads
from federation.sums.results import Aggregate

_Item = TypeVar("_Item")
_SENDING_THREADS = 3


class AsyncFederation:
    """Each call behaves as that of `FederationBase`. One that is cancelled takes nothing, and can be repeated."""

    def __init__(self, fed: Federation) -> None:
        self._fed = fed
        self._run = Threads("fedbus-calls", 1).run
        self._run_send = Threads("fedbus-sends", _SENDING_THREADS).run  # Apart, since a table's source may stall.

    @property
    def party(self) -> Party:
        return self._fed.party

    @property
    def session_id(self) -> str:
        return self._fed.session_id

    def parties(self, *roles: str) -> list[Party]:
        return self._fed.parties(*roles)

    def stats(self) -> dict[Party, Stats]:
        return self._fed.stats()

    async def remote(
        self,
        v: Any,
        name: str,
        tag: Tag,
        parties: Parties,
        gc: Collector | None = None,
        *,
        progress: ProgressCallback | None = None,
        supersede: bool = False,
        as_is: bool = False,
        first_wins: bool = False,
    ) -> None:
        remote = partial(self._fed.remote, v, name, tag, parties, gc, progress=_on_this_loop(progress))
        await self._run_send(
            partial(remote, supersede=supersede, as_is=as_is, first_wins=first_wins), as_text(name, "name")
        )

    async def get(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        gc: Collector | None = None,
        *,
        timeout: float | None = None,
        engine: Any = None,
        progress: ProgressCallback | None = None,
    ) -> list[Any]:
        get = partial(self._fed.get, timeout=timeout, engine=engine, progress=_on_this_loop(progress))
        return await self._run(lambda: get(name, tag, parties, gc))

    async def gather(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        grace: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> dict[Party, Any]:
        gather = partial(self._fed.gather, timeout=timeout, progress=_on_this_loop(progress))
        return await self._run(lambda: gather(name, tag, parties, at_least=at_least, grace=grace))

    def as_completed(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        grace: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> AsyncIterator[tuple[Party, Any]]:
        next_one = self._fed._next_completed(name, tag, parties, at_least, grace, timeout, _on_this_loop(progress))
        return _Items(lambda: self._run(next_one))

    async def contribute(
        self,
        v: Any,
        name: str,
        tag: Tag,
        to: Parties,
        *,
        weight: float = 1,
        masked: bool = True,
        timeout: float | None = None,
    ) -> bool:
        contribute = partial(self._fed.contribute, v, name, tag, to, weight=weight, masked=masked, timeout=timeout)
        return await self._run_send(contribute, as_text(name, "name"))

    async def aggregate(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        grace: float | None = None,
        masked: bool = True,
        timeout: float | None = None,
    ) -> Aggregate:
        aggregate = partial(self._fed.aggregate, at_least=at_least, grace=grace, masked=masked, timeout=timeout)
        return await self._run_send(lambda: aggregate(name, tag, parties), as_text(name, "name"))

    async def latest(self, name: str, party: Party | str, *, timeout: float | None = None) -> tuple[str, Any]:
        return await self._run(lambda: self._fed.latest(name, party, timeout=timeout))

    def incoming(self, parties: Parties | None = None, *, timeout: float | None = None) -> AsyncIterator[Arrived]:
        arrivals = self._fed.incoming(parties, timeout=timeout)
        return _Items(lambda: self._run(lambda: next(arrivals, None)))

    async def barrier(self, tag: Tag, parties: Parties | None = None, *, timeout: float | None = None) -> None:
        await self._run(lambda: self._fed.barrier(tag, parties, timeout=timeout))

    async def flush(self, timeout: float | None = None, *, progress: ProgressCallback | None = None) -> None:
        progress = _on_this_loop(progress)
        await self._run(lambda: self._fed.flush(timeout, progress=progress))

    async def reload(self) -> None:
        await asyncio.to_thread(self._fed.reload)

    # An ending joins threads, and so takes one of its own. If its task is cancelled, it still runs to its end.

    async def close(self) -> None:
        await asyncio.to_thread(self._fed._life.close, sys.exception())

    async def abort(self, reason: str) -> None:
        await asyncio.to_thread(self._fed.abort, reason)

    async def destroy(self, parties: Parties | None = None) -> None:
        await self._run(lambda: self._fed._flush_for_destroy(parties))  # The long wait, which can be cancelled.
        await asyncio.to_thread(self._fed.destroy, parties)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await asyncio.to_thread(self._fed.__exit__, kind, error, traceback)
        except asyncio.CancelledError as cancel:  # As by Ctrl-C, while closing waits for a peer.
            await self.abort(type(cancel).__name__)
            raise

    def __repr__(self) -> str:
        return f"<AsyncFederation of {self.party} in session {self.session_id!r}>"


class AsyncJoinedFederation(AsyncFederation):
    def __init__(self, fed: JoinedFederation) -> None:
        super().__init__(fed)
        self._joined, self._saving = fed, asyncio.Lock()

    @property
    def run_id(self) -> str:
        return self._joined.run_id

    @property
    def state(self) -> Any:
        return self._joined.state

    async def save(self, state: Any) -> None:
        """If it is cancelled, `state` says whether it took effect."""
        async with self._saving:  # Calls that share a thread would also share a thread's lock.
            await self._run_send(lambda: self._joined.save(state))

    async def destroy(self, parties: Parties | None = None) -> None:
        await asyncio.to_thread(self._fed.destroy, parties)


_Async = TypeVar("_Async", bound=AsyncFederation)
_Blocking = TypeVar("_Blocking", bound=Federation)


class _Connecting(Coroutine[Any, Any, _Async]):
    """A coroutine that also serves in `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, _Async]) -> None:
        self._opening = opening

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, _Async]:
        return self._opening.__await__()

    async def __aenter__(self) -> _Async:
        self._fed = await self._opening
        return self._fed

    async def __aexit__(self, *ending: Any) -> None:
        await self._fed.__aexit__(*ending)


class _Items(Generic[_Item]):
    """Unlike an async generator, it can go on after a wait for an item was cancelled."""

    def __init__(self, next_one: Callable[[], Awaitable[_Item | None]]) -> None:
        self._next_one = next_one

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Item:
        if (item := await self._next_one()) is None:
            raise StopAsyncIteration
        return item


def connect_async(
    config: ConfigSource | None = None, *, engine: Any = None, **overrides: Any
) -> _Connecting[AsyncFederation]:
    """As `connect`, for `async with` or `await`."""

    def connect() -> Federation:
        read = party_file_reader(config, overrides)
        return Federation(read(), engine, TaskSystem(), read)

    return _Connecting(_open(connect, AsyncFederation, Event()))


def join_async(
    config: ConfigSource | None = None,
    *,
    leader: Party | str | None = None,
    fresh: bool = False,
    engine: Any = None,
    **overrides: Any,
) -> _Connecting[AsyncJoinedFederation]:
    """As `join`, for `async with` or `await`."""
    cancelled = Event()

    def join() -> JoinedFederation:
        loaded = (read := party_file_reader(config, overrides))()
        return JoinedFederation(loaded, entrance_for(loaded, leader, fresh, cancelled), engine, TaskSystem(), read)

    return _Connecting(_open(join, AsyncJoinedFederation, cancelled))


async def _open(connect: Callable[[], _Blocking], wrap: Callable[[_Blocking], _Async], cancelled: Event) -> _Async:
    def undo() -> None:
        if not (opening.cancelled() or opening.exception()):
            opening.result()._life.leave()

    # On a thread of its own, `undo` follows the opening whatever becomes of this task.
    opening = (thread := ThreadPoolExecutor(1, "fedbus-connect")).submit(connect)
    try:
        return wrap(await asyncio.wrap_future(opening))
    except asyncio.CancelledError:  # A connection that nobody holds would keep the party from connecting again.
        cancelled.set()
        await asyncio.shield(asyncio.wrap_future(thread.submit(undo)))
        raise
    finally:
        thread.shutdown(wait=False)


def _on_this_loop(callback: ProgressCallback | None) -> ProgressCallback | None:
    if not callable(callback):
        return callback
    if inspect.iscoroutinefunction(callback):
        raise ConfigError("progress must be a plain function, since nothing would await a coroutine")
    # In the call's own context, whatever the callback starts would pass for a part of that call.
    loop, context = asyncio.get_running_loop(), copy_context()

    def report(progress: Progress) -> None:
        loop.call_soon_threadsafe(callback, progress, context=context)

    return report
