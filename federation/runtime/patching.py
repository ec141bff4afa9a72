"""Makes and applies the patches that the core asks for, on the publishing and the reading threads."""

from functools import lru_cache

from msgspec.structs import replace

from federation.errors import CorruptDataError
from federation.protocol.effects import Patching
from federation.protocol.rows import Key, Received, StoredSlice
from federation.runtime.driver import Driver
from federation.staging.bases import StoredBase
from federation.wire.compression import decompress
from federation.wire.envelope import Message
from federation.wire.frames import Buffer, Patch, Slice, ValueFrame
from federation.wire.matching import Matcher, Misses
from federation.wire.patches import apply_patch, make_patch

_MATCHERS, _NAMES = 16, 256
_LEAST_SAVING_BYTES = 64
"""More than a patch's frame adds."""


class Patcher:
    """For one thread at a time."""

    def __init__(self, driver: Driver) -> None:
        self._values = driver.area.values
        self._matchers: dict[Key, Matcher] = {}
        self._misses_of = lru_cache(_NAMES)(lambda name: Misses())

    def shortest(self, stored: StoredSlice, payload: Buffer, patching: Patching) -> tuple[Slice | Patch, Buffer]:
        frame, matchers = stored.frame, []
        for base in patching.bases:
            key = base.key if isinstance(base, Received) else (base.attempt,)  # A peer chooses its own attempts.
            known = self._matchers.pop(key, None)
            matchers.append(known or Matcher(StoredBase(self._values, base)))
            self._matchers[key] = matchers[-1]
        while len(self._matchers) > _MATCHERS:
            del self._matchers[next(iter(self._matchers))]
        data = decompress(memoryview(payload), frame.size)
        patch = make_patch(data, frame.offset, matchers, patching.line_rate, self._misses_of(patching.name))
        if patch is None or len(patch.payload) > len(payload) - _LEAST_SAVING_BYTES:
            return frame, payload
        return Patch(frame.attempt, frame.position, frame.stride, frame.size, patch.base), patch.payload


def unpatched(driver: Driver, message: Message) -> Message:
    """With a slice in place of its patch. If that fails, it is as if the value's frames were lost.

    Only one patch is applied, since each can stand for a large slice in a few bytes.
    """
    for place, (patch, payload) in enumerate(message.frames):
        if isinstance(patch, Patch) and isinstance(payload, memoryview):
            core, frames = driver.core, list(message.frames)
            value = driver.apply(core.find_base, message.sender, patch.base) if patch.base else None
            try:
                data = apply_patch(payload, patch.size, StoredBase(driver.area.values, value) if value else None)
            except CorruptDataError:
                if patch.base:
                    driver.apply(core.on_base_missing, message.sender, patch.base)
                return replace(message, frames=[each for each in frames if not isinstance(each[0], ValueFrame)])
            frames[place] = Slice(patch.attempt, patch.position, patch.stride, patch.size), data
            return replace(message, frames=frames)
    return message
