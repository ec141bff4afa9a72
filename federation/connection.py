"""`connect`, and the connection that hands each call to `runtime`."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from federation.arguments import Parties, Tag, as_label, as_parties, as_quorum, as_text, check_waiting
from federation.base import Arrived, Collector, FederationBase
from federation.codec.risks import risk_of
from federation.config import Config, ConfigSource, load_config
from federation.config.fate import ENGINES, convert_arguments
from federation.config.schema import with_reloaded
from federation.errors import ConfigError, FederationError
from federation.party import Party
from federation.progress import ProgressCallback, Stats
from federation.protocol.rows import Label
from federation.protocol.views import Presence
from federation.runtime.calls import Call
from federation.runtime.dialogue import Dialogue
from federation.runtime.download import Awaited
from federation.runtime.lifetime import Lifetime, make_way_for
from federation.runtime.system import System
from federation.runtime.upload import Upload
from federation.sums.calls import Sums
from federation.sums.messages import SUM_PREFIX
from federation.sums.results import Aggregate
from federation.wire.frames import IfRepeated

__all__ = ["Federation", "connect"]

_BARRIER = "fedbus.barrier"
_value_of = attrgetter("value")
log = logging.getLogger("federation.base")  # As the docs name it.


class Federation(FederationBase):
    def __init__(
        self, config: Config, engine: Any = None, system: System | None = None, read: Callable[[], Config] | None = None
    ) -> None:
        """`read` reads the party file again."""
        self._config, self._system = config, system or System()
        self._read = read or (lambda: config)
        self._everyone = dict.fromkeys(config.everyone)
        self._noted_roles: set[str] = set()
        for name in config.serialization.allow:
            if risk := risk_of(name):
                log.warning("serialization.allow has %s, with which any peer can %s", name, risk)
        make_way_for(config)
        self._life = self._open(engine)
        self._life.give_to(self)
        self._sums = Sums(Dialogue(self._life))
        self._ever_listed = self._everyone | dict.fromkeys(self._life.endpoint.driver.core.former_members())
        """What a former member delivered can still be fetched."""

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
        first_wins: bool = False,
    ) -> None:
        call, peers = self._call(name, tag, None, progress), as_parties(parties, self._everyone)
        if_repeated = (
            IfRepeated.FAIL if not self._config.resume else IfRepeated.YIELD if first_wins else IfRepeated.COMPARE
        )
        if progress or supersede or not self._life.endpoint.shortcut.send(v, call, peers, if_repeated):
            Upload(self._life.endpoint.waiter, call, if_repeated).run(v, peers, supersede=supersede, as_is=as_is)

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
            self._life.endpoint.use_engine(engine)
        fetched = self._life.endpoint.downloads.fetch(call, peers, len(peers), engine)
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
        grace: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> dict[Party, Any]:
        call, peers = self._call(name, tag, timeout, progress), as_parties(parties, self._ever_listed)
        needed, seconds = as_quorum(at_least, grace, len(peers))
        fetched = self._life.endpoint.downloads.fetch(call, peers, needed, grace=seconds)
        return {each.party: each.value for each in fetched}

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
    ) -> Iterator[tuple[Party, Any]]:
        return iter(self._next_completed(name, tag, parties, at_least, grace, timeout, progress), None)

    def contribute(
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
        call, peers = self._call(name, tag, timeout, None), as_parties(to, self._everyone)
        if len(peers) != 1:
            raise ConfigError("a contribution goes to one party")
        return self._sums.contribute(call, v, peers[0], weight, is_masked=bool(masked))

    def aggregate(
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
        call, peers = self._call(name, tag, timeout, None), as_parties(parties, self._ever_listed)
        if not peers:
            raise ConfigError("a sum needs at least one party", None, call.name, call.tag)
        return self._sums.aggregate(call, peers, *as_quorum(at_least, grace, len(peers), 1), is_masked=bool(masked))

    def latest(self, name: str, party: Party | str, *, timeout: float | None = None) -> tuple[str, Any]:
        call, peers = self._call(name, "", timeout, None), self._peers(party)
        if len(peers) != 1:
            raise ConfigError("latest takes one party")
        fetched = self._life.endpoint.downloads.fetch_latest(call, peers[0])
        return fetched.row.label[2], fetched.value

    def incoming(self, parties: Parties | None = None, *, timeout: float | None = None) -> Iterator[Arrived]:
        check_waiting(timeout, None)
        self._life.check_usable()
        peers = None if parties is None else self._peers(parties)

        def next_one() -> Arrived | None:
            call = self._call("", "", timeout, None)
            found = self._life.endpoint.downloads.fetch_any(call, peers, _is_the_users)
            return (found.party, *found.row.label[1:], found.value) if found else None

        return iter(next_one, None)

    def barrier(self, tag: Tag, parties: Parties | None = None, *, timeout: float | None = None) -> None:
        call = self._call(_BARRIER, tag, timeout, None)
        peers = [party for party in self._peers(self.parties() if parties is None else parties) if party != self.party]
        if_repeated = IfRepeated.YIELD if self._config.resume else IfRepeated.FAIL
        Upload(self._life.endpoint.waiter, replace(call, is_inner=True), if_repeated).run(None, peers)
        self._life.endpoint.downloads.meet(call, peers)

    def reload(self) -> None:
        self._life.check_usable()
        with self._life.lock:
            self._life.endpoint.reload(config := with_reloaded(self._config, self._read()))
            self._config, self._everyone = config, dict.fromkeys(config.everyone)
            self._ever_listed, self._life.config = self._everyone | self._ever_listed, config

    def stats(self) -> dict[Party, Stats]:
        others, driver = self._peers(self.parties()), self._life.endpoint.driver
        known = {peer.party: self._life.endpoint.stats_of(peer) for peer in driver.apply(driver.core.view).peers}
        return {party: known.get(party) or Stats() for party in others}

    def flush(self, timeout: float | None = None, *, progress: ProgressCallback | None = None) -> None:
        call = self._call("", "", timeout, progress)
        self._life.endpoint.flush(call)

    def close(self) -> None:
        self._life.close(sys.exception())

    def abort(self, reason: str) -> None:
        self._life.abort(reason)

    def destroy(self, parties: Parties | None = None) -> None:
        peers = self._peers(self._config.everyone if parties is None else parties)
        self._life.destroy(None if parties is None else peers)

    def __repr__(self) -> str:
        return f"<Federation of {self.party} in session {self.session_id!r}>"

    def _presence(self, parties: list[Party]) -> dict[Party, Presence]:
        """This and the next two are for the integrations."""
        return self._life.endpoint.driver.apply(self._life.endpoint.driver.core.presence, parties)

    def _take_failure(self) -> FederationError | None:
        return self._life.endpoint.driver.apply(self._life.endpoint.driver.core.take_failure, None, False)

    def _is_acknowledged(self, party: Party, name: str, tag: str) -> bool:
        return self._life.endpoint.driver.apply(
            self._life.endpoint.driver.core.is_acknowledged, (str(party), name, tag)
        )

    def _next_completed(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        at_least: int | None,
        grace: float | None,
        timeout: float | None,
        progress: ProgressCallback | None,
    ) -> Callable[[], tuple[Party, Any] | None]:
        call, peers = self._call(name, tag, timeout, progress), as_parties(parties, self._ever_listed)
        awaited = Awaited(dict.fromkeys(peers), *as_quorum(at_least, grace, len(peers)))

        def next_one() -> tuple[Party, Any] | None:  # It refers to this connection, which so stays open.
            self._life.check_usable()
            found = self._life.endpoint.downloads.fetch_next(call, awaited)
            return (found.party, found.value) if found else None

        return next_one

    def _flush_for_destroy(self, parties: Parties | None) -> None:
        if self._life.is_open:
            peers = None if parties is None else self._peers(parties)
            self._life.endpoint.flush(Call(self._system.now()), peers, is_last_call=True)

    def _open(self, engine: Any) -> Lifetime:
        return Lifetime(self._config, self._system, engine)

    def _peers(self, parties: Parties) -> list[Party]:
        self._life.check_usable()
        return as_parties(parties, self._ever_listed)

    def _call(self, name: str, tag: Tag, timeout: float | None, progress: ProgressCallback | None) -> Call:
        self._life.check_usable()
        if timeout is not None or progress is not None:
            check_waiting(timeout, progress)
        now = self._system.now()
        return Call(now, *as_label(name, tag), math.inf if timeout is None else now + timeout, progress)


def _is_the_users(label: Label) -> bool:
    return not label[1].startswith((_BARRIER, SUM_PREFIX))


def connect(config: ConfigSource | None = None, *, engine: Any = None, **overrides: Any) -> Federation:
    """Join a session. `config` is a party file's path or a mapping; `overrides` are its top-level keys.

    By default it is the file that the environment variable FEDBUS_CONFIG names. With a Spark session as `engine`,
    its executors receive large values.
    """
    read = party_file_reader(config, overrides)
    return Federation(read(), engine, System(), read)


def party_file_reader(config: ConfigSource | None, overrides: dict[str, Any]) -> Callable[[], Config]:
    if config is None and not (config := os.environ.get("FEDBUS_CONFIG")):
        raise ConfigError("give a party file, set FEDBUS_CONFIG to one, or start the program with `fedbus run`")
    # The job may have changed its folder by the time that it reloads. The first errors name the file as it was given.
    sources = chain([config], repeat(config if isinstance(config, Mapping) else os.path.abspath(config)))
    return lambda: load_config(next(sources), **overrides)


def connect_as_fate(federation_session_id: str, party: object, runtime_conf: object, **kwargs: Any) -> Federation:
    sections = {engine: kwargs.pop(f"{engine}_config", None) for engine in ENGINES}
    conversion = convert_arguments(federation_session_id, party, runtime_conf, sections)
    for line in conversion.left_out:
        log.info("not carried over: %s", line)
    for party_id in conversion.routes_without_login:
        log.warning("the route table has no user and password for id %s, whose broker may refuse ours", party_id)
    engine = kwargs.pop("engine", None)
    return Federation(load_config(conversion.party_file, **kwargs), engine)
