"""Removes what a job left, without telling its peers anything."""

import time
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from federation.config import Config
from federation.errors import ConfigError
from federation.protocol.rows import Label, Received, ReceiveState, run_in
from federation.runtime.link import Link
from federation.runtime.system import System
from federation.staging.area import HeldArea, StagingArea
from federation.storage.disk import typed_errors


def remove_remains(config: Config, system: System | None = None) -> None:
    """Our topics with the messages in them, our links, and our staging. Raises `ConfigError` while the job runs."""
    system = system or System()
    with closing(HeldArea(config, system.disk)) as area, closing(Link(config, system)) as link:
        link.open(lambda *_: False)
        link.remove(links=True)
        area.destroy()


def remove_staging(config: Config, folder: Path) -> None:
    """Raises `ConfigError` while the job runs."""
    with closing(HeldArea(config, folder=folder)) as area:
        area.destroy()


def remove_expired(config: Config, folder: Path, keep_for: float) -> list[Received]:
    """The fetched values in a staging folder that are older than that. One with no date counts from now."""
    with closing(StagingArea(config, folder=folder)) as area:
        rows = [row for row in area.journal.rows() if isinstance(row, Received)]
        kept = [row for row in rows if row.state is ReceiveState.FETCHED]
        now = int(time.time())
        dated = [replace(row, kept_since=now) for row in kept if not row.kept_since]
        expired = [row for row in kept if (row.kept_since or now) <= now - keep_for]
        area.journal.append({row.key: row for row in dated}, {})
        _release(area, expired)
    return expired


def remove_fetched(config: Config, label: Label | None = None) -> None:
    """For a command that resumes by itself, once its work is done. It does what a close without `resume` would."""
    if config.resume:
        return
    # If another process has connected meanwhile, they go when that one closes.
    with suppress(ConfigError), closing(StagingArea(config)) as area:
        if run_in(area.journal.rows())[0]:
            return
        rows = [row for row in area.journal.rows() if isinstance(row, Received) and label in (None, row.label)]
        _release(area, [row for row in rows if row.ends_with_job(config.staging.keep_for)])


def _release(area: StagingArea, rows: list[Received]) -> None:
    area.journal.append({row.key: replace(row, state=ReceiveState.RELEASED) for row in rows}, {})
    area.syncs.sync(area.syncs.point())
    area.values.remove([row for row in rows if not row.is_inline])
    with typed_errors(f"compact the journal in {area.folder}"):
        snapshot = area.journal.snapshot()
        area.journal.adopt(area.syncs.draft(snapshot), snapshot)
    area.syncs.sync(area.syncs.point())
