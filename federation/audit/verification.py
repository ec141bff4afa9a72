"""Checks one audit log: its chain, its owner's checkpoints, and its peers' signatures."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from federation.audit.entries import (
    FIRST_PREVIOUS,
    SIGNED_KINDS,
    Entry,
    decode_entry,
    inherit_run,
    is_checkpoint,
    is_signed_by,
    link_to,
)
from federation.audit.signers import Signers, TrustedKeys
from federation.errors import ConfigError, CorruptDataError
from federation.storage.disk import DISK, Disk
from federation.storage.records import TornTailError, parse_records
from federation.wire.statement import Claim, Proof, is_proven

_PEER_CLAIMS: dict[str, Claim] = {"receive": "sent", "receipt": "received"}


@dataclass
class VerifiedLog:
    path: Path
    session: str = ""
    party: str = ""
    signers: Signers = field(default_factory=Signers)
    entries: list[Entry] = field(default_factory=list)
    signed_records: int = 0
    """How many, from the start, a checkpoint vouches for."""
    is_torn: bool = False

    @property
    def is_closed(self) -> bool:
        return bool(self.entries) and self.entries[-1].kind == "close" and not self.is_torn


def verify(path: Path, trusted_keys: TrustedKeys | None = None, disk: Disk = DISK) -> VerifiedLog:
    """Raises `CorruptDataError` naming the first bad record. Without `trusted_keys`, the log's own are used."""
    log, previous = VerifiedLog(path), FIRST_PREVIOUS
    batch, listed_at = b"", 0
    for number, record in enumerate(records_of(log, disk)):
        try:
            entry = inherit_run(decode_entry(record), log.entries[-1] if log.entries else None)
            _check_place(entry, number, previous)
            if entry.kind == "connect":
                _take_owner(log, entry)
            if entry.kind in ("connect", "keys"):
                log.signers.take(entry, log.party)
                listed_at = listed_at if entry.peer else number
            batch = entry.batch or batch
            _check_signatures(log, entry, record, b"" if entry.batch is None else batch)
            _check_run(entry)
        except (CorruptDataError, ConfigError) as error:
            raise CorruptDataError(f"{path}: record {number} {error}") from None
        log.entries.append(entry)
        previous = link_to(record)
    if trusted_keys and log.entries:
        try:
            log.signers.check_latest(log.party, trusted_keys)
        except CorruptDataError as error:
            raise CorruptDataError(f"{path}: record {listed_at} {error}") from None
    return log


def unchecked_entries(log: VerifiedLog) -> Iterator[Entry]:
    entry = None
    for number, record in enumerate(records_of(log)):
        try:
            entry = inherit_run(decode_entry(record), entry)
        except CorruptDataError as error:
            raise CorruptDataError(f"{log.path}: record {number} {error}") from None
        yield entry


def records_of(log: VerifiedLog, disk: Disk = DISK) -> Iterator[bytes]:
    try:
        with disk.stream(str(log.path)) as stream:
            yield from parse_records(stream, log.path)
    except TornTailError:
        log.is_torn = True
    except OSError as error:
        raise ConfigError(f"cannot read the audit log {log.path}: {error.strerror}") from None


def _check_place(entry: Entry, number: int, previous: str) -> None:
    if entry.number != number:
        raise CorruptDataError(f"was removed or moved: record {entry.number} stands in its place")
    if entry.previous != previous:
        raise CorruptDataError(f"does not follow from record {number - 1}: one of the two was changed")
    if number == 0 and entry.kind != "connect":
        raise CorruptDataError("is not a connect record")


def _take_owner(log: VerifiedLog, entry: Entry) -> None:
    if log.entries and (entry.session, entry.party) != (log.session, log.party):
        raise CorruptDataError("belongs to another party or session")
    log.session, log.party = entry.session or "", entry.party or ""


def _check_run(entry: Entry) -> None:
    if entry.transfer and entry.transfer.run != (entry.run or ""):
        raise CorruptDataError("describes a transfer of another run than the connect record before it")
    if entry.finished and entry.finished != entry.run:
        raise CorruptDataError("finishes another run than that of the connect record before it")


def _check_signatures(log: VerifiedLog, entry: Entry, record: bytes, batch: bytes) -> None:
    transfer = entry.transfer
    if entry.kind in ("send", "receipt", "receive"):
        ends = (entry.peer, log.party) if entry.kind == "receive" else (log.party, entry.peer)
        if transfer is None or (transfer.session, transfer.sender, transfer.receiver) != (log.session, *ends):
            raise CorruptDataError("describes a transfer that is not this party's")
    if not (signers := log.signers).listed:
        return
    if transfer and (claim := _PEER_CLAIMS.get(entry.kind)):
        proof = Proof(entry.peer_signature or b"", batch)
        keys = reversed(signers.ever_accepted.get(entry.peer or "", {}))
        if not (key := next((key for key in keys if is_proven(key, claim, transfer, proof)), None)):
            raise CorruptDataError(f"was changed: {entry.peer!r} did not sign what it says")
        signers.used[entry.peer or ""].add(key)
        signers.by_record[entry.number] = key
    if is_checkpoint(record) or entry.kind in SIGNED_KINDS:
        if not (key := next((key for key in reversed(signers.accepted(log.party)) if is_signed_by(record, key)), None)):
            raise CorruptDataError(f"has a wrong signature: it, or one from {log.signed_records} on, was changed")
        signers.used[log.party].add(key)
        log.signed_records = entry.number + 1
