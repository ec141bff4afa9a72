"""Writes one party's audit log for one session. Callers serialise access."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import force_setattr, replace

from federation.audit.entries import (
    FIRST_PREVIOUS,
    VERSION,
    decode_entry,
    encode_entry,
    link_to,
)
from federation.config import Config
from federation.errors import CorruptDataError, FederationError
from federation.protocol.notes import Close, Connect, Keys, Note, Signed
from federation.staging.area import audit_file, staging_folder
from federation.storage.appending import AppendFile, read_intact
from federation.storage.disk import Disk, disk_error
from federation.wire.keyring import Keyring
from federation.wire.keys import PrivateKey

_CHECKPOINT_EVERY_RECORDS = 100
_CHECKPOINT_EVERY_SECONDS = 10
_ALWAYS_SIGNED = Connect, Keys, Close
_encode = msgspec.json.Encoder().encode


_Chain = tuple[int, int, str, float, bytes | None]
"""The log's end, the next number, the last record's digest, when it was last signed, and the latest signature whose
batch is in it. It is replaced as a whole, so that an interrupted write leaves it as it was."""


def log_path(config: Config) -> Path:
    return audit_file(staging_folder(config))


def last_finished_run(config: Config, disk: Disk) -> str:
    """Nothing else is left of it. Empty if the log does not say."""
    with suppress(OSError, CorruptDataError):  # Opening the log reports these.
        records = (record for _, record in read_intact(disk, str(log_path(config)), 0) if b'"finished":' in record)
        for record in deque(records, 1):
            return decode_entry(record).finished or ""
    return ""


class AuditLog:
    def __init__(self, config: Config, disk: Disk, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock
        self._config, self._disk, self._path = config, disk, log_path(config)
        self._key: PrivateKey | None = None
        self.file: AppendFile | None = None
        self._chain: _Chain = 0, 0, FIRST_PREVIOUS, 0, None

    def open(self, keyring: Keyring | None, now: float, synced: int, run: str | None = None) -> None:
        """Damage beyond its first `synced` bytes is the work of a power cut."""
        if not (config := self._config).audit:
            return
        try:
            self._disk.make_folder(str(self._path.parent))
            if config.staging.fsync is not False:
                self._disk.sync_folder(str(config.state_dir))
            log = self.file = AppendFile(self._disk, str(self._path), fsync=config.staging.fsync)
            if last := deque(log.replay(synced), 1):
                self._chain = log.end, decode_entry(last[0][1]).number + 1, link_to(last[0][1]), 0, None
            torn_bytes = log.file.size() - log.end
        except OSError as error:
            raise disk_error(error, f"write the audit log {self._path}") from None
        except CorruptDataError as error:
            raise CorruptDataError(f"cannot continue the audit log {self._path}; move it aside: {error}") from None
        first = Connect(session=config.session, party=str(config.party), run=run, torn_bytes=torn_bytes)
        self.write_keys(first, keyring, now)

    def write_keys(self, note: Keys, keyring: Keyring | None, now: float) -> None:
        """From this record on, our newest key signs."""
        note, earlier = replace(note, public_keys={}), self._key
        if keyring:
            listed = {str(party): str(key) for party, key in keyring.listed.items()}
            successions = {party: each for party, each in keyring.successions.items() if each} or None
            note, self._key = replace(note, public_keys=listed, successions=successions), keyring.own[-1]
        try:
            self.write([(now, note)], now)
        except FederationError:
            self._key = earlier
            raise

    def write(self, notes: Sequence[tuple[float, Note]], now: float) -> None:
        """All are in the file on return, or none."""
        if self.file is None:
            return
        end, number, previous, signed_at, shared = self._chain
        records, skew = [], self._wall_clock() - now
        for moment, note in notes:
            time = datetime.fromtimestamp(moment + skew, UTC)
            note = replace(note, version=VERSION, number=number, previous=previous, time=time)
            if seconds := getattr(note, "seconds", None):
                force_setattr(note, "seconds", (seconds * 1e6 + 0.5) // 1 / 1e6)  # Quicker than `round`.
            if isinstance(note, Signed) and note.batch:
                if note.peer_signature == shared:
                    force_setattr(note, "batch", b"")
                shared = note.peer_signature
            is_due = number % _CHECKPOINT_EVERY_RECORDS == 0 or now - signed_at > _CHECKPOINT_EVERY_SECONDS
            if is_due or type(note) in _ALWAYS_SIGNED:
                record, signed_at = encode_entry(note, self._key), now
            else:
                record = _encode(note)
            records.append(record)
            number, previous = number + 1, sha256(record).hexdigest()
        try:
            self.file.end = end
            self.file.append(records)
        except OSError as error:
            raise disk_error(error, f"write the audit log {self._path}") from None
        self._chain = self.file.end, number, previous, signed_at, shared

    def look_for_deletion(self) -> None:
        if log := self.file:
            log.look_for_deletion()

    def close(self) -> None:
        if log := self.file:
            log.file.close()
