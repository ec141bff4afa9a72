"""The backend behind the relay. Each login has a connection to it, and the relay has one of its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from federation.relay import log
from federation.runtime.addressing import open_any
from mq_backends import Backend, BackendError, Settings, Topic, TopicBusyError

_FLUSH_SECONDS, _PEEK_SECONDS = 25, 1.0
"""The former ends before a proxy gives the request up."""


class Store:
    def __init__(self, nodes: Sequence[Settings]) -> None:
        self._nodes, self._lock = list(nodes), threading.Lock()
        self._own: Backend | None = None

    def open(self) -> Backend:
        return open_any(self._nodes)

    @contextmanager
    def own(self) -> Iterator[Backend]:
        """For one thread at a time. It is opened again after a fault."""
        with self._lock:
            try:
                self._own = self._own or self.open()
                self._own.check()
                yield self._own
            except BackendError:
                if failed := self._own:
                    self._own = None
                    self._nodes = sorted(self._nodes, key=lambda node: node is failed.settings)
                    failed.close()
                raise

    def check(self) -> None:
        with self.own():
            pass

    def free_bytes(self) -> int | None:
        with behind_the_relay(), self.own() as backend:
            return backend.free_bytes()

    def count_waiting(self, name: str) -> int | None:
        with behind_the_relay(), self.own() as backend:
            return backend.count_waiting(Topic(name))

    def seems_read(self, name: str) -> bool:
        """For a broker that gives no counts: whether the topic is empty, or has a reader at another relay."""
        with behind_the_relay(), closing(self.open()) as backend:
            try:
                return backend.borrow(Topic(name), 1).next(_PEEK_SECONDS) is None
            except TopicBusyError:
                return True

    def remove(self, topics: Sequence[Topic]) -> None:
        """Raises `TopicBusyError`, and removes none, if one of them is being read."""
        with closing(self.open()) as backend:
            for topic in topics:
                backend.borrow(topic, 1)
                if backend.count_waiting(topic) is not None:  # If not, only its reader can remove it.
                    backend.release(topic)
            backend.remove(topics)

    def remove_litter(self) -> None:
        with self.own() as backend:
            backend.remove_litter()

    def close(self) -> None:
        if backend := self._own:
            backend.close()


def flush(backend: Backend) -> None:
    if not backend.flush(_FLUSH_SECONDS):
        raise BackendError(backend.diagnose(Topic("")) or f"it has confirmed nothing for {_FLUSH_SECONDS} s")


@contextmanager
def behind_the_relay() -> Iterator[None]:
    """The cause names the relay's own hosts and folders, so it is for the log. A party can only try again."""
    try:
        yield
    except TopicBusyError:
        raise TopicBusyError("the topic already has a reader") from None
    except BackendError as error:
        log.warning("the backend failed: %s", error)
        raise BackendError("the backend behind the relay failed; the relay's log has the cause") from None
