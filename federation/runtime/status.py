"""What a party's job is doing, seen from another process.

Transfers are read from the journal. What only the connection knows, it posts in a small file beside that.
"""

import math
import os
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from federation.audit.log import last_finished_run
from federation.config import Config
from federation.errors import ConfigError, CorruptDataError
from federation.protocol.rows import (
    LOBBY,
    Checkpoint,
    Received,
    ReceiveState,
    Row,
    Run,
    SendState,
    Sent,
    StoredSlice,
    run_in,
)
from federation.protocol.views import PeerView, View
from federation.runtime.driver import Driver
from federation.staging.area import folders_of_all_sessions, is_held, look_at, staging_folder
from federation.storage.disk import DISK
from federation.storage.store import Store
from federation.wire.frames import Abort, as_reason

_STATUS = "status.json"
_POSTING_SECONDS = 0.5
_TRIES, _RETRY_SECONDS = 3, 0.01


class PeerStatus(msgspec.Struct):
    party: str
    state: str
    """One of `not seen`, `online`, `quiet`, `left` and `aborted`. Only a peer that we wait for is pinged."""
    heard_at: datetime | None
    note: str | None


class Waiting(msgspec.Struct):
    what: str
    name: str | None
    tag: str | None
    peers: list[str]
    since: datetime


class Transfer(msgspec.Struct):
    peer: str
    name: str | None
    tag: str | None
    bytes: int
    """Unacknowledged, when sending; otherwise staged."""
    total: int | None = None


class RunStatus(msgspec.Struct):
    id: str
    leader: str
    saved_at: datetime | None = None
    checkpoint_bytes: int | None = None


class JobStatus(msgspec.Struct, kw_only=True):
    is_running: bool = False
    has_state: bool = False
    run: RunStatus | None = None
    """The one that the party has entered and not finished."""
    is_waiting_for_run: bool = False
    last_finished_run: str | None = None
    broker_fault: str | None = None
    peers: list[PeerStatus] = []
    waits: list[Waiting] = []
    sending: list[Transfer] = []
    receiving: list[Transfer] = []
    unfetched: list[Transfer] = []
    kept: list[Transfer] = []
    """Fetched, or no longer waited for. They stay for a job that resumes."""
    kept_since: datetime | None = None
    bytes_on_disk: int = 0
    other_sessions: int = 0
    """Of this party, in the same `state_dir`."""
    bytes_of_other_sessions: int = 0


def read_status(config: Config, *, may_be_damaged: bool = False) -> JobStatus:
    """Peers and waits are known only while the job runs. With `may_be_damaged`, unreadable transfers are left out."""
    folder = staging_folder(config)
    try:
        status = JobStatus(is_running=is_held(folder))
        if status.is_running:
            status = _posted_in(folder) or status
            known = {peer.party: peer for peer in status.peers}
            others = [str(party) for party in config.everyone if party != config.party]
            status.peers = [known.get(party) or PeerStatus(party, "not seen", None, None) for party in others]
        others_folders = [each for each in folders_of_all_sessions(config) if each != folder]
        status.bytes_on_disk, status.other_sessions = _bytes_in(folder), len(others_folders)
        status.bytes_of_other_sessions = sum(map(_bytes_in, others_folders))
        rows = look_at(folder)
    except CorruptDataError:
        if not may_be_damaged:
            raise
        rows = []
    except OSError as error:
        raise ConfigError(f"state_dir: cannot read {folder}: {error}") from None
    status.has_state = rows is not None
    _add_transfers(status, rows or [])
    if rows is None:
        status.last_finished_run = last_finished_run(config, DISK) or None
    else:
        _add_run(status, rows)
    return status


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # The job is at work.
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _posted_in(folder: Path) -> JobStatus | None:
    for _ in range(_TRIES):  # The connection may be halfway through writing it.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((folder / _STATUS).read_bytes(), type=JobStatus)
        time.sleep(_RETRY_SECONDS)
    return None


def _add_run(status: JobStatus, rows: list[Row]) -> None:
    if (run := next((row for row in rows if isinstance(row, Run)), None)) is None:
        return
    status.last_finished_run = run.previous or None
    if run.id == LOBBY:
        status.is_waiting_for_run = status.is_running
    elif run_in(rows)[1]:  # It is about to remove its state, or was killed just before.
        status.last_finished_run = run.id
    else:
        status.run = RunStatus(run.id, run.leader)
        if saved := next((row for row in rows if isinstance(row, Checkpoint)), None):
            status.run.saved_at, status.run.checkpoint_bytes = datetime.fromtimestamp(saved.saved_at, UTC), saved.size


def _add_transfers(status: JobStatus, rows: list[Row]) -> None:
    held: Counter[bytes] = Counter()
    for row in rows:
        if isinstance(row, StoredSlice):
            held[row.frame.attempt] += row.length
    for row in rows:
        if isinstance(row, Sent) and row.state is not SendState.CANCELLED:
            status.sending.append(Transfer(*row.label, held[row.header.attempt]))
        elif isinstance(row, Received) and row.state is ReceiveState.PARTIAL:
            status.receiving.append(Transfer(row.peer, row.name, row.tag, *row.bytes_staged()))
        elif isinstance(row, Received) and row.state is ReceiveState.READY:
            status.unfetched.append(Transfer(row.peer, row.name, row.tag, row.extent, row.extent))
        elif isinstance(row, Received) and row.is_kept:
            status.kept.append(Transfer(row.peer, row.name, row.tag, row.extent, row.extent))
    if dates := [row.kept_since for row in rows if isinstance(row, Received) and row.is_kept and row.kept_since]:
        status.kept_since = datetime.fromtimestamp(min(dates), UTC)


class StatusFile:
    """The connection's side."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._core = driver, driver.core
        self._file = Store(driver.area.folder, disk=driver.system.disk).file(_STATUS)
        self._posted, self._posted_at = b"", -math.inf
        self._size = 0

    def update(self) -> None:
        if (now := self._driver.system.now()) - self._posted_at < _POSTING_SECONDS:
            return
        self._posted_at = now
        if (content := msgspec.json.encode(self._compose(self._driver.apply(self._core.view)))) != self._posted:
            with suppress(OSError):  # A full disk must not fail the job here.
                if not self._size:
                    self._file.remove()
                self._size = max(self._size, len(content))
                # In place, since ext4 makes a rename over a file wait for the disk, which can take a second.
                self._file.write(0, content.ljust(self._size))
                self._posted = content

    def _compose(self, view: View) -> JobStatus:
        waits = [Waiting(wait.what, wait.name, wait.tag, wait.peers, self._date(wait.began)) for wait in view.waits]
        peers = list(map(self._describe, view.peers))
        return JobStatus(is_running=True, has_state=True, broker_fault=view.broker_fault, peers=peers, waits=waits)

    def _describe(self, peer: PeerView) -> PeerStatus:
        if peer.heard_at is None:
            return PeerStatus(str(peer.party), "not seen", None, peer.mismatch)
        if isinstance(peer.farewell, Abort):
            return PeerStatus(str(peer.party), "aborted", self._date(peer.heard_at), as_reason(peer.farewell.reason))
        state = "online" if peer.is_online else "left" if peer.farewell else "quiet"
        return PeerStatus(str(peer.party), state, self._date(peer.heard_at), peer.mismatch)

    def _date(self, moment: float) -> datetime:
        return datetime.fromtimestamp(int(self._driver.clock.epoch + moment), UTC)
