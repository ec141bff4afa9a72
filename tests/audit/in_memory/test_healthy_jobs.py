"""The manual's training job reconciles whoever is slow or away, and its report adds up."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest
from msgspec.structs import replace

from federation.audit import read_records
from federation.audit.entries import decode_entry
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.config.key_file import read_key_file
from tests.audit.in_memory.rounds import Rounds
from tests.audit.test_audit_log import audit, rechained, rewrite
from tests.audit.test_report import MARKUP
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import sleep, wait_until
from tests.rounds import LINE, measure_line, uploaded
from tests.sums.helpers import ARBITER, Consortium

A, B, C = "site:1", "site:2", "site:3"


def without_the_third_site(job, way="gather", **options):
    rounds = Rounds(job, way, **options)
    rounds.start()
    rounds.kill(C, 2)
    return rounds.finish()


def edit(job, party, change):
    """As its owner could. `change` returns the record, or None to leave it out."""
    entries = map(decode_entry, read_records(path := job.log_of(party)))
    rewrite(path, list(rechained(filter(None, map(change, entries)), read_key_file(job.key_file(party)))))


def link(summary, sender, receiver):
    return next(each for each in summary["links"] if (each["sender"], each["receiver"]) == (sender, receiver))


@pytest.mark.parametrize("joins", [True, False])
@pytest.mark.parametrize("way", ["gather", "plain"])
def test_models_that_a_lost_site_never_got_are_no_discrepancy_failure_or_bytes(job, report, way, joins):
    logs = without_the_third_site(job, way, joins=joins)
    found = audit("reconcile", *logs)
    assert (found.exit_code, "only in the sender's log" in found.stdout) == (0, True), found.output
    _, summary = report(*logs)
    assert summary["incidents"] == {"left out": 4, "not closed": 1}
    lost = link(summary, ARBITER, C)
    assert (lost["transfers"], lost["superseded"], lost["unconfirmed"]) == (2, 3, 1)
    assert lost["bytes"] == sum(each.transfer.bytes for each in verify(logs[3]).entries if each.kind == "receive")
    first = summary["parties"][0]
    assert (first["party"], first["left_out"], first["skipped"], first["failures"]) == (C, 4, 3, ["not closed"])


@pytest.mark.parametrize("joins", [True, False])
@pytest.mark.parametrize("way", ["gather", "plain"])
def test_a_stragglers_answer_to_an_arbiter_that_has_left_is_no_discrepancy(job, report, way, joins):
    rounds = Rounds(job, way, joins=joins, rounds=2, seconds={C: 40})
    rounds.start()
    page, summary = report(*rounds.finish())
    assert summary["incidents"] == {"left out": 2}
    assert page.rows["parties"][0][:3] == [C, "2", "6.00 s"]


@pytest.mark.parametrize(("at_least", "incidents"), [(1, {"left out": 1}), (2, {"gave up": 1, "abort": 1})])
def test_as_completed_fails_only_if_it_raises(three, report, at_least, incidents):
    guest, host, _ = (three.connect(party) for party in (GUEST, HOST, HOST2))
    host.remote(1, "update", 0, GUEST)
    with suppress(TimeoutError), guest:
        list(guest.as_completed("update", 0, [HOST, HOST2], at_least=at_least, grace=1, timeout=2))
    assert report(three.log_of(GUEST))[1]["incidents"] == incidents


def test_only_a_value_that_supersedes_may_miss_a_peer_that_nobody_has_waited_for(job):
    job.connect(HOST).close()
    with job.connect(GUEST) as guest:
        guest.remote(None, "model", "end", HOST, supersede=True)
        guest.remote(1, "result", 0, HOST)
    assert [each.transfer.name for each in reconcile([verify(job.log_of(each)) for each in (GUEST, HOST)])] == [
        "result"
    ]


def test_the_second_releases_logs_show_a_superseding_name_by_what_was_withdrawn(job, report):
    logs = without_the_third_site(job, joins=False)
    edit(job, ARBITER, lambda each: None if each.kind == "fetch" else replace(each, supersedes=False, uploaded=None))
    _, summary = report(*logs)
    assert (summary["incidents"], link(summary, ARBITER, C)["uploaded"]) == ({"not closed": 1}, None)


def as_superseded(entry):
    what = entry.transfer
    facts = {"name": what.name, "tag": what.tag, "sender": what.sender, "attempt": what.attempt}
    return replace(entry, kind="incomplete", transfer=None, reason="it was superseded by tag '2'", **facts)


def is_first_model(entry):
    return entry.transfer and (entry.transfer.name, entry.transfer.tag, entry.transfer.receiver) == ("model", "1", C)


@pytest.mark.parametrize(
    ("denier", "change"),
    [
        (C, as_superseded),
        (ARBITER, as_superseded),
        (ARBITER, lambda each: replace(each, kind="send", transfer=replace(each.transfer, digest="00"))),
    ],
)
def test_a_delivered_value_cannot_be_called_superseded_or_given_another_digest(job, denier, change):
    logs = without_the_third_site(job)
    edit(job, denier, lambda each: change(each) if is_first_model(each) else each)
    found = audit("reconcile", *logs)
    assert (found.exit_code, f"not in the log of {denier}, though that party signed" in found.stdout) == (1, True)


def test_a_sender_that_drops_only_its_receipt_still_has_the_value_counted_as_delivered(job, report):
    logs = without_the_third_site(job)
    edit(job, ARBITER, lambda each: as_superseded(each) if is_first_model(each) and each.kind == "receipt" else each)
    lost = link(report(*logs)[1], ARBITER, C)
    assert (lost["transfers"], lost["superseded"]) == (2, 3)


def test_a_cut_log_fails_though_the_run_is_over_and_the_values_supersede(job):
    logs = without_the_third_site(job)
    rewrite(logs[1], list(read_records(logs[1]))[:-3])
    assert {(each.missing_from, each.is_signed) for each in reconcile(list(map(verify, logs)))} == {(A, True)}


def test_uploaded_bytes_are_those_that_left_when_values_are_shared_patched_and_withdrawn(three, report):
    three.line(GUEST).upload = LINE
    guest, host, host2 = feds = [three.connect(party) for party in (GUEST, HOST, HOST2)]
    three.wait_until_answered(*feds)
    measure_line(guest, [host, host2])
    guest.remote(noise(12 * MIB), "model", 1, [HOST, HOST2], supersede=True)
    sleep(0.5)
    guest.remote(None, "model", "end", [HOST, HOST2], supersede=True)
    guest.flush()
    _, summary = report(*map(three.log_of, (GUEST, HOST, HOST2)))
    links = [link(summary, GUEST, each) for each in (HOST, HOST2)]
    assert [each["superseded"] for each in links] == [1, 1]
    assert min(each.bytes_shared + each.bytes_saved for each in guest.stats().values()) > 5 * MIB
    assert uploaded(guest) - 100 * KIB < sum(each["uploaded"] for each in links) <= uploaded(guest)


def test_each_run_is_listed_with_its_restarts_and_its_ending(job, report):
    rounds = Rounds(job)
    rounds.start()
    rounds.kill(C, 2)
    rounds.kill(ARBITER, 4)
    job.kill(A), job.kill(B)
    rounds.start(ARBITER, fresh=True)
    rounds.start(A, B, C)
    rounds.kill(B, 2)
    rounds.start(B)
    logs = rounds.finish()
    page, summary = report(*logs)
    assert page.rows["runs"][0][4:] == [f" {ARBITER} {A} {B} {C}", "1", f" {B}"]
    assert [row[1] for row in page.rows["runs"]] == ["finished", "given up"]
    assert [(run["ending"], run["restarts"]) for run in summary["runs"]] == [("given up", {}), ("finished", {B: 1})]
    assert "unmatched" not in report(*logs, "--run", summary["other_runs"][0])[1]["incidents"]


def test_a_sum_is_one_row_under_the_users_name_with_or_without_its_receivers_log(job, report):
    logs = without_the_third_site(job, "masked", rounds=2, seconds={B: 2})
    page, summary = report(*logs)
    first, second = page.rows["sums"]
    assert first[:3] + first[4:] == ["update 1", f" {A} {B} {C}", "", B, "masked", ARBITER]
    assert second[:3] == ["update 2", f" {A} {B}", f" {C} it did not answer in time"]
    assert summary["sums"][1]["span"]["seconds"] == pytest.approx(5, abs=0.3)
    assert {mark[3] for mark in page.marks} == {"model", "update", ""}
    assert not any(text in (job.folder / "report.html").read_text("utf-8") for text in ("fedbus.sum", "987654"))
    assert [row[:2] + row[5:] for row in report(logs[1])[0].rows["sums"]] == [
        each[:2] + each[5:] for each in (first, second)
    ]
    # A new process has not imported the sums by itself.
    command = [sys.executable, "-m", "federation.cli", "audit", "report", *logs, "--json"]
    assert json.loads(subprocess.check_output(command, cwd=job.folder)) == summary


def test_a_sum_that_fails_is_a_failure_and_its_name_stays_text(job, report):
    them = Consortium(job)
    job.kill(C)
    for site in A, B:
        job.start_in(site, lambda site=site: them.feds[site].contribute(1, MARKUP, "#0.1", ARBITER, masked=False))
    with pytest.raises(TimeoutError):
        them.arbiter.aggregate(MARKUP, "#0.1", them.sites, masked=False, timeout=4)
    wait_until(lambda: verify(job.log_of(B)).entries[-1].kind == "sum", "the verdict")
    page, summary = report(*map(job.log_of, them.feds))
    (row,) = page.rows["sums"]
    assert (row[0], row[1].split()[0], row[2].startswith(f" {C}")) == (f"{MARKUP} #0.1", "failed", True)
    assert (summary["incidents"]["gave up"], page.tags["img"]) == (1, 0)
