"""Hands the core's messages to the broker. Its thread also keeps the core's time, and reconnects.

A thread that has just made a small message publishes it itself when it can, since waking another costs more.
"""

import math
from collections.abc import Callable

from federation.errors import BrokerError
from federation.protocol.effects import Publish
from federation.runtime import log
from federation.runtime.driver import Driver
from federation.runtime.link import Link
from federation.runtime.packing import Packer
from federation.runtime.system import Lock
from federation.wire.frames import MAX_MESSAGE_BYTES
from mq_backends import Backend, BackendError, RefusedError

_CONFIRM_SECONDS = 0.02
_LEEWAY_SECONDS = 0.002
"""A batch is left this much longer to the thread that is filling it."""


class Publisher:
    def __init__(self, driver: Driver, link: Link, packer: Packer, on_tick: Callable[[], None]) -> None:
        self._driver, self._core, self._system = driver, driver.core, driver.system
        self._link, self._packer, self._on_tick = link, packer, on_tick
        self._publishing = self._system.lock()
        self._signal = self._system.signal()
        self._wakes_at = math.inf
        self._ticks_at = self._system.now() + self._core.tick_seconds
        self._fault: BackendError | None = None
        """One that another thread met."""
        self._reported = 0
        self._is_stopping = self._is_idle = False
        self.join: Callable[[float], None] = lambda seconds: None

    def start(self) -> None:
        self._on_connected()
        self.join = self._system.spawn("fedbus-publisher", self._run)

    def stop(self) -> None:
        """Publishes nothing more, but for a call that is blocked until the link is closed."""
        self._is_stopping = True
        self._signal.set()

    def is_at_work(self) -> bool:
        return self._publishing._is_owned()

    def held_back(self) -> Lock:
        """While it is held, no message is being made."""
        return self._publishing

    def reconnect(self, reason: str) -> None:
        self._fault = BackendError(reason)
        self._signal.set()

    def dispatch(self) -> None:
        """Call it after events that may have made a message."""
        if (self._core.context.urgent or self._core.context.ready) and not self.is_at_work():
            try:
                self._publish_small()
            except BaseException as error:
                if self.is_at_work():  # Ctrl-C came just as the lock was taken.
                    self._publishing.release()
                self._fault = error if isinstance(error, BackendError) else BackendError("a publish was interrupted")
                if error is not self._fault:
                    raise
        if self._is_idle and not self._driver.apply(self._core.is_idle):
            self._is_idle, self._ticks_at = False, min(self._ticks_at, self._system.now() + self._core.tick_seconds)
            self._signal.set()
        if self._fault or self._core.draining or self._core.scheduler.due_at() + _LEEWAY_SECONDS < self._wakes_at:
            self._signal.set()

    def _publish_small(self) -> None:
        context, broker = self._core.context, self._core.broker
        if self._publishing.acquire(blocking=False):
            try:
                backend = self._link.backend
                while backend and (context.urgent or context.ready) and broker.is_connected and backend.is_prompt():
                    if self._is_stopping or not self._publish_next(backend, small_only=True):
                        break
            finally:
                self._publishing.release()

    def _run(self) -> None:
        # glibc gives freed memory back to the kernel in blocks as large as the largest it has seen. Having seen
        # this one, it keeps the buffers of one message for the next, which spares a page fault for every 2 KiB sent.
        bytes(2 * MAX_MESSAGE_BYTES)
        try:
            while not self._is_stopping and (backend := self._link.backend):
                try:
                    self._turn(backend)
                except BackendError as fault:
                    if not self._is_stopping:
                        self._reconnect(fault)
        except RefusedError as error:
            self._driver.apply(self._core.fail, BrokerError(f"the broker at {self._link.address} refuses us: {error}"))
        except Exception as error:
            log.exception("the publisher failed")
            self._driver.apply(self._core.fail, error)

    def _turn(self, backend: Backend) -> None:
        core, apply = self._core, self._driver.apply
        if self._fault:
            raise self._fault
        backend.check()
        if self._system.now() >= self._ticks_at:
            if not apply(core.on_tick):
                raise BackendError("messages no longer come back from it")
            self._keep_house()
        with self._publishing:
            if self._publish_next(backend, small_only=False):
                return
            handed = core.broker.handed
        if core.broker.flushed < core.broker.flush_wanted or (core.context.ready and not core.broker.pace.has_room()):
            if backend.flush(_CONFIRM_SECONDS):
                apply(core.on_flushed, handed)
            return
        if core.draining and handed != self._reported:
            self._reported = handed
            apply(core.on_all_published)
        self._wakes_at = math.inf
        self._wakes_at = min(self._ticks_at, core.scheduler.due_at() + _LEEWAY_SECONDS)
        self._signal.sleep(self._wakes_at - self._system.now())
        self._wakes_at = math.inf

    def _publish_next(self, backend: Backend, *, small_only: bool) -> bool:
        if (publish := self._driver.apply(self._next, backend.unconfirmed(), small_only)) is None:
            return False
        topics = self._link.topics
        if publish.patching or publish.followers:
            packed, shared = self._packer.pack_group(publish)
        else:
            packed, shared = [(publish, self._packer.pack(publish))], None
        for each, messages in packed:
            for message in messages:
                each.stats.bytes_sent += len(message)
                backend.publish(topics[each.receiver, each.lane], message, keep=each.keep)
        if shared:
            backend.share([topics[each.receiver, each.lane] for each, _ in packed], shared)
        return True

    def _next(self, unconfirmed: int, small_only: bool) -> Publish | None:
        self._core.broker.on_confirms(unconfirmed)
        return self._core.scheduler.next_message(small_only=small_only)

    def _on_connected(self) -> None:
        backend = self._link.backend
        self._driver.apply(self._core.on_connected, backend is not None and backend.can_share())

    def _keep_house(self) -> None:
        driver, core = self._driver, self._core
        driver.look_for_deletion()
        driver.commit()
        driver.tidy()
        driver.area.values.remove_spares()
        self._on_tick()
        self._is_idle = driver.apply(core.is_idle)
        self._ticks_at = self._system.now() + (core.idle_tick_seconds if self._is_idle else core.tick_seconds)

    def _reconnect(self, fault: BackendError) -> None:
        """Returns once connected or stopped. Raises `RefusedError` when trying again cannot help."""
        core, apply, began = self._core, self._driver.apply, self._system.now()
        with self._publishing:
            apply(core.on_fault, str(fault))
            self._fault = None
        self._link.disconnect()
        if isinstance(fault, RefusedError):
            raise fault
        log.warning("lost the broker at %s (%s); reconnecting", self._link.address, fault)
        while self._pause(self._system.jittered(apply(core.broker.retry_pause))):
            try:
                self._link.connect()
            except BackendError as error:
                # Even a refused login may pass: a restarting broker loads its users after it listens.
                apply(core.on_fault, str(error))
            else:
                log.info("reconnected to %s after %.1f s", self._link.address, self._system.now() - began)
                return self._on_connected()

    def _pause(self, seconds: float) -> bool:
        """False once stopped."""
        until = self._system.now() + seconds
        while not self._is_stopping and (now := self._system.now()) < until:
            if now >= self._ticks_at:
                self._keep_house()
            self._wakes_at = -math.inf
            self._signal.sleep(min(until, self._ticks_at) - now)
        return not self._is_stopping
