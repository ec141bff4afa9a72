"""The connection to our own broker, opened again whenever it fails."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from federation.config import Config
from federation.errors import BrokerError, ConfigError
from federation.party import Party
from federation.runtime import log
from federation.runtime.addressing import Topics, nodes_of, open_any
from federation.runtime.system import System
from federation.wire.frames import Lane
from mq_backends import Backend, BackendError, Handler, Keeper, RefusedError, TopicBusyError
from mq_backends.base import Drop

_BUSY_PATIENCE_SECONDS = 3.0  # The broker needs a moment to notice that our last process died.
_RETRY_SECONDS = 1.0

OnMessage = Callable[[Lane, Callable[[], bool], bytes], bool]
"""Its second argument says whether the connection that brought the message is still in use."""


class Link:
    def __init__(self, config: Config, system: System) -> None:
        self._config, self._system = config, system
        self.address = config.broker.address
        self.topics = Topics(config.session)
        self.backend: Backend | None = None
        self.fault: BackendError | None = None
        """One that another thread has met, for the thread that reconnects."""
        self.dropped: dict[Party, Drop] = {}
        """Those for which the broker has dropped what it should have kept."""
        self.data_prefetch: int | None = None
        self._nodes = nodes_of(config)
        self._wants_data = self._has_data = True
        self._newest: Backend | None = None
        self._subscribing = system.lock()
        self._is_closed = False

    def open(self, on_message: OnMessage, keeper: Keeper | None = None) -> None:
        """Fails promptly unless `timeouts.connect` says otherwise, since a wrong setting is the likely cause."""
        self._on_message, began, limit = on_message, self._system.now(), self._config.timeouts.connect
        self._keeper, busy_since, has_warned = keeper or Keeper(), math.inf, False
        while self.backend is None:
            try:
                self.connect()
            except TopicBusyError:
                busy_since = min(busy_since, self._system.now())
                if self._system.now() - busy_since > _BUSY_PATIENCE_SECONDS:
                    party, session = self._config.party, self._config.session
                    raise ConfigError(f"{party} is already connected to session {session!r}") from None
                self._pause(0.2)
            except BackendError as error:
                problem, left = f"cannot use the broker at {self.address}", began + limit - self._system.now()
                if isinstance(error, RefusedError) or not limit:
                    raise BrokerError(f"{problem}: {error}; `fedbus doctor` can say more") from None
                if left <= 0:
                    raise BrokerError(f"{problem} (timeouts.connect is {limit:g} s): {error}") from None
                if not has_warned:
                    log.warning("%s yet (%s); trying for up to %g s", problem, error, limit)
                has_warned = True
                self._pause(min(left, _RETRY_SECONDS))

    def add_links(self, config: Config) -> None:
        """For new parties and routes. We then connect again, to use them.

        The links to former members stay, so that they can be told, and so that `remove` finds those links.
        """
        known, listed = self._config, set(config.everyone)
        config = replace(
            config, parties=(*config.parties, *(each for each in known.parties if each.party not in listed))
        )
        is_same = set(config.everyone) == set(known.everyone) and config.broker.routes == known.broker.routes
        if is_same or config.broker.mode != "replication":
            return
        try:
            open_any(nodes := nodes_of(config), self._system.open_backend).close()
        except BackendError as error:
            raise BrokerError(f"cannot link the new parties to the broker at {self.address}: {error}") from None
        self._config, self._nodes, self.fault = config, nodes, BackendError("its links have changed")

    def use_key_file(self, path: Path | None) -> None:
        """A backend may log in with our key whenever we connect."""
        if path != self._config.private_key:
            self._config = replace(self._config, private_key=path)
            self._nodes = nodes_of(self._config)

    def connect(self) -> None:
        backend = self._newest = open_any(self._nodes, self._system.open_backend)
        backend.keeper, backend.on_dropped = self._keeper, self._on_dropped
        # We come back here only after a fault, and a node that has gone silent takes long to rule out.
        self._nodes.sort(key=lambda node: node is backend.settings)
        with self._subscribing:
            try:
                self._subscribe(backend, Lane.CONTROL)
                if self._wants_data:
                    self._subscribe(backend, Lane.DATA)
            except BaseException:
                self._newest = None
                backend.close()
                raise
            self.backend, self._has_data = backend, self._wants_data
        if self._is_closed:
            self.disconnect()

    def disconnect(self) -> None:
        backend, self.backend, self._newest = self.backend, None, None
        if backend:
            backend.close()

    def read_data(self, wanted: bool) -> None:
        """Lend the data topic to another process, or take it back. A reconnection keeps to this."""
        with self._subscribing:
            self._wants_data = wanted
            if (backend := self.backend) and self._has_data != wanted and not self._is_closed:
                if wanted:
                    self._subscribe(backend, Lane.DATA)
                else:
                    backend.release(self.topics[self._config.party, Lane.DATA])
                self._has_data = wanted
                if backend is not self.backend:  # It was closed meanwhile, perhaps before the new reader joined it.
                    backend.close()

    def diagnose(self, party: Party) -> str | None:
        """May ask the broker."""
        backend = self.backend
        return backend.diagnose(self.topics[party, Lane.CONTROL]) if backend else None

    def remove(self, *, links: bool) -> None:
        """Only `close` may follow."""
        with suppress(BackendError):  # On some brokers only its reader can remove a topic.
            self.read_data(True)
        self._is_closed = True
        try:
            if (backend := self.backend) is None:
                raise BackendError("it is away")
            backend.remove([self.topics[self._config.party, lane] for lane in Lane], links=links)
        except BackendError as error:
            raise BrokerError(f"cannot remove our topics from {self.address}: {error}") from None

    def close(self) -> None:
        self._is_closed = True
        self.disconnect()

    def _on_dropped(self, name: str, drop: Drop) -> None:
        for party in [party for (party, _), topic in list(self.topics.items()) if topic.name == name]:
            if party not in self.dropped:
                log.warning("what we send %s stays in our state_dir, since %s", party, drop.cause)
            self.dropped[party] = drop

    def _pause(self, seconds: float) -> None:
        self._system.signal().sleep(self._system.jittered(seconds))

    def _subscribe(self, backend: Backend, lane: Lane) -> None:
        handler = partial(self._on_message, lane, lambda: backend is self._newest)
        prefetch = self.data_prefetch if lane is Lane.DATA else None
        topic = self.topics[self._config.party, lane]
        backend.subscribe(topic, handler if backend.asks_keeper else partial(self._keep, handler), prefetch=prefetch)

    def _keep(self, handler: Handler, message: bytes) -> bool:
        is_taken = handler(message)
        while is_taken and not (self._keeper.catch_up() or self._is_closed):
            self._pause(_RETRY_SECONDS)
        return is_taken and not (self._is_closed and self._keeper.is_behind())
