"""Hands the core's messages to the broker, for one thread at a time."""

from federation.runtime.driver import Driver
from federation.runtime.link import Link
from federation.runtime.packing import Packer
from mq_backends import Backend, BackendError

_CONFIRM_SECONDS = 0.02


class Publisher:
    def __init__(self, driver: Driver, link: Link, packer: Packer) -> None:
        self._driver, self._core, self._link, self._packer = driver, driver.core, link, packer
        self.lock = driver.system.lock()
        """While it is held, no other thread makes a message."""
        self._backend: Backend | None = None

    def publish_small(self) -> None:
        """On the thread that has just made them, if that is quick, since waking another costs more."""
        try:
            if not self.lock._is_owned() and self.lock.acquire(blocking=False):
                while (backend := self._link.backend) and backend.is_prompt() and self._publish(backend, True):
                    if self._core.due_at > self._driver.clock.now:
                        break
                self.lock.release()
        except BaseException as error:
            if self.lock._is_owned():  # Ctrl-C may have come just as it was taken.
                self.lock.release()
            self._link.fault = error if isinstance(error, BackendError) else BackendError("a publish was interrupted")
            if not isinstance(error, BackendError):
                raise

    def work(self, backend: Backend) -> bool:
        """Publishes a message, or waits a moment for the confirms that hold it up. False if there is nothing to do."""
        with self.lock:
            if self._publish(backend, False):
                return True
            handed = self._driver.apply(self._core.confirms_awaited)
        if handed is not None and backend.flush(_CONFIRM_SECONDS):
            self._driver.apply(self._core.on_flushed, handed)
        return handed is not None

    def _publish(self, backend: Backend, small_only: bool) -> bool:
        if (publish := self._driver.apply(self._core.next_message, backend.unconfirmed(), small_only)) is None:
            return False
        if backend is not self._backend:
            self._backend = backend
            self._packer.on_new_backend()
        topics = self._link.topics
        if publish.patching or publish.followers:
            packed, shared = self._packer.pack_group(publish)
        else:
            packed, shared = [(publish, self._packer.pack(publish))], None
        for each, messages in packed:
            for message in messages:
                backend.publish(topics[each.receiver, each.lane], message, keep=each.keep)
        if shared:
            backend.share([topics[each.receiver, each.lane] for each, _ in packed], shared)
        return True
