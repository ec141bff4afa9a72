"""The connection's own thread. It turns to the publisher and the upkeep when they are due, and reconnects."""

import math
from collections.abc import Callable

from federation.errors import BrokerError
from federation.protocol.core import Life
from federation.runtime import log
from federation.runtime.driver import Driver
from federation.runtime.link import Link
from federation.runtime.publisher import Publisher
from federation.runtime.upkeep import Upkeep
from federation.wire.frames import MAX_MESSAGE_BYTES
from mq_backends import Backend, BackendError, RefusedError

_LEEWAY_SECONDS = 0.002
"""A batch is left this much longer to the thread that is filling it."""


class Background:
    def __init__(self, driver: Driver, link: Link, publisher: Publisher) -> None:
        self._driver, self._core, self._system = driver, driver.core, driver.system
        self._link, self._publisher, self._upkeep = link, publisher, Upkeep(driver)
        self._signal, self._wakes_at = self._system.signal(), math.inf
        self.join: Callable[[float], None] = lambda seconds: None

    def start(self) -> None:
        self._on_connected()
        self.join = self._system.spawn("fedbus-publisher", self._run)

    def stop(self) -> None:
        """Nothing more is published, but for a call that is blocked until the link is closed."""
        self._driver.apply(self._core.enter, Life.SILENT)
        self._signal.set()
        self._driver.sync_signal.set()

    def dispatch(self) -> None:
        """Call it after events that may have made a message."""
        if (due_at := self._core.due_at) <= self._driver.clock.now:
            try:
                self._publisher.publish_small()
            except BaseException:
                self._signal.set()
                raise
            due_at = self._core.due_at
        is_hastened = self._upkeep.is_idle and self._upkeep.hasten()
        if is_hastened or self._link.fault or due_at + _LEEWAY_SECONDS < self._wakes_at:
            self._signal.set()

    def _run(self) -> None:
        # glibc gives freed memory back to the kernel in blocks as large as the largest it has seen. Having seen
        # this one, it keeps the buffers of one message for the next, which spares a page fault for every 2 KiB sent.
        bytes(2 * MAX_MESSAGE_BYTES)
        try:
            while self._core.life() < Life.SILENT and (backend := self._link.backend):
                try:
                    self._turn(backend)
                except BackendError as fault:
                    if self._core.life() < Life.SILENT:
                        self._reconnect(fault)
        except RefusedError as error:
            self._driver.apply(self._core.fail, BrokerError(f"the broker at {self._link.address} refuses us: {error}"))
        except Exception as error:
            log.exception("the publisher failed")
            self._driver.apply(self._core.fail, error)

    def _turn(self, backend: Backend) -> None:
        if self._link.fault:
            raise self._link.fault
        backend.check()
        if self._system.now() >= self._upkeep.due_at:
            if not self._driver.apply(self._core.on_tick):
                raise BackendError("messages no longer come back from it")
            self._upkeep.run()
        if not self._publisher.work(backend):
            self._wakes_at = min(self._upkeep.due_at, self._core.due_at + _LEEWAY_SECONDS)
            self._signal.sleep(self._wakes_at - self._system.now())
            self._wakes_at = math.inf

    def _on_connected(self) -> None:
        backend = self._link.backend
        self._driver.apply(self._core.on_connected, backend is not None and backend.can_share())

    def _reconnect(self, fault: BackendError) -> None:
        """Returns once connected or stopped. Raises `RefusedError` when trying again cannot help."""
        apply, began = self._driver.apply, self._system.now()
        with self._publisher.lock:
            pause = apply(self._core.on_fault, str(fault))
            self._link.fault = None
        self._link.disconnect()
        if isinstance(fault, RefusedError):
            raise fault
        log.warning("lost the broker at %s (%s); reconnecting", self._link.address, fault)
        while self._pause(self._system.jittered(pause)):
            try:
                self._link.connect()
            except BackendError as error:
                # Even a refused login may pass: a restarting broker loads its users after it listens.
                pause = apply(self._core.on_fault, str(error))
            else:
                log.info("reconnected to %s after %.1f s", self._link.address, self._system.now() - began)
                return self._on_connected()

    def _pause(self, seconds: float) -> bool:
        """False once stopped."""
        until, self._wakes_at = self._system.now() + seconds, -math.inf
        while self._core.life() < Life.SILENT and (now := self._system.now()) < until:
            if now >= self._upkeep.due_at:
                self._upkeep.run()
            self._signal.sleep(min(until, self._upkeep.due_at) - now)
        self._wakes_at = math.inf
        return self._core.life() < Life.SILENT
