"""Removes the topics of sessions that nobody has logged in to for a long time.

A relay leaves a lease for each session in use on a topic of the backend, and renews it now and then. So relays that
stand side by side respect each other's sessions, and any one of them cleans up after one that is gone for good.
"""

import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec

from federation.errors import ConfigError
from federation.party import Party, as_party
from federation.relay import log
from federation.relay.members import topics_of
from federation.relay.store import Store, behind_the_relay, flush
from mq_backends import Backend, BackendError, Loan, RefusedError, Topic, TopicBusyError

VERSION = 1
LEASES = Topic("fedbus-relay-leases")
MOST_SESSIONS = 4096
"""That one party may have begun, and that have not yet been removed."""

_SPARE = 1 / 16
"""A lease lasts this much longer than it must, and is renewed when that is used up."""
_MOST_READ, _READ_SECONDS, _LONGEST_PAUSE_SECONDS = 65535, 60, 3600
_RETURN_SECONDS = 600
"""For which parties may come back to a relay that was down for longer than their leases."""


class Lease(msgspec.Struct, frozen=True):
    version: int
    session: str = ""
    parties: tuple[str, ...] = ()
    until: float = 0
    """In seconds since 1970."""


class _Held(NamedTuple):
    until: float
    parties: Collection[Party]
    begun_by: Party


class Sessions:
    def __init__(self, store: Store, keep_for: float, now: Callable[[], float] = time.time) -> None:
        self._store, self._keep_for, self._now = store, keep_for, now
        self.pause = min(_LONGEST_PAUSE_SECONDS, keep_for * _SPARE)
        """Between two sweeps."""
        self._held: dict[str, _Held] = {}
        self._begun: Counter[Party] = Counter()
        self._lock = threading.Lock()
        self._first_sweep_at = now() + min(keep_for, _RETURN_SECONDS)

    def use(self, session: str, party: Party, listed: Collection[Party]) -> None:
        """Call it before the session's topics are made, and again for as long as a login lasts."""
        if self._is_held(session, listed):
            return
        with self._lock:
            if self._is_held(session, listed):
                return
            if (earlier := self._held.get(session)) is None and self._begun[party] >= MOST_SESSIONS:
                raise RefusedError(
                    f"{party} has begun {MOST_SESSIONS:,} sessions that the relay still keeps; reuse one"
                )
            until = self._now() + self._keep_for * (1 + _SPARE)
            with behind_the_relay(), self._store.own() as backend:
                _publish(backend, [msgspec.json.encode(Lease(VERSION, session, tuple(map(str, listed)), until))])
            self._held[session] = _Held(until, listed, earlier.begun_by if earlier else party)
            self._begun[party] += earlier is None

    def sweep(self, on_removed: Callable[[list[Topic]], None]) -> None:
        if self._now() < self._first_sweep_at:
            return
        self._store.remove_litter()
        with self._lock:
            self._held = {session: held for session, held in self._held.items() if held.until > self._now()}
            self._begun = Counter(held.begun_by for held in self._held.values())
        with suppress(TopicBusyError), closing(self._store.open()) as backend:  # If busy, another relay is at it.
            loan, end = backend.borrow(LEASES, _MOST_READ), secrets.token_hex(16).encode()
            _publish(backend, [end])
            leases: dict[str, Lease] = {}
            later, count, is_complete = list[bytes](), 0, False
            for message in _read(backend, loan, end):
                count, is_complete = count + 1, message == end
                with suppress(msgspec.DecodeError, UnicodeError):  # It is the end of an earlier sweep.
                    if (lease := msgspec.json.decode(message, type=Lease)).version > VERSION:
                        later.append(message)
                    else:
                        leases[lease.session] = _merged(lease, leases.get(lease.session, lease))
            if later or not is_complete:  # One that we have not read may be a renewal.
                log.warning("removed no session, since some leases are from a later release, or there are too many")
            for lease in list(leases.values()) if is_complete and not later else ():
                if lease.until < self._now() and self._remove(lease, on_removed):
                    del leases[lease.session]
            _publish(backend, [*later, *map(msgspec.json.encode, leases.values())])
            loan.settle(count)

    def _is_held(self, session: str, listed: Collection[Party]) -> bool:
        held = self._held.get(session)
        return held is not None and held.until >= self._now() + self._keep_for and held.parties is listed

    def _remove(self, lease: Lease, on_removed: Callable[[list[Topic]], None]) -> bool:
        with self._lock, suppress(TopicBusyError, ConfigError):
            if not ((held := self._held.get(lease.session)) and held.until >= self._now()):
                topics = [topic for _, topic in topics_of(lease.session, map(as_party, lease.parties))]
                self._store.remove(topics)
                log.info("removed what was left of session %.100r", lease.session)
                on_removed(topics)
                return True
        return False


def _merged(one: Lease, other: Lease) -> Lease:
    parties = tuple(map(sys.intern, dict.fromkeys(one.parties + other.parties)))
    return Lease(VERSION, one.session, parties, max(one.until, other.until))


def _publish(backend: Backend, messages: list[bytes]) -> None:
    for message in messages:
        backend.publish(LEASES, message, keep=True)
    flush(backend)


def _read(backend: Backend, loan: Loan, end: bytes) -> Iterator[bytes]:
    for _ in range(_MOST_READ):
        deadline = time.monotonic() + _READ_SECONDS
        while (file := loan.next(1)) is None:
            backend.check()
            if time.monotonic() > deadline:
                raise BackendError("its leases do not come back")
        with file:
            yield (message := file.read())
        if message == end:
            return
