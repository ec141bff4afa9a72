"""Who is listed, as the relay's file says from one moment to the next."""

import threading
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from federation.config.schema import members_in
from federation.config.sources import Node, read_file
from federation.errors import ConfigError
from federation.party import Party
from federation.relay import log
from federation.runtime.addressing import Topics
from federation.wire.frames import Lane
from federation.wire.keys import PublicKey
from mq_backends import Topic

_LEAST_PAUSE_SECONDS = 0.2


class Members:
    def __init__(self, path: Path) -> None:
        """Raises `ConfigError` for a file that is of no use. Later, such a file changes nothing."""
        self._path, self._lock = path, threading.Lock()
        self._last_read = read_file(path)
        self._applied: Node | None = self._last_read
        self._read_at = time.monotonic()
        self.keys = _keys_in(self._last_read)
        self.ever_listed = frozenset(self.keys)

    def follow(self) -> None:
        """Reads the file after this call began, and no more often than a stranger could be allowed to ask for."""
        asked_at = time.monotonic()
        with self._lock:
            if self._read_at <= asked_at:
                time.sleep(max(0, self._read_at + _LEAST_PAUSE_SECONDS - time.monotonic()))
                self._read_at = time.monotonic()
                try:
                    self._apply(read_file(self._path))
                except ConfigError as error:
                    log.warning("%s; the parties stay as they were", error)

    def find(self, session: str, name: str) -> tuple[Party, Topic] | None:
        """A topic of a party that is listed, or once was."""
        return _topics_by_name(session, self.ever_listed).get(name)

    def _apply(self, tree: Node) -> None:
        is_steady, self._last_read = tree == self._last_read, tree
        if tree == self._applied:
            return
        listed = _keys_in(tree)
        keys = listed if is_steady else self.keys | listed  # A file that is being saved may lack its end.
        for party in sorted(party for party in {*keys, *self.keys} if keys.get(party) != self.keys.get(party)):
            change = "is removed" if party not in keys else "has a new key" if party in self.keys else "is added"
            log.info("%s %s", party, change)
        if keys != self.keys:
            self.ever_listed, self.keys = self.ever_listed.union(keys), keys
        self._applied = tree if keys == listed else None


def topics_of(session: str, parties: Iterable[Party]) -> list[tuple[Party, Topic]]:
    topics = Topics(session)
    return [(party, topics[party, lane]) for party in parties for lane in Lane]


@lru_cache(32)
def _topics_by_name(session: str, parties: frozenset[Party]) -> Mapping[str, tuple[Party, Topic]]:
    return {topic.name: (party, topic) for party, topic in topics_of(session, parties)}


def _keys_in(tree: Node) -> dict[Party, PublicKey]:
    keys: dict[Party, PublicKey] = {}
    for member in members_in(tree):
        if member.party in keys:
            raise tree.value["parties"].error(f"{member.party} is listed twice")
        if member.public_key is None:
            raise tree.value["parties"].error(f"a relay knows each party by its key, and {member.party} has none")
        keys[member.party] = member.public_key
    return keys
