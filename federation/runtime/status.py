"""What a party's job is doing, seen from another process.

Transfers are read from the journal, and the rest from the connection's report.
"""

from collections import Counter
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
from federation.runtime.posting import PeerStatus, Report, Waiting, report_in
from federation.runtime.sessions import bytes_in, stored_sessions
from federation.staging.area import is_held, look_at, staging_folder
from federation.storage.disk import DISK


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
    is_responding: bool | None = None
    """Whether a running job has reported when asked. None if it was not asked."""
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


def read_status(config: Config) -> JobStatus:
    """Peers and waits are as a running job last posted them. `observing` finds out whether that still holds."""
    status = read_stored(folder := staging_folder(config))
    if status.is_running:
        add_report(status, config, report_in(folder))
    if not status.has_state:
        status.last_finished_run = last_finished_run(config, DISK) or None
    return status


def read_stored(folder: Path, *, may_be_damaged: bool = False) -> JobStatus:
    """With `may_be_damaged`, unreadable transfers are left out."""
    try:
        status = JobStatus(is_running=is_held(folder))
        rows = look_at(folder)
    except CorruptDataError:
        if not may_be_damaged:
            raise
        rows = []
    except OSError as error:
        raise ConfigError(f"state_dir: cannot read {folder}: {error}") from None
    status.has_state = rows is not None
    _add_transfers(status, rows or [])
    _add_run(status, rows or [])
    return status


def add_report(status: JobStatus, config: Config, report: Report) -> None:
    status.broker_fault, status.waits = report.broker_fault, report.waits
    known = {peer.party: peer for peer in report.peers}
    absent = "unknown" if status.is_responding is False else "not seen"
    others = [str(party) for party in config.everyone if party != config.party]
    status.peers = [known.get(party) or PeerStatus(party, absent, None, None) for party in others]


def add_sizes(status: JobStatus, config: Config) -> None:
    folder = staging_folder(config)
    others = [each.folder for each in stored_sessions(config) if each.folder != folder]
    status.bytes_on_disk, status.other_sessions = bytes_in(folder), len(others)
    status.bytes_of_other_sessions = sum(map(bytes_in, others))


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
