"""`remote` in one event, for a small value of Python's own types that nothing stands in the way of."""

import sys
from functools import partial
from typing import Any

from blake3 import blake3
from crc32c import crc32c

from federation.codec.contents import Consent
from federation.codec.likeness import likeness_of
from federation.codec.plain import encode_plain
from federation.party import Party
from federation.protocol.rows import INLINE_BYTES, StoredSlice
from federation.runtime import telemetry
from federation.runtime.calls import Call, Waiter
from federation.wire.compression import compress
from federation.wire.envelope import message_capacity
from federation.wire.frames import Closing, IfRepeated, Slice
from federation.wire.slicing import stride_for

_FRAME_BYTES = 768
"""More than a small frame and its signature take, but for the name and tag."""


class Shortcut:
    def __init__(self, waiter: Waiter) -> None:
        self._waiter, self._driver, self._core = waiter, waiter.driver, waiter.driver.core
        capacity = message_capacity(waiter.driver.config.max_message_size)
        self._room, self._stride = min(INLINE_BYTES, capacity // 2) - _FRAME_BYTES, stride_for(capacity)

    def send(self, value: Any, call: Call, parties: list[Party], if_repeated: IfRepeated) -> bool:
        """False if it takes an `Upload`. Nothing has happened then."""
        driver, name, tag = self._driver, call.name, call.tag
        if driver.config.egress is not None or telemetry.API in sys.modules:
            return False
        if (stream := encode_plain(value, self._room - 4 * len(name + tag))) is None:
            return False
        attempt, size, caller = driver.system.random_bytes(16), len(stream), driver.system.caller()
        body = bytes(compress(stream)) if driver.config.compress else stream
        stored = StoredSlice(Slice(attempt, 1, self._stride, size), len(body), crc32c(body), True)
        likeness = likeness_of(value, Consent(), size) if if_repeated else b""
        closing = Closing(attempt, 2, size, 0, blake3(blake3(stream).digest()).digest(), likeness)
        if not driver.apply(self._core.send_at_once, name, tag, parties, closing, stored, body, if_repeated):
            return False
        if caller.can_be_cancelled:
            caller.if_cancelled(partial(driver.apply, self._core.allow_repeat, name, tag, list(map(str, parties))))
        try:
            if not driver.commit() and (wait := driver.apply(self._core.commit_of, attempt, call.deadline)):
                self._waiter.wait(wait)
        except BaseException as error:
            driver.apply(self._core.withdraw, attempt, f"the sender met {type(error).__name__}", False)
            driver.apply(self._core.end_send, attempt)
            driver.commit()
            raise
        finally:
            self._waiter.dispatch()
        return True
