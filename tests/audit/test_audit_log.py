import json
import os
import signal
from functools import partial

import msgspec
import pytest
import yaml
from click.testing import CliRunner

from federation import FederationError, Table
from federation.audit import RecordWriter, read_records
from federation.audit.entries import decode_entry, encode_entry, is_checkpoint, link_to
from federation.cli import main
from federation.config.key_file import read_key_file
from tests.deployments import on
from tests.faults import FaultyDisk
from tests.jobs import GUEST, HOST, MIB, noise

pytestmark = on("local")


def audit(*arguments):
    return CliRunner().invoke(main, ["audit", *map(str, arguments)], catch_exceptions=False)


def party_file(job, party):
    file = job.folder / f"{party}.yaml"
    file.write_text(yaml.safe_dump(job.config(party, state_dir="state", broker={"url": "amqp://u:${UNSET}@mq"})))
    return file


def log_of(job, party):
    return job.log_of(party)


def entries_of(job, party):
    return list(map(decode_entry, read_records(log_of(job, party))))


def rewrite(path, records):
    path.unlink()
    with RecordWriter(path) as writer:
        writer.write(*records)


def rechained(entries, key=None):
    """What someone who can write to the log, and may have its owner's key, would do after changing it."""
    previous = ""
    for number, entry in enumerate(entries):
        record = encode_entry(msgspec.structs.replace(entry, number=number, previous=previous), key)
        previous = link_to(record)
        yield record


@pytest.fixture
def finished(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    values = {"small": "patient 1234", "large": noise(2 * MIB), "\x1b[2J\nrows": Table.from_pairs([(1, 2), (3, 4)])}
    for name, value in values.items():
        guest.remote(value, name, 7, HOST)
        guest.flush(60)
    guest.destroy()
    host.destroy()
    return job


def test_the_log_says_what_moved_and_none_of_its_content(finished):
    shown = audit("show", party_file(finished, HOST), "--json")
    entries = list(map(json.loads, shown.stdout.splitlines()))
    assert [entry["kind"] for entry in entries] == ["connect", "receive", "receive", "receive", "close"]
    transfers = [entry["transfer"] for entry in entries[1:-1]]
    assert [(each["dtype"], each["rows"]) for each in transfers] == [("object", 0), ("split_object", 0), ("table", 2)]
    assert (transfers[1]["sender"], transfers[1]["tag"], transfers[1]["bytes"] // MIB) == (GUEST, "7", 2)
    assert all(entry["peer_signature"] and entry["seconds"] >= 0 for entry in entries[1:-1])
    assert [entry.kind for entry in entries_of(finished, GUEST)] == ["connect", *["send", "receipt"] * 3, "close"]
    assert b"patient" not in log_of(finished, GUEST).read_bytes() + log_of(finished, HOST).read_bytes()
    text = audit("show", party_file(finished, GUEST)).stdout
    assert len(text.splitlines()) == 8
    assert "\x1b" not in text


def test_honest_logs_verify_and_agree_with_public_keys_alone(finished):
    keys = finished.folder / "federation.yaml"
    keys.write_text(yaml.safe_dump({"parties": finished.config(GUEST)["parties"]}))
    logs, files = ([locate(finished, party) for party in (GUEST, HOST)] for locate in (log_of, party_file))
    for party in (GUEST, HOST):
        finished.key_file(party).unlink()
    assert "8 records are intact, and 8 are under a signature" in audit("verify", files[0]).stdout
    assert [audit("verify", file).exit_code for file in logs + files] == [0] * 4
    assert audit("reconcile", *logs, "--keys", keys).stdout == audit("reconcile", *files).stdout == "The logs agree.\n"


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda r: [*r[:3], r[3].replace(b'"large"', b'"other"'), *r[4:]], "record 4 does not follow from record 3"),
        (lambda r: [*r[:4], r[4].replace(b'"large"', b'"other"'), *r[5:]], "record 4 was changed"),
        (lambda r: r[:3] + r[4:], "record 3 was removed or moved"),
        (lambda r: r[1:], "record 0 was removed or moved"),
        (lambda r: [*r[:3], r[4], r[3], *r[5:]], "record 3 was removed or moved"),
        (lambda r: [*r[:-1], r[-1].replace(b'"time":"2', b'"time":"1')], "record 7 has a wrong signature"),
        (lambda r: list(rechained(map(decode_entry, r[:3] + r[5:]))), "record 0 has a wrong signature"),
    ],
)
def test_a_changed_removed_or_reordered_record_is_named(finished, tamper, complaint):
    rewrite(log_of(finished, GUEST), tamper(list(read_records(log_of(finished, GUEST)))))
    run = audit("verify", party_file(finished, GUEST))
    assert (run.exit_code, complaint in run.stderr) == (1, True), run.output


def test_a_log_rewritten_under_other_keys_is_caught(finished):
    entries = entries_of(finished, HOST)
    entries[0].public_keys[HOST] = finished.member(HOST, "forger")["public_key"]
    rewrite(log_of(finished, HOST), rechained(entries, read_key_file(finished.key_file("forger"))))
    assert "lists other public keys" in audit("verify", party_file(finished, HOST)).stderr
    assert "disagree on the key" in audit("reconcile", log_of(finished, GUEST), log_of(finished, HOST)).stderr


@pytest.mark.parametrize("denier", [GUEST, HOST])
def test_neither_side_can_deny_a_transfer_by_rewriting_its_own_log(finished, denier):
    kept = [entry for entry in entries_of(finished, denier) if not (entry.transfer and entry.transfer.name == "large")]
    rewrite(log_of(finished, denier), rechained(kept, read_key_file(finished.key_file(denier))))
    run = audit("reconcile", log_of(finished, GUEST), log_of(finished, HOST))
    assert run.exit_code == 1
    [line] = run.stdout.splitlines()
    assert line.startswith(f"{GUEST} -> {HOST} 'large' '7'")
    assert line.endswith(f"not in the log of {denier}, though that party signed for it")


def test_a_value_that_never_arrived_is_listed_without_blame(job):
    job.connect(HOST).close()
    with job.connect(GUEST) as guest:
        guest.remote(1, "late", 0, HOST)
    run = audit("reconcile", party_file(job, GUEST), party_file(job, HOST), "--json")
    found = json.loads(run.stdout)
    assert (run.exit_code, found["transfer"]["name"], found["missing_from"], found["is_signed"]) == (
        1,
        "late",
        HOST,
        False,
    )


def die_as_a_value_becomes_fetchable(log, operation, path):
    if operation == "write" and path.endswith("journal") and log.exists() and b'"receive"' in log.read_bytes():
        os.kill(os.getpid(), signal.SIGKILL)


def wait_for_value(fed):
    return fed.get("value", 0, GUEST)


def test_a_kill_leaves_no_delivered_value_out_and_the_log_goes_on_past_a_torn_tail(job):
    job.connect(GUEST).remote(1, "value", 0, HOST)
    job.spawn(
        wait_for_value, HOST, disk=FaultyDisk(partial(die_as_a_value_becomes_fetchable, log_of(job, HOST)))
    ).process.join(60)
    assert [entry.kind for entry in entries_of(job, HOST)] == ["connect", "receive"]
    with log_of(job, HOST).open("ab") as log:
        log.write(log_of(job, HOST).read_bytes()[:20])
    run = audit("verify", party_file(job, HOST))
    assert (run.exit_code, "does not end in a close" in run.stdout) == (3, True)
    assert job.spawn(wait_for_value, HOST).result() == [1]
    assert audit("verify", party_file(job, HOST)).exit_code == 0
    assert entries_of(job, HOST)[2].torn_bytes == 20


def test_a_long_run_has_checkpoints_along_the_way(job):
    guest = job.connect(GUEST)
    for tag in range(250):
        guest.remote(tag, "value", tag, HOST)
    assert sum(map(is_checkpoint, read_records(log_of(job, GUEST)))) >= 3


def test_both_sides_record_an_abort(job):
    job.connect(GUEST).abort("out of memory")
    with job.connect(HOST) as host, pytest.raises(FederationError, match="out of memory"):
        host.get("value", 0, GUEST)
    for party, peer in [(GUEST, None), (HOST, GUEST)]:
        aborts = [(entry.peer, entry.reason) for entry in entries_of(job, party) if entry.kind == "abort"]
        assert aborts == [(peer, "out of memory")]


def test_without_keys_the_log_is_chained_and_says_that_it_is_unsigned(job):
    job.is_sealed = False
    job.connect(GUEST).close()
    run = audit("verify", party_file(job, GUEST))
    assert (run.exit_code, "had no keys" in run.stdout) == (0, True)
    job.connect(HOST, audit=False).close()
    assert not log_of(job, HOST).exists()
