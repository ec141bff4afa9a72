"""Follows a party file and its key file, since a Flower app cannot call `reload`."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from federation.config import Config
from federation.config.key_file import read_all_keys
from federation.connection import Federation
from federation.errors import FederationError

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_CPU_SHARE = 0.02
"""A file with a thousand parties takes a tenth of a second to read."""


class PartyFile:
    def __init__(self, config: Config, read: Callable[[], Config]) -> None:
        self.config, self._read = config, read
        """What the connection is to read when it reloads."""
        self._last_read: object = None
        self._applied: object = None
        self._complaint = ""

    @contextmanager
    def followed_by(self, fed: Federation) -> Iterator[None]:
        """On a thread, since a party that waits may need a new key to hear anything at all."""
        stopping = threading.Event()

        def follow() -> None:
            cost = 0.0
            while not stopping.wait(max(_POLL_SECONDS, cost / _CPU_SHARE)):
                began = time.thread_time()
                self.look(fed)
                cost = time.thread_time() - began

        (thread := threading.Thread(target=follow, name="fedbus-flower-file", daemon=True)).start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def look(self, fed: Federation) -> None:
        """A change counts once it is read twice, since a file that is being saved may lack its last parties."""
        before, self._last_read = self._last_read, None
        try:
            config = self._read()
            keys = read_all_keys(config.private_key) if config.private_key else []
            found = self._last_read = config, [key.public for key in keys]
            if found != before:
                self._complaint = ""
            elif found != self._applied:
                self.config = config
                fed.reload()
                self._applied = found
        except FederationError as error:
            if str(error) != self._complaint:
                log.warning("going on with the party file as it was: %s", error)
            self._complaint = str(error)
