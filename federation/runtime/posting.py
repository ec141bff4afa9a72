"""What only the connection knows, it posts in a small file beside the journal.

Someone who wants more knocks. For a few seconds after that, each report says when it was made, how far the transfers
have come, and which peers have answered a roll call.
"""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from federation.protocol.views import Activity, PeerView, View
from federation.runtime.driver import Driver
from federation.staging.area import last_knock
from federation.storage.store import Store
from federation.wire.frames import Abort, as_reason

_STATUS = "status.json"
_POSTING_SECONDS, _WATCHED_SECONDS = 0.5, 3.0
_TRIES, _RETRY_SECONDS = 3, 0.01


class PeerStatus(msgspec.Struct):
    party: str
    state: str
    """One of `not seen`, `online`, `quiet`, `left` and `aborted`. An observer may also find it `unknown`."""
    heard_at: datetime | None
    note: str | None
    waits_for: list[str] = []
    """From us, in words."""


class Waiting(msgspec.Struct):
    what: str
    name: str | None
    tag: str | None
    peers: list[str]
    since: datetime


class Pulse(msgspec.Struct):
    """Its times are by the connection's own clock."""

    began: float
    now: float
    run: str
    activity: Activity


class Report(msgspec.Struct, kw_only=True):
    broker_fault: str | None = None
    peers: list[PeerStatus] = []
    waits: list[Waiting] = []
    pulse: Pulse | None = None


def report_in(folder: Path) -> Report:
    """The last one, whose author may have been frozen or killed since."""
    for _ in range(_TRIES):  # The connection may be halfway through writing it.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((folder / _STATUS).read_bytes(), type=Report)
        time.sleep(_RETRY_SECONDS)
    return Report()


class StatusFile:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._core = driver, driver.core
        self._file = Store(driver.area.folder, disk=driver.system.disk).file(_STATUS)
        self._posted, self._posted_at = b"", -math.inf
        self._size = 0
        self._knock, self._watched_until = last_knock(driver.area.folder), -math.inf
        self.is_watched = False

    def update(self) -> None:
        if (now := self._driver.system.now()) - self._posted_at < _POSTING_SECONDS:
            return
        if (knock := last_knock(self._driver.area.folder)) != self._knock:
            self._knock, self._watched_until = knock, now + _WATCHED_SECONDS
        self._posted_at, self.is_watched = now, now < self._watched_until
        report = self._compose(view := self._driver.apply(self._core.view))
        if self.is_watched:
            activity = self._driver.apply(self._core.on_watched)
            report.pulse = Pulse(self._driver.clock.began, view.now, self._driver.run, activity)
        if (content := msgspec.json.encode(report)) != self._posted:
            with suppress(OSError):  # A full disk must not fail the job here.
                if not self._size:
                    self._file.remove()
                self._size = max(self._size, len(content))
                # In place, since ext4 makes a rename over a file wait for the disk, which can take a second.
                self._file.write(0, content.ljust(self._size))
                self._posted = content

    def _compose(self, view: View) -> Report:
        waits = [Waiting(wait.what, wait.name, wait.tag, wait.peers, self._date(wait.began)) for wait in view.waits]
        peers = [self._describe(peer) for peer in view.peers if peer.party != self._driver.config.party]
        return Report(broker_fault=view.broker_fault, peers=peers, waits=waits)

    def _describe(self, peer: PeerView) -> PeerStatus:
        if peer.heard_at is None:
            return PeerStatus(str(peer.party), "not seen", None, peer.mismatch)
        if isinstance(peer.farewell, Abort):
            return PeerStatus(str(peer.party), "aborted", self._date(peer.heard_at), as_reason(peer.farewell.reason))
        state = "online" if peer.is_online else "left" if peer.farewell else "quiet"
        return PeerStatus(str(peer.party), state, self._date(peer.heard_at), peer.mismatch, peer.waits_for)

    def _date(self, moment: float) -> datetime:
        return datetime.fromtimestamp(int(self._driver.clock.epoch + moment), UTC)
