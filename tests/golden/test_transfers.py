"""What any release stored must open, and what a later one stored must be refused by name."""

import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from federation import ConfigError, CorruptDataError, DuplicateTransferError, FederationError
from federation.audit import RecordWriter, read_records
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from tests.golden import each_sample
from tests.golden.make_transfers import connect, value
from tests.jobs import GUEST, HOST

pytestmark = each_sample("transfers")


def assert_whole(received):
    expected = value()
    assert received["plain"] == expected["plain"]
    assert all((received[name] == expected[name]).all() for name in ("array", "zeros"))
    assert received["frame"].equals(expected["frame"])
    for name in "pairs", "columns":
        assert received[name].partitions == 2
        assert received[name].to_arrow() == expected[name].to_arrow()


def test_staged_values_and_waiting_messages_open_without_their_sender(sample):
    with connect(sample, "host", resume=True) as host:
        assert host.get("fetched", 0, GUEST) == ["small"]
        for name in "staged", "in pieces", "spooled", "in the broker":
            assert_whole(host.get(name, 0, GUEST)[0])


def test_an_outbox_completes_its_transfers_and_the_audit_logs_go_on(sample):
    shutil.rmtree(sample / "bus")
    with connect(sample, "guest") as guest, connect(sample, "host") as host:
        for name in "half staged", "spooled", "in the broker":
            assert_whole(host.get(name, 0, GUEST)[0])
        guest.flush()
        with pytest.raises(DuplicateTransferError):
            guest.remote(1, "staged", 0, HOST)
    logs = [verify(file) for file in sample.glob("state/audit/*")]
    assert [sum(entry.kind in ("receipt", "receive") for entry in log.entries) for log in logs] == [6, 6]
    assert reconcile(logs) == []


def replace_in(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def newer_party_file(sample):
    replace_in(sample / "federation.yaml", b"version: ", b"novelty: true\nversion: 9")


def newer_private_key(sample):
    replace_in(sample / "host.key", b"private-1", b"private-99")


def newer_key_file(sample):
    (file := sample / "host.key").write_text(f"fedbus-private-3. A heading.\n{file.read_text()}")


def newer_public_key(sample):
    replace_in(sample / "federation.yaml", b"public-1", b"public-99")


def newer_ledger(sample):
    with closing(sqlite3.connect(next(sample.glob("state/staging/*host*/ledger.db")))) as ledger:
        ledger.execute("PRAGMA user_version = 99")


def newer_audit_log(sample):
    *_, last = read_records(file := next(sample.glob("state/audit/*host*")))
    with RecordWriter(file) as writer:
        writer.write(re.sub(rb'"version":\d+', b'"version":99', last))


@pytest.mark.parametrize(
    "upgrade", [newer_party_file, newer_private_key, newer_key_file, newer_public_key, newer_ledger, newer_audit_log]
)
def test_a_newer_file_is_refused(sample, upgrade):
    upgrade(sample)
    with pytest.raises((ConfigError, CorruptDataError), match="this fedbus reads"):
        connect(sample, "host")


def test_a_newer_message_is_reported_with_its_version(sample):
    for message in sample.glob("bus/*/*.msg"):
        message.write_bytes(re.sub(rb"\AFB.", b"FB\x63", message.read_bytes()))
    with (
        connect(sample, "host", timeouts={"join": 1, "peer": 1}) as host,
        pytest.raises(FederationError, match="is version 99, .* we must upgrade"),
    ):
        host.get("in the broker", 0, GUEST)
