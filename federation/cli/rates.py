"""Each transfer's rate and time left, from how far it had come at each look."""

from collections import deque
from collections.abc import Iterable

import msgspec

from federation.protocol.views import TransferView

_WINDOW_SECONDS = 10.0
_STALLED_SECONDS = 5.0
_STALLED_STEPS = 3


class Moving(msgspec.Struct):
    peer: str
    is_outgoing: bool
    name: str | None
    tag: str | None
    bytes: int
    """Acknowledged, when sending; otherwise staged."""
    total: int | None
    bytes_per_second: float | None = None
    seconds_left: float | None = None
    stalled_seconds: float | None = None


class Rates:
    """Progress comes in steps, which on a slow line are far apart. So a rate is measured from one step to another."""

    def __init__(self) -> None:
        self._meters: dict[tuple[str, bool, bytes], _Meter] = {}

    def measure(self, transfers: Iterable[TransferView], now: float) -> list[Moving]:
        known, self._meters, found = self._meters, {}, []
        for each in transfers:
            meter = known.get(key := (each.peer, each.is_outgoing, each.attempt))
            meter = self._meters[key] = meter if meter and each.done >= meter.done else _Meter(each.done, now)
            found.append(meter.read(each, now))
        return found


class _Meter:
    def __init__(self, done: int, now: float) -> None:
        self.done, self._moved_at = done, now
        self._steps: deque[tuple[float, int]] = deque()
        """The first look is none of them, since it fell anywhere between two."""

    def read(self, transfer: TransferView, now: float) -> Moving:
        if transfer.done > self.done:
            self._step(transfer.done, now)
        moving = Moving(transfer.peer, transfer.is_outgoing, transfer.name, transfer.tag, self.done, transfer.total)
        if self._is_stalled(now):
            moving.stalled_seconds = now - self._moved_at
        elif seconds := self._span():
            rate = moving.bytes_per_second = (self.done - self._steps[0][1]) / seconds
            if transfer.total is not None:
                moving.seconds_left = (transfer.total - self.done) / rate
        return moving

    def _step(self, done: int, now: float) -> None:
        if self._span() and self._is_stalled(now):  # The pause says nothing of the line.
            self._steps.clear()
        self.done, self._moved_at = done, now
        self._steps.append((now, done))
        while len(self._steps) > _STALLED_STEPS and now - self._steps[1][0] >= _WINDOW_SECONDS:
            self._steps.popleft()

    def _span(self) -> float:
        return self._steps[-1][0] - self._steps[0][0] if self._steps else 0

    def _is_stalled(self, now: float) -> bool:
        usual = self._span() / max(1, len(self._steps) - 1)
        return now - self._moved_at > max(_STALLED_SECONDS, _STALLED_STEPS * usual)
