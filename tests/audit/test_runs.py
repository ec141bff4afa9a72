"""The audit commands tell the runs of a session apart."""

import json

import msgspec
import pytest

import federation
from federation import Files
from federation.audit import read_records
from federation.audit.entries import decode_entry
from federation.config.key_file import read_key_file
from tests.audit.test_audit_log import audit, entries_of, rechained, rewrite
from tests.audit.test_report import MARKUP, Page, to_host, write_log  # noqa: F401
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2


@pytest.fixture
def runs(job):
    """A finished run with one transfer, and an unfinished one with two."""
    (file := job.folder / "notes.txt").write_text("notes")
    ids = []
    for count in 1, 2:
        with federation.join(job.config(GUEST)) as guest, federation.join(job.config(HOST)) as host:
            for tag in range(count):
                guest.remote(Files(file), "notes", tag, HOST)
                host.get("notes", tag, GUEST)
            guest.flush(60)
            host.save(count)
            ids.append(guest.run_id)
            for fed in (guest, host) if count == 2 else ():
                fed.abort("stopped")
    return ids


def lines(*arguments):
    return audit(*arguments).stdout.splitlines()


def objects(*arguments):
    return list(map(json.loads, lines(*arguments, "--json")))


@on("local")
def test_each_command_tells_two_real_runs_apart(job, runs):
    (first, second), guest, host, page = runs, job.log_of(GUEST), job.log_of(HOST), job.folder / "report.html"

    assert [line.rpartition(": ")[2] for line in lines("verify", host)[-2:]] == ["finished.", "not finished."]
    listed = objects("verify", host)[0]["runs"]
    assert [(run["id"], run["is_finished"]) for run in listed] == [(first, True), (second, False)]

    turns = [line.partition(f"{HOST} ")[2] or line.partition("close")[2].strip() for line in lines("show", host)]
    assert [turn for turn in turns if " run " in turn] == [
        f"begins run {first}",
        f"finishes run {first}",
        f"begins run {second}",
        f"leaves run {second} unfinished",
    ]
    shown = objects("show", host, "--run", first[:-2])
    assert ({each["run"] for each in shown}, [each["kind"] for each in shown].count("save")) == ({first}, 1)

    assert lines("reconcile", guest, host) == [*(f"Run {run}: the logs agree." for run in runs), "The logs agree."]

    copy = job.folder / "notes.txt"
    assert [each["transfer"]["run"] for each in objects("match", host, copy)] == [first, second, second]
    assert [f"in run {second}:" in line for line in lines("match", host, copy, "--run", "last")[:-1]] == [True, True]

    assert lines("report", guest, host, "--out", page) == [
        f"Wrote {page}. Transfers: 2.",
        f"It shows only run {second}, the last.",
        f"For another, give --run with one of: {first}.",
    ]
    assert all(text in page.read_text("utf-8") for text in (f"only run {second}", first))
    (summary,) = objects("report", guest, host, "--out", page)
    assert [run["ending"] for run in summary["runs"]] == ["finished", "aborted"]
    assert {row[3] for row in Page(page).rows["failures"] if row[1] == "abort"} == {""}
    (summary,) = objects("report", guest, host, "--out", page, "--run", first)
    assert (summary["run"], summary["other_runs"], summary["incidents"]) == (first, [second], {})
    assert summary["links"][0]["transfers"] == 1
    assert all(row[1] == row[2] and row[3].endswith("run finished") for row in Page(page).rows["logs"])

    for command in ["show", host], ["reconcile", guest, host], ["report", host, "--out", page], ["match", host, copy]:
        for wanted, complaint in (
            ("x", "there is no run 'x'; the runs are"),
            ("2", "more than one run begins with '2':"),
        ):
            failed = audit(*command, "--run", wanted)
            assert (failed.exit_code, failed.stderr) == (1, f"Error: {complaint} {first}, {second}\n")


@on("local")
def test_an_owner_can_neither_move_a_transfer_to_another_run_nor_drop_a_run(job, runs):
    guest, host, key = job.log_of(GUEST), job.log_of(HOST), read_key_file(job.key_file(HOST))
    entries = entries_of(job, HOST)
    rewrite(host, rechained([msgspec.structs.replace(entries[0], run=runs[1]), *entries[1:]], key))
    assert "record 1 describes a transfer of another run" in audit("verify", host).stderr

    rewrite(host, rechained(entries[[each.run for each in entries].index(runs[1]) :], key))
    found = audit("reconcile", guest, host)
    missing, *verdicts = found.stdout.splitlines()
    assert (found.exit_code, missing.startswith(f"Run {runs[0]}: {GUEST} -> {HOST} 'notes'")) == (1, True)
    assert verdicts == [
        f"Run {runs[0]}: the logs differ on 1 transfer. Nothing of it is in the log of {HOST}.",
        f"Run {runs[1]}: the logs agree.",
    ]
    assert audit("reconcile", guest, host, "--run", "last").exit_code == 0
    (summary,) = objects("report", guest, host, "--run", runs[0], "--out", job.folder / "report.html")
    assert summary["incidents"] == {"unmatched": 1}
    assert Page(job.folder / "report.html").rows["logs"][1] == [HOST, "0", "", "Nothing of this run"]


@pytest.fixture
def log_with(write_log):  # noqa: F811
    """Each run is `(second, id)`, and holds no transfer."""

    def log_with(party, *runs):
        connects = [(second, "connect", {"session": "s", "party": party, "run": run}) for second, run in runs]
        path = write_log(party, *connects)
        rewrite(path, list(rechained(map(decode_entry, list(read_records(path))[1:]))))
        return path

    return log_with


def test_a_run_without_dealings_is_no_discrepancy_but_logs_must_share_one(log_with):
    guest, host, stranger = log_with(GUEST, (1, "a"), (2, "b")), log_with(HOST, (2, "b")), log_with(HOST2, (3, "c"))
    found = audit("reconcile", guest, host, "--json")
    outcomes = [(each["run"], each["outcome"], each["absent"]) for each in map(json.loads, found.stdout.splitlines())]
    assert (found.exit_code, outcomes) == (0, [("a", "alone", [HOST]), ("b", "agree", [])])
    assert f"The log of {HOST2} shares no run with the others." in lines("reconcile", guest, host, stranger)
    found = audit("reconcile", guest, stranger)
    assert (found.exit_code, "share no run" in found.stderr, "agree" in found.output) == (1, True, False)


def test_the_last_run_is_not_decided_by_a_slow_clock(log_with, tmp_path):
    logs = log_with(HOST, (1, "new")), log_with(GUEST, (50, "old"), (60, "new"))
    assert objects("report", *logs, "--out", tmp_path / "report.html")[0]["run"] == "new"


def test_records_outside_runs_are_kept_apart_and_an_id_stays_text(write_log, tmp_path):  # noqa: F811
    odd, page = f"\x1b[2J\n{MARKUP}" * 50, tmp_path / "report.html"
    log = write_log(GUEST, to_host(1, "send", "1", 0), (2, "connect", {"session": "s", "party": GUEST, "run": odd}))
    assert objects("report", log, "--out", page, "--run", "none")[0]["links"][0]["unconfirmed"] == 1
    assert objects("report", log, "--out", page)[0]["links"] == []
    assert (Page(page).tags["script"], Page(page).tags["img"]) == (2, 0)
    for command in ["show"], ["verify"], ["show", "--run", "x"], ["report", "--out", page]:
        assert all(line.isprintable() and len(line) < 300 for line in audit(*command, log).output.splitlines())
    assert "only join() makes runs" in audit("show", write_log(HOST), "--run", "last").stderr
