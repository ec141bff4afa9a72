"""One party's folder for one session, held by one connection at a time."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from federation.config import Config
from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.protocol.rows import KeyChange, Row
from federation.staging import migration
from federation.staging.journal import JOURNAL, VERSION, Journal, Thresholds, read_rows, write_journal
from federation.staging.marks import read_marks, remove_marks
from federation.staging.recovery import audit_ends, corrections, doubted_bytes
from federation.staging.syncing import Syncs
from federation.staging.values import Values
from federation.storage.disk import DISK, Disk, typed_errors
from federation.storage.store import Store
from federation.wire.envelope import fingerprint, party_slug
from federation.wire.keyring import Succession, Successions

_HELD = "held"


def staging_folder(config: Config) -> Path:
    return config.state_dir / "staging" / party_slug(config.session, config.party)


def audit_file(folder: Path) -> Path:
    """That belongs to a staging folder."""
    return folder.parent.parent / "audit" / f"{folder.name}.tfrecord"


def folders_of_all_sessions(config: Config) -> list[Path]:
    own = staging_folder(config)
    marked = {mark.parent for mark in own.parent.glob(f"*/{mark_of(config.party)}")}
    return sorted(marked | {own} if own.exists() else marked)


def mark_of(party: Party) -> str:
    """A file that holds the session's name, or nothing. The folder's own name shortens both, so two can look alike."""
    return f"party-{fingerprint(party.role, party.party_id)[:10].hex()}"


def is_held(folder: Path) -> bool:
    """It looks at a lock of its own, since trying the main one could keep a starting connection out.

    Those who look share that lock, so that they do not take each other for a connection. They make no file either,
    which could keep the folder from being removed.
    """
    try:
        with open(folder / _HELD, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def knock(folder: Path) -> None:
    """Tells the connection, if there is one, that someone is watching."""
    with suppress(FileNotFoundError):
        os.utime(folder / _HELD)


def last_knock(folder: str) -> int:
    """It changes with each."""
    with suppress(OSError):
        return os.stat(f"{folder}/{_HELD}").st_mtime_ns
    return 0


def look_at(folder: Path, disk: Disk = DISK) -> list[Row] | None:
    """The live rows, if there is any state. It changes nothing, so it is safe beside a connection."""
    try:
        if (version := migration.version_of(Store(str(folder), disk=disk))) == 1:
            return [row for row in migration.read_ledger(str(folder), Store(f"{folder}/out")) if not row.names()]
        return read_rows(disk, str(folder)) if version else None
    except FileNotFoundError:  # The job has just destroyed it.
        return None


class HeldArea:
    """The folder, whatever state it is in."""

    def __init__(self, config: Config, disk: Disk = DISK, folder: Path | None = None) -> None:
        """`folder` may be that of another session of this party."""
        self.folder, self._disk = str(folder or staging_folder(config)), disk
        self._resources = ExitStack()
        with self._opening(config):
            disk.make_folder(self.folder)
            self._resources.callback(disk.lock(f"{self.folder}/lock"))

    def close(self) -> None:
        self._resources.close()

    def destroy(self) -> None:
        # In this order: files without a journal are swept by the next run, while the reverse is damage.
        with typed_errors(f"remove {self.folder}"):
            self._cut_torn_audit_log()
            for name in migration.LEDGER, JOURNAL:
                self._disk.remove(f"{self.folder}/{name}")
                self._disk.sync_folder(self.folder)
            self._disk.remove_folder(self.folder)
        self.close()
        self._disk.remove_empty_folders(self.folder)  # On NFS, our locks were in the way.

    def _cut_torn_audit_log(self) -> None:
        """Without our marks, what a power cut has left at its end would count as damage."""
        path, mark = str(audit_file(Path(self.folder))), read_marks(self._disk, self.folder).audit
        if (end := audit_ends(self._disk, path, mark)[0]) >= mark and self._disk.exists(path):
            with self._disk.open(path, write=True) as file:
                file.truncate(end)
                file.sync()

    @contextmanager
    def _opening(self, config: Config) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self.close)
            try:
                yield
            except BlockingIOError:
                raise ConfigError(f"{config.party} is already connected to session {config.session!r}") from None
            except OSError as error:
                raise ConfigError(f"state_dir: cannot use {self.folder}: {error}") from None
            undo.pop_all()


class StagingArea(HeldArea):
    def __init__(
        self, config: Config, disk: Disk = DISK, thresholds: Thresholds | None = None, folder: Path | None = None
    ) -> None:
        super().__init__(config, disk, folder)
        fsync = config.staging.fsync
        # What other processes write is synced at once. The sender's slices seldom stay long enough to need a sync.
        self.top, inbox, self.spool = (
            Store(self.folder + name, fsync=fsync is not False, disk=disk) for name in ("", "/in", "/spool")
        )
        outbox, bases = (Store(self.folder + name, fsync=bool(fsync), disk=disk) for name in ("/out", "/bases"))
        with self._opening(config):
            for store in inbox, outbox, bases, self.spool:
                disk.make_folder(store.folder)
            for folder in list(Path(self.folder).parents)[:3] if fsync is not False else ():
                with suppress(PermissionError):  # The one above state_dir may not be ours to read.
                    disk.sync_folder(str(folder))
            self._bring_up_to_date(inbox)
            marks, audit_path = read_marks(disk, self.folder), str(audit_file(Path(self.folder)))
            audit_end, logged = audit_ends(disk, audit_path, marks.audit)
            journal = Journal(
                disk, self.folder, thresholds or Thresholds(), fsync=fsync, synced=marks.journal, logged=logged
            )
            self.journal = self._resources.enter_context(closing(journal))
            session = config.session if self.folder == str(staging_folder(config)) else ""
            self.top.file(mark_of(config.party)).write(0, session.encode(), may_sync=False)
            self.values = Values(journal, inbox, outbox, bases, is_grouped=fsync is None)
            self.syncs = Syncs(disk, self.folder, journal, self.values, marks, fsync=fsync)
            doubtful = journal.take_doubtful()
            journal.log.append([])  # It cuts off a torn end.
            if changes := corrections(journal.rows(), doubtful, self.values):
                journal.append(changes, {})
            self.syncs.take_over(doubted_bytes(journal.rows(), doubtful, self.values), audit_path, audit_end)
            self.values.sweep(journal.rows())
            disk.remove_folder(f"{self.folder}/scratch")
            self._resources.callback(disk.lock(f"{self.folder}/{_HELD}", wait=True))

    def successions(self) -> Successions:
        """Of the peers' keys."""
        learnt: dict[str, list[Succession]] = {}
        for row in self.journal.rows():
            if isinstance(row, KeyChange):
                learnt.setdefault(row.peer, []).append(row.succession)
        return learnt

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        with typed_errors(f"write in {self.folder}"):
            (root := Path(self.folder, "scratch")).mkdir(exist_ok=True)
            temporary = tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True)
        with temporary as folder:
            yield Path(folder)

    def destroy(self) -> None:
        self.journal.close()
        super().destroy()

    def _bring_up_to_date(self, inbox: Store) -> None:
        version, has_journal = migration.version_of(self.top), self._disk.exists(f"{self.folder}/{JOURNAL}")
        if version > VERSION:
            raise CorruptDataError(f"{self.folder} is of version {version}; this fedbus reads up to {VERSION}")
        if version > 1 and not has_journal:
            raise CorruptDataError(f"the journal in {self.folder} was deleted")
        if version == 1 or not has_journal:
            # A ledger of version 1 is about to go, so what replaces it must be on the disk.
            outbox = Store(f"{self.folder}/out", fsync=True, disk=self._disk)
            rows = migration.convert(self.folder, inbox, outbox) if version else []
            remove_marks(self._disk, self.folder)
            write_journal(self._disk, self.folder, rows)
            self._disk.sync_folder(self.folder)
        if version < VERSION:
            migration.mark_version(self.top, VERSION)
