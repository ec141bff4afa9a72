"""Writes one party's audit log for one session. Callers serialise access."""

from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import asdict, astuple, replace

from federation.audit.entries import (
    FIRST_PREVIOUS,
    SIGNED_KINDS,
    VERSION,
    Entry,
    decode_entry,
    encode_entry,
    link_to,
)
from federation.config import Config
from federation.errors import CorruptDataError, FederationError
from federation.protocol.notes import Connect, Keys, Note
from federation.staging.appending import AppendFile
from federation.staging.disk import Disk, disk_error
from federation.wire.envelope import party_slug
from federation.wire.keyring import Keyring
from federation.wire.keys import PrivateKey

_CHECKPOINT_EVERY_RECORDS = 100
_CHECKPOINT_EVERY_SECONDS = 10


class _Chain(msgspec.Struct, frozen=True):
    """Replaced as a whole, so that an interrupted write leaves it as it was."""

    end: int = 0
    number: int = 0
    previous: str = FIRST_PREVIOUS
    signed_at: float = 0
    shared_signature: bytes = b""
    """The latest whose batch is in the log."""


def log_path(config: Config) -> Path:
    return config.state_dir / "audit" / f"{party_slug(config.session, config.party)}.tfrecord"


class AuditLog:
    def __init__(self, config: Config, disk: Disk, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock
        self._config, self._disk, self._path = config, disk, log_path(config)
        self._key: PrivateKey | None = None
        self._log: AppendFile | None = None
        self._chain = _Chain()

    def open(self, keyring: Keyring | None, now: float) -> None:
        if not (config := self._config).audit:
            return
        try:
            self._disk.make_folder(str(self._path.parent))
            if config.staging.fsync:
                self._disk.sync_folder(str(config.state_dir))
            log = self._log = AppendFile(self._disk, str(self._path), fsync=config.staging.fsync)
            if last := deque(log.replay(), 1):
                self._chain = _Chain(log.end, decode_entry(last[0][1]).number + 1, link_to(last[0][1]))
            torn_bytes = log.file.size() - log.end
        except OSError as error:
            raise disk_error(error, f"write the audit log {self._path}") from None
        except CorruptDataError as error:
            raise CorruptDataError(f"cannot continue the audit log {self._path}; move it aside: {error}") from None
        self.write_keys(Connect(session=config.session, party=str(config.party), torn_bytes=torn_bytes), keyring, now)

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
        if self._log is None:
            return
        end, number, previous, signed_at, shared = astuple(self._chain)
        records, skew = [], self._wall_clock() - now
        for moment, note in notes:
            kind, facts = note.kind, asdict(note)
            if summary := facts.pop("summary", None):
                facts |= asdict(summary)
            if proof := facts.pop("proof", None):
                facts["peer_signature"] = proof.signature or None
                if proof.batch:
                    facts["batch"], shared = b"" if proof.signature == shared else proof.batch, proof.signature
            time = datetime.fromtimestamp(moment + skew, UTC)
            entry = Entry(version=VERSION, number=number, previous=previous, time=time, kind=kind, **facts)
            is_due = number % _CHECKPOINT_EVERY_RECORDS == 0 or now - signed_at > _CHECKPOINT_EVERY_SECONDS
            if is_due or kind in SIGNED_KINDS:
                record, signed_at = encode_entry(entry, self._key), now
            else:
                record = msgspec.json.encode(entry)
            records.append(record)
            number, previous = number + 1, sha256(record).hexdigest()
        try:
            self._log.end = end
            self._log.append(records)
        except OSError as error:
            raise disk_error(error, f"write the audit log {self._path}") from None
        self._chain = _Chain(self._log.end, number, previous, signed_at, shared)

    def look_for_deletion(self) -> None:
        if log := self._log:
            log.look_for_deletion()

    def close(self) -> None:
        if log := self._log:
            log.file.close()
