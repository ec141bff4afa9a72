"""`connect`, and the connection that hands each call to `runtime`."""

import atexit
import logging
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Any

from federation.arguments import Parties, Tag, as_label, as_parties, as_text, check_waiting
from federation.base import Arrived, Collector, FederationBase, is_success
from federation.codec.risks import risk_of
from federation.config import Config, ConfigSource, load_config
from federation.config.fate import ENGINES, convert_arguments
from federation.config.schema import with_reloaded
from federation.errors import ConfigError, FederationError
from federation.party import Party
from federation.progress import ProgressCallback, Stats
from federation.protocol.views import Presence
from federation.runtime.calls import Call
from federation.runtime.endpoint import Endpoint
from federation.runtime.system import System
from federation.runtime.upload import Upload

__all__ = ["Federation", "connect"]

_BARRIER = "fedbus.barrier"
_value_of = attrgetter("value")
log = logging.getLogger("federation.base")  # As the docs name it.


class _Ending(Enum):
    """How far the caller has gone. `destroy` after `close` opens another endpoint, which has a life of its own."""

    NONE = auto()
    CLOSED = auto()
    DESTROYED = auto()


class Federation(FederationBase):
    def __init__(
        self, config: Config, engine: Any = None, system: System | None = None, read: Callable[[], Config] | None = None
    ) -> None:
        """`read` reads the party file again."""
        self._config, self._system, self._pid = config, system or System(), os.getpid()
        self._read = read or (lambda: config)
        self._everyone = dict.fromkeys(config.everyone)
        self._ever_listed = self._everyone
        """What a former member delivered can still be fetched."""
        self._noted_roles: set[str] = set()
        self._lock = threading.RLock()
        self._ending = _Ending.CLOSED  # Until it is opened.
        self._abort_reason: str | None = None
        for name in config.serialization.allow:
            if risk := risk_of(name):
                log.warning("serialization.allow has %s, with which any peer can %s", name, risk)
        self._earlier_error = sys.exception()
        self._open(engine)

    @property
    def party(self) -> Party:
        return self._config.party

    @property
    def session_id(self) -> str:
        return self._config.session

    def parties(self, *roles: str) -> list[Party]:
        roles = tuple(as_text(role, "role") for role in roles)
        for role in set(roles) - self._noted_roles:
            self._noted_roles.add(role)
            if role not in (known := dict.fromkeys(party.role for party in self._everyone)):
                log.warning("no party has the role %r; the roles are %s", role, ", ".join(known))
        others = [party for party in self._config.everyone if party != self.party]
        return [party for party in others if party.role in roles or not roles]

    def remote(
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
    ) -> None:
        call, peers = self._call(name, tag, None, progress), as_parties(parties, self._everyone)
        if progress or supersede or not self._endpoint.shortcut.send(v, call, peers):
            Upload(self._endpoint.waiter, call).run(v, peers, supersede=supersede, as_is=as_is)

    def get(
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
        call, peers = self._call(name, tag, timeout, progress), as_parties(parties, self._ever_listed)
        if engine is not None:
            self._endpoint.use_engine(engine)
        fetched = self._endpoint.downloads.fetch(call, peers, len(peers), engine)
        if gc is not None:
            for table in [table for each in fetched for table in each.tables]:
                gc.add_gc_action(call.tag, table, "release", {})
        return list(map(_value_of, fetched))

    def gather(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> dict[Party, Any]:
        call, peers = self._call(name, tag, timeout, progress), as_parties(parties, self._ever_listed)
        needed = len(peers) if at_least is None else at_least
        if needed not in range(len(peers) + 1):
            raise ConfigError(f"at_least must be a whole number from 0 to {len(peers)}, the number of parties")
        return {each.party: each.value for each in self._endpoint.downloads.fetch(call, peers, needed)}

    def as_completed(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[tuple[Party, Any]]:
        call, peers = self._call(name, tag, timeout, progress), as_parties(parties, self._ever_listed)
        arrivals = self._endpoint.downloads.fetch_each(call, peers)
        return ((each.party, each.value) for each in arrivals)

    def latest(self, name: str, party: Party | str, *, timeout: float | None = None) -> tuple[str, Any]:
        call, peers = self._call(name, "", timeout, None), self._peers(party)
        if len(peers) != 1:
            raise ConfigError("latest takes one party")
        fetched = self._endpoint.downloads.fetch_latest(call, peers[0])
        return fetched.row.label[2], fetched.value

    def incoming(self, parties: Parties | None = None, *, timeout: float | None = None) -> Iterator[Arrived]:
        check_waiting(timeout, None)
        self._check_usable()
        peers = None if parties is None else self._peers(parties)

        def next_one() -> Arrived | None:
            call = self._call("", "", timeout, None)
            found = self._endpoint.downloads.fetch_any(call, peers, _BARRIER)
            return (found.party, *found.row.label[1:], found.value) if found else None

        return iter(next_one, None)

    def barrier(self, tag: Tag, parties: Parties | None = None, *, timeout: float | None = None) -> None:
        call = self._call(_BARRIER, tag, timeout, None)
        peers = [party for party in self._peers(self.parties() if parties is None else parties) if party != self.party]
        Upload(self._endpoint.waiter, call, is_barrier=True).run(None, peers)
        self._endpoint.downloads.meet(call, peers)

    def reload(self) -> None:
        self._check_usable()
        with self._lock:
            self._endpoint.reload(config := with_reloaded(self._config, self._read()))
            self._config, self._everyone = config, dict.fromkeys(config.everyone)
            self._ever_listed = self._everyone | self._ever_listed

    def stats(self) -> dict[Party, Stats]:
        others, driver = self._peers(self.parties()), self._endpoint.driver
        known = {peer.party: self._endpoint.stats_of(peer) for peer in driver.apply(driver.core.view).peers}
        return {party: known.get(party) or Stats() for party in others}

    def flush(self, timeout: float | None = None, *, progress: ProgressCallback | None = None) -> None:
        call = self._call("", "", timeout, progress)
        self._endpoint.flush(call)

    def close(self) -> None:
        self._close(sys.exception())

    def _close_at_exit(self) -> None:
        self._close(getattr(sys, "last_value", None))

    def _close(self, error: BaseException | None) -> None:
        """`error` is the one in flight, as in a `finally` block. A job that it ends may yet be resumed."""
        if self._may_end_now(partial(self._close, error)):
            with self._lock:
                self._recover()
                if self._begin_closing():
                    self._endpoint.close(is_clean=is_success(error) or error is self._earlier_error)

    def abort(self, reason: str) -> None:
        if self._may_end_now(partial(self.abort, reason)):
            if self._ending is _Ending.CLOSED and self._abort_reason is None:
                self._endpoint.interrupt()  # Closing may wait as long as a peer has no room.
            with self._lock:
                with suppress(FederationError):
                    self._recover()
                if self._begin_closing():
                    self._abort_reason = str(reason)
                    self._endpoint.abort(self._abort_reason)

    def destroy(self, parties: Parties | None = None) -> None:
        peers = self._peers(self._config.everyone if parties is None else parties)
        with self._lock:
            if self._ending is _Ending.DESTROYED:
                return
            with ExitStack() as undo:
                if self._ending is _Ending.CLOSED:
                    self._open()
                    undo.callback(self._endpoint.abort, self._abort_reason)  # The caller will not close it again.
                    undo.callback(self._begin_closing)
                    if self._abort_reason is not None:
                        self._endpoint.driver.apply(self._endpoint.driver.core.repeat_abort, self._abort_reason)
                self._endpoint.prepare_to_destroy(None if parties is None else peers)
                undo.pop_all()
            self._begin_closing()
            self._endpoint.destroy(self._abort_reason)
            self._ending = _Ending.DESTROYED

    def __repr__(self) -> str:
        return f"<Federation of {self.party} in session {self.session_id!r}>"

    def _presence(self, parties: list[Party]) -> dict[Party, Presence]:
        """This and the next two are for the integrations."""
        return self._endpoint.driver.apply(self._endpoint.driver.core.presence, parties)

    def _take_failure(self) -> FederationError | None:
        return self._endpoint.driver.apply(self._endpoint.driver.core.take_failure, None, False)

    def _is_acknowledged(self, party: Party, name: str, tag: str) -> bool:
        return self._endpoint.driver.apply(self._endpoint.driver.core.is_acknowledged, (str(party), name, tag))

    def _flush_for_destroy(self, parties: Parties | None) -> None:
        if self._ending is _Ending.NONE:
            peers = None if parties is None else self._peers(parties)
            self._endpoint.flush(Call(self._system.now()), peers, is_last_call=True)

    def _open(self, engine: Any = None, *, is_same_process: bool = False) -> None:
        self._endpoint = Endpoint(
            self._config, self._system, engine, self._recover_soon, is_same_process=is_same_process
        )
        self._ending = _Ending.NONE
        self._ever_listed = self._ever_listed | dict.fromkeys(self._endpoint.driver.core.former_members())
        atexit.register(self._close_at_exit)

    def _recover(self) -> None:
        """After Ctrl-C has landed within a step of the protocol, go on from what is on disk."""
        with self._lock:
            if self._ending is _Ending.NONE and (old := self._endpoint).driver.is_interrupted:
                old.let_go()
                self._open(old.engine, is_same_process=True)

    def _recover_soon(self) -> None:
        """So that the peers are answered even if the caller makes no further call for a while."""

        def recover() -> None:
            with suppress(FederationError):  # The next call tries again, and raises.
                self._recover()

        self._system.spawn("fedbus-recovery", recover)

    def _may_end_now(self, end: Callable[[], None]) -> bool:
        """A signal's handler may have stopped its thread within a step. Then the ending follows that step."""
        if os.getpid() != self._pid:
            return False
        if is_at_work := any(map(operator.call, self._endpoint.step_tests)):
            threading.Thread(target=end, name="fedbus-ending", daemon=False).start()
        return not is_at_work

    def _begin_closing(self) -> bool:
        atexit.unregister(self._close_at_exit)
        if was_open := self._ending is _Ending.NONE:
            self._ending = _Ending.CLOSED
        return was_open

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise FederationError("a connection does not survive a fork; use it in the process that opened it")
        if any(map(operator.call, self._endpoint.step_tests)):
            raise FederationError("a signal's handler has stopped a call halfway, and may only close or abort")
        if self._endpoint.driver.is_interrupted:
            self._recover()

    def _peers(self, parties: Parties) -> list[Party]:
        self._check_usable()
        return as_parties(parties, self._ever_listed)

    def _call(self, name: str, tag: Tag, timeout: float | None, progress: ProgressCallback | None) -> Call:
        self._check_usable()
        if timeout is not None or progress is not None:
            check_waiting(timeout, progress)
        now = self._system.now()
        return Call(now, *as_label(name, tag), math.inf if timeout is None else now + timeout, progress)


def connect(config: ConfigSource | None = None, *, engine: Any = None, **overrides: Any) -> Federation:
    """Join a session. `config` is a party file's path or a mapping; `overrides` are its top-level keys.

    By default it is the file that the environment variable FEDBUS_CONFIG names. With a Spark session as `engine`,
    its executors receive large values.
    """
    return open_federation(config, overrides, engine, System())


def open_federation(config: ConfigSource | None, overrides: dict[str, Any], engine: Any, system: System) -> Federation:
    if config is None and not (config := os.environ.get("FEDBUS_CONFIG")):
        raise ConfigError("give connect() a party file, set FEDBUS_CONFIG to one, or start it with `fedbus run`")
    # The job may have changed its folder by the time that it reloads.
    read = partial(load_config, config if isinstance(config, Mapping) else os.path.abspath(config), **overrides)
    return Federation(load_config(config, **overrides), engine, system, read)


def connect_as_fate(federation_session_id: str, party: object, runtime_conf: object, **kwargs: Any) -> Federation:
    sections = {engine: kwargs.pop(f"{engine}_config", None) for engine in ENGINES}
    conversion = convert_arguments(federation_session_id, party, runtime_conf, sections)
    for line in conversion.left_out:
        log.info("not carried over: %s", line)
    for party_id in conversion.routes_without_login:
        log.warning("the route table has no user and password for id %s, whose broker may refuse ours", party_id)
    engine = kwargs.pop("engine", None)
    return Federation(load_config(conversion.party_file, **kwargs), engine)
