"""The log ties a transfer to its content, and holds none of it."""

import hashlib
import json
import os
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

from federation import Files, PolicyError, Table
from tests.audit.test_audit_log import audit, entries_of, log_of
from tests.cli.helpers import fedbus, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.testbed.releases import code_of

pytestmark = on("local")


def matches(file, copy):
    run = audit("match", file, copy, "--json")
    found = list(map(json.loads, run.stdout.splitlines()))
    assert run.exit_code == (0 if found else 1), run.output
    return [(each["transfer"]["name"], each["form"], sorted(each["signed_by"])) for each in found]


@pytest.mark.parametrize(
    ("message_size", "size"), [("1MiB", 0), ("1MiB", 3 * MIB), ("77KiB", 100 * KIB), ("4MiB", 3 * MIB)]
)
@pytest.mark.parametrize("release", ["this", "first_release"])
def test_a_copy_of_a_raw_file_matches_on_both_sides(job, release, message_size, size):
    job.shared["max_message_size"] = message_size
    (sent := job.folder / "scan.bin").write_bytes(content := noise(size).tobytes())
    environment = os.environ | ({"PYTHONPATH": str(code_of("0.1"))} if release == "first_release" else {})
    command = [sys.executable, "-m", "federation.cli", "send", party_file(job, GUEST), sent, "--raw", "--to", HOST]
    subprocess.run([*command, "--name", "scan"], env=environment, cwd=job.folder, check=True)
    with job.connect(HOST) as host, job.connect(GUEST) as guest:
        host.get("scan", 0, GUEST)
        guest.flush(60)  # The command left before the receipt came.
    copy = sent.rename(job.folder / "another name")
    for party in GUEST, HOST:
        assert matches(party_file(job, party), copy) == [("scan", "its bytes", [GUEST, HOST])]
    copy.write_bytes(content[:-1] + b"?")
    assert matches(party_file(job, HOST), copy) == []


def test_tables_folders_and_files_within_values(job):
    (folder := job.folder / "data").mkdir()
    (table := folder / "sales.csv").write_text("id,amount\n1,31337\n2,5\n")
    host = job.connect(HOST)
    assert fedbus("send", party_file(job, GUEST), table, "--to", HOST, "--name", "table").returncode == 0
    with job.connect(GUEST) as guest:
        for name, value in {"folder": Files(folder), "file": Files(table), "within": [1, Files(table)]}.items():
            guest.remote(value, name, 0, HOST)
        guest.flush(60)
    host.close()
    both, within = [GUEST, HOST], "a file within the value"
    assert matches(party_file(job, HOST), folder) == [
        ("table", "a table", both),
        ("folder", "its bytes and name", both),
    ]
    assert matches(party_file(job, GUEST), table) == [
        ("table", "a table", both),
        ("folder", within, [GUEST]),
        ("file", "its bytes and name", both),
        ("within", within, [GUEST]),
    ]
    assert hashlib.sha256(table.read_bytes()).hexdigest() in audit("show", party_file(job, GUEST)).stdout


def test_both_logs_count_rows_and_name_only_the_columns_that_egress_spells_out(job):
    job.shared["egress"] = [{"to": "*", "names": "*", "columns": ["id", "diagnosis", "w*"]}]
    guest, host = job.connect(GUEST), job.connect(HOST)
    frame = pd.DataFrame({"id": [1, 2, 3], "diagnosis": ["gout"] * 3})
    guest.remote({"frames": [frame, frame[:1]], "table": Table.from_arrow(pa.table({"ward": ["gout"]}))}, "a", 0, HOST)
    host.get("a", 0, GUEST)
    for party, fed, kind in [(GUEST, guest, "send"), (HOST, host, "fetch")]:
        fed.close()
        (entry,) = (each for each in entries_of(job, party) if each.kind == kind)
        logged = [(each.columns, each.more_columns, each.rows) for each in entry.tables]
        assert logged == [(("id", "diagnosis"), 0, 4), ((), 1, 1)]
        assert [text for text in (b"gout", b"ward") if text in log_of(job, party).read_bytes()] == []
        shown = audit("show", party_file(job, party)).stdout
        assert "[4 rows of id, diagnosis] [1 rows of 1 unnamed column]" in shown


def test_ids_as_column_names_reach_no_log_and_a_copy_still_matches_them(job):
    frame = pd.DataFrame({f"patient-{number}": [number] for number in range(50)})
    with job.connect(GUEST, egress=[{"to": "*", "names": "*", "columns": "id"}]) as guest, pytest.raises(PolicyError):
        guest.remote(frame, "genes", 0, HOST)
    with job.connect(GUEST) as guest, job.connect(HOST) as host:
        guest.remote(frame, "genes", 0, HOST)
        host.get("genes", 0, GUEST)
    frame.to_csv(same := job.folder / "same.csv", index=False)
    frame.iloc[:, 1:].to_csv(other := job.folder / "other.csv", index=False)
    for party in GUEST, HOST:
        assert b"patient" not in log_of(job, party).read_bytes()
        (entry,) = (each for each in entries_of(job, party) if each.tables)
        assert entry.tables[0].more_columns == 50
        assert f"its columns, whatever the rows: {entry.number}." in audit("match", party_file(job, party), same).stdout
        assert "its columns" not in audit("match", party_file(job, party), other).output


def test_a_stand_in_for_a_peer_is_not_taken_for_it(job):
    (sent := job.folder / "scan.bin").write_bytes(b"scan")
    staged = {"parties": [job.member(GUEST), job.member(HOST, "stand-in")]}
    job.connect(HOST, private_key=job.key_file("stand-in"), **staged)
    with job.connect(GUEST, **staged) as guest:
        guest.remote(Files(sent), "scan", 0, HOST)
        guest.flush(60)
    job.connect(GUEST).close()
    assert matches(party_file(job, GUEST), sent) == [("scan", "its bytes and name", [GUEST])]
