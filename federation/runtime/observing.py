"""Believes only what is new: a report that was posted since we began to look, and a peer that has answered since."""

import math
import time
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from federation.protocol.rows import INLINE_BYTES
from federation.runtime.posting import PeerStatus, Pulse, Report, report_in
from federation.staging.area import is_held, knock

PATIENCE_SECONDS = 5.0
"""For the first report, and then for a peer's first answer."""
_STALE_SECONDS = 3.0
_BUSY_ROUND_TRIP_SECONDS, _IDLE_ROUND_TRIP_SECONDS = 20.0, 2.0
"""The most that is allowed for, with and without large values that may hold up an answer."""
_POLLING_SECONDS = 0.1


class Condition(Enum):
    STOPPED = auto()
    ASKED = auto()
    """It holds its staging, and has yet to report."""
    REPORTING = auto()
    UNRESPONSIVE = auto()


class Sight(NamedTuple):
    condition: Condition
    report: Report
    is_settled: bool = True
    """False while the party or a peer still has time to answer."""

    @property
    def is_responding(self) -> bool | None:
        return {Condition.REPORTING: True, Condition.UNRESPONSIVE: False}.get(self.condition)


class Observer:
    """It has no clock or file of its own."""

    def __init__(self) -> None:
        self._pulse: Pulse | None = None
        self._looked_at = self._asked_at = self._changed_at = -math.inf
        self._since: float | None = None
        """By the connection's clock, when its reports began to come. None while they do not."""

    def see(self, report: Report | None, now: float) -> Sight:
        """`report` is None if the party is not running."""
        if report is None:
            self._looked_at = -math.inf
            return Sight(Condition.STOPPED, Report())
        pulse, last = report.pulse, self._pulse
        if now - self._looked_at > _STALE_SECONDS:  # Whatever we find may have been there for long.
            self._pulse, self._asked_at, self._since = pulse, now, None
        elif pulse and pulse != last:
            if self._since is None or last is None or pulse.began != last.began:
                self._since = pulse.now
            self._pulse, self._changed_at = pulse, now
        elif self._since is not None and now - self._changed_at > _STALE_SECONDS:
            self._asked_at, self._since = -math.inf, None
        self._looked_at = now
        if self._since is None or pulse is None:
            is_early = self._since is not None or now - self._asked_at < PATIENCE_SECONDS
            doubted = Report(peers=[PeerStatus(peer.party, "unknown", peer.heard_at, None) for peer in report.peers])
            return Sight(Condition.ASKED if is_early else Condition.UNRESPONSIVE, doubted, not is_early)
        peers = [_judged(peer, pulse, self._since, bool(report.broker_fault)) for peer in report.peers]
        is_settled = bool(report.broker_fault) or all(peer.state != "unknown" for peer in peers)
        return Sight(Condition.REPORTING, replace(report, peers=peers), is_settled)


def _judged(peer: PeerStatus, pulse: Pulse, since: float, is_cut_off: bool) -> PeerStatus:
    """Having heard from it proves nothing, since its messages may have waited in the broker."""
    if peer.state not in ("online", "quiet"):
        return peer
    if is_cut_off:
        return replace(peer, state="unknown", waits_for=[])
    note = "it does not answer"
    is_busy = any(each.total is None or each.total > INLINE_BYTES for each in pulse.activity.transfers)
    longest = _BUSY_ROUND_TRIP_SECONDS if is_busy else _IDLE_ROUND_TRIP_SECONDS
    if (answer := pulse.activity.answers.get(peer.party)) and answer.asked_at >= since:
        if pulse.now - answer.asked_at < _STALE_SECONDS + min(answer.round_trip, longest):
            return replace(peer, state="online")
    elif pulse.now - since < PATIENCE_SECONDS:
        return replace(peer, state="unknown", waits_for=[])
    elif pulse.now - since < longest:
        note = "it does not answer, or the line is slow"
    return replace(peer, state="quiet", note=peer.note or note, waits_for=[])


def look(observer: Observer, folder: Path) -> Sight:
    knock(folder)
    return observer.see(report_in(folder) if is_held(folder) else None, time.monotonic())


def look_until_settled(folder: Path) -> Sight:
    observer, deadline = Observer(), time.monotonic() + 2 * PATIENCE_SECONDS
    while not (sight := look(observer, folder)).is_settled and time.monotonic() < deadline:
        time.sleep(_POLLING_SECONDS)
    return sight
