import argparse
import base64
import hashlib
import itertools
import json
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import pytest

from federation import UnsafePayloadError
from federation.audit import RecordWriter, read_records
from federation.audit.entries import VERSION, Entry
from federation.wire.frames import Closing
from federation.wire.statement import Statement
from tests.audit.test_audit_log import audit, log_of, party_file, rechained, rewrite
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2, MIB, in_background, noise
from tests.taps import Tap, dropping

MARKUP = '</script><!--<script><img src=x onerror="alert(1)">&amp;'


class Page(HTMLParser):
    """The tags, the cells of each section's table, and the timeline's marks."""

    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.rows, self.scripts = Counter(), [], defaultdict(list), []
        self._section = self._texts = None
        self.feed(file.read_text("utf-8"))
        facts = json.loads(self.scripts[0])
        self.parties = facts["parties"]
        self.marks = [(*(facts["texts"][index] for index in mark[:6]), *mark[6:]) for mark in facts["marks"]]

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes
        if tag == "section":
            self._section = dict(attributes)["id"]
        elif tag == "tr":
            self._cells = []
        elif tag in ("td", "script"):
            self._texts = self._cells if tag == "td" else self.scripts
            self._texts.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "script"):
            self._texts = None
        elif tag == "tr" and self._cells:
            self.rows[self._section].append(self._cells)

    def handle_data(self, data):
        if self._texts is not None:
            self._texts[-1] += data


@pytest.fixture
def report(tmp_path):
    def report(*files):
        run = audit("report", *files, "--out", tmp_path / "report.html", "--json")
        assert run.exit_code == 0, run.output
        return Page(tmp_path / "report.html"), json.loads(run.stdout)

    return report


@pytest.fixture
def write_log(tmp_path):
    """A log with chosen times. Each record is `(second, kind, facts)`."""

    def write_log(party, *records, session="s"):
        records = [(0, "connect", {"session": session, "party": party}), *records]
        start = datetime(2027, 1, 1, tzinfo=UTC)
        entries = (
            Entry(version=VERSION, number=0, previous="", time=start + timedelta(seconds=second), kind=kind, **facts)
            for second, kind, facts in records
        )
        with RecordWriter(path := tmp_path / f"{party}-{session}.tfrecord") as writer:
            writer.write(*rechained(entries))
        return path

    return write_log


def fetch(second, peer, tag, seconds, **facts):
    return second, "fetch", {"peer": peer, "name": "update", "tag": tag, "seconds": seconds, **facts}


def to_host(second, kind, tag, seconds, **facts):
    transfer = Statement("s", GUEST, HOST, tag, "model", tag, "object", 0, 1024, "")
    return (
        second,
        kind,
        {"peer": GUEST if kind == "receive" else HOST, "transfer": transfer, "seconds": seconds, **facts},
    )


def send_values(fed):
    with fed:
        fed.remote(noise(2 * MIB), "model", 1, HOST)
        fed.flush()
        fed.remote("patient 1234", MARKUP, "\u202e\n", HOST)
        fed.flush()
        return fed.get("update", 1, HOST)


@on("local")
def test_a_real_run_is_reported_from_party_files_bare_logs_or_one_log(job, report, monkeypatch):
    closings = itertools.count()
    Tap(job, dropping(lambda message: Closing in message.kinds and next(closings) < 2)).install(monkeypatch.setattr)
    guest, host = in_background(send_values, job.connect(GUEST)), job.connect(HOST)
    host.get("model", 1, GUEST)
    host.get(MARKUP, "\u202e\n", GUEST)
    host.remote(1, "update", 1, GUEST)
    assert guest.result(120) == [1]
    host.close()

    page, summary = report(party_file(job, GUEST), log_of(job, HOST))
    assert page.parties == [GUEST, HOST]
    assert [(link["sender"], link["transfers"], link["bytes"] // MIB) for link in summary["links"]] == [
        (GUEST, 2, 2),
        (HOST, 1, 0),
    ]
    assert page.rows["links"][0][:4] == [GUEST, HOST, "", "2.0 MiB"]
    assert {(pair["party"], pair["peer"], pair["fetches"]) for pair in summary["waiting"]} == {
        (HOST, GUEST, 2),
        (GUEST, HOST, 1),
    }
    assert ["repair", GUEST, HOST, "model 1"] in [row[1:5] for row in page.rows["recoveries"]]
    assert f"{MARKUP} \\u202e\\n" in [row[0] for row in page.rows["slowest"]]
    assert "patient" not in (job.folder / "report.html").read_text("utf-8")

    there, back = summary["links"]
    alone, alone_summary = report(log_of(job, GUEST))
    assert (alone.parties, alone_summary["links"]) == ([GUEST], [there, back | {"uploaded": None}])
    assert alone.rows["logs"][1] == [HOST, "", "", "No log given"]


@on("local")
def test_a_real_refusal_abort_and_restart_are_listed(job, report):
    job.connect(HOST).close()
    host, guest = job.connect(HOST), job.connect(GUEST)
    guest.remote(argparse.Namespace(), "settings", 0, HOST)
    with pytest.raises(UnsafePayloadError):
        host.get("settings", 0, GUEST)
    host.abort("cannot go on")
    rows = report(log_of(job, HOST))[0].rows
    (restart,), (refusal, abort) = rows["recoveries"], rows["failures"]
    assert (restart[1], restart[5]) == ("restart", "Connected again after a close")
    assert (refusal[1:5], "argparse.Namespace" in refusal[5]) == (["refusal", HOST, GUEST, "settings 0"], True)
    assert (abort[1], abort[5]) == ("abort", f"{HOST} aborted: cannot go on")


def test_a_straggler_is_charged_with_the_time_in_which_only_it_was_missing(write_log, report):
    one_get = fetch(11, HOST, "1", 2), fetch(11, HOST2, "1", 10)
    as_completed = fetch(21, HOST, "2", 1), fetch(24, HOST2, "2", 4)
    two_gets = fetch(33, HOST2, "3", 3), fetch(35, HOST, "3", 2)
    page, _ = report(write_log(GUEST, *one_get, *as_completed, *two_gets, (40, "close", {})))
    assert page.rows["waiting"] == [[GUEST, HOST2, "", "17.00 s", "14.00 s"], [GUEST, HOST, "", "5.00 s", "2.00 s"]]
    assert page.rows["longest"][0] == ["update 1", GUEST, HOST2, "10.00 s"]
    assert [mark[6:] for mark in page.marks] == [(1, 2), (1, 10), (20, 1), (20, 4), (30, 3), (33, 2)]


def test_a_hundred_parties_are_ranked_so_that_a_group_of_stragglers_comes_first(write_log, report):
    sites = [f"site:{number}" for number in range(1, 100)]
    slow = {"site:70": 9, "site:8": 8.9}
    page, _ = report(write_log(GUEST, *(fetch(10, site, "1", slow.get(site, 1)) for site in sites), (11, "close", {})))
    assert [row[:3] for row in page.rows["parties"][:2]] == [["site:70", "", "8.00 s"], ["site:8", "", "7.90 s"]]
    colours = [colour for _, colour in json.loads(page.scripts[0])["colours"]]
    assert (len(set(colours[:8])), len(set(colours[8:]))) == (8, 1)


def test_a_crashed_run_counts_each_transfer_once_and_says_what_is_missing(write_log, report):
    guest = write_log(
        GUEST,
        to_host(2, "send", "1", 1),
        (3, "connect", {"session": "s", "party": GUEST}),
        to_host(6, "receipt", "1", None),
        to_host(7, "send", "2", 0),
        fetch(9, HOST, "2", 2, reason="PeerLostError"),
    )
    host = write_log(HOST, to_host(5, "receive", "1", 3), to_host(5, "receive", "1", 3), (6, "close", {}))
    page, _ = report(guest, host)
    assert page.rows["links"] == [[GUEST, HOST, "", "1.0 KiB", "", "1", "1"]]
    assert page.rows["slowest"][0] == ["model 1", GUEST, HOST, "1.0 KiB", "3.00 s"]
    assert [row[1] for row in page.rows["failures"]] == ["unmatched", "gave up", "not closed"]


def test_names_stay_text_and_the_page_loads_nothing(write_log, report):
    about = {"peer": MARKUP, "name": MARKUP, "tag": MARKUP}
    records = (1, "fetch", about), (2, "refusal", about | {"reason": MARKUP}), (3, "close", {})
    page, _ = report(write_log(GUEST, *records, session="<img>"))
    assert (page.tags["script"], page.tags["img"]) == (2, 0)
    assert page.rows["failures"][0][3:] == [MARKUP, f"{MARKUP} {MARKUP}", MARKUP]
    assert page.marks[0][2:5] == (MARKUP, MARKUP, MARKUP)
    assert "<" not in page.scripts[0]
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    digest = base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()
    assert (
        "content",
        f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'",
    ) in page.attributes


def test_ten_thousand_transfers_make_a_small_page_that_hides_no_kind_of_incident(write_log, report, tmp_path):
    receipts = [to_host(tag + 1, "receipt", str(tag), 0.9 if tag == 4321 else 0.1, resent=1) for tag in range(10_000)]
    drops = [(10_001, "refusal", {"reason": "dropped a message", "repeats": 1})] * 200
    refusal = 10_002, "refusal", {"peer": HOST, "name": "code", "tag": "0", "reason": "not allowed"}
    page, summary = report(write_log(GUEST, *receipts, *drops, refusal, (10_003, "close", {})))
    assert page.rows["slowest"][0][0] == "model 4321"
    assert summary["incidents"] == {"repair": 10_000, "dropped": 400, "refusal": 1}
    rows = page.rows["recoveries"] + page.rows["failures"]
    assert Counter(row[1] for row in rows) == {"repair": 100, "dropped": 100, "refusal": 1}
    assert Counter(mark[1] for mark in page.marks) == {"send": 10_000, "recovery": 10_000, "problem": 201}
    assert page.tags.total() < 5000
    assert (tmp_path / "report.html").stat().st_size < 2 * MIB


def test_logs_that_cannot_be_reported_get_an_error_and_no_page(write_log, tmp_path):
    guest, changed = write_log(GUEST), write_log(HOST, fetch(1, GUEST, "1", 1), (2, "close", {}))
    rewrite(changed, list(read_records(changed))[::2])
    (empty := tmp_path / "empty.tfrecord").touch()
    for arguments, complaint in [
        ([guest, changed], "record 1 was removed"),
        ([guest, write_log(HOST, session="other")], "of one session"),
        ([guest, guest], "one log each"),
        ([empty], "holds no records"),
        ([guest, "--out", guest], "must end in .html"),
        ([guest, "--out", tmp_path / "absent/report.html"], "No such file"),
    ]:
        run = audit("report", "--out", tmp_path / "report.html", *arguments)
        assert (run.exit_code > 0, complaint in run.stderr) == (True, True), run.output
    assert not (tmp_path / "report.html").exists()


@on("local")
def test_verify_gives_its_verdict_as_json(job):
    def verify(file):
        run = audit("verify", file, "--json")
        return run.exit_code, json.loads(run.stdout)

    job.connect(GUEST).close()
    log, records = log_of(job, GUEST), list(read_records(log_of(job, GUEST)))
    facts = {"log": str(log), "is_intact": True, "session": job.session, "party": GUEST}
    whole = {"keys": "agreed", "records": 2, "signed_records": 2, "is_closed": True}
    assert verify(party_file(job, GUEST)) == (0, facts | whole)
    rewrite(log, records[:1])
    assert verify(log) == (3, facts | {"keys": "own", "records": 1, "signed_records": 1, "is_closed": False})
    rewrite(log, records[1:])
    code, verdict = verify(log)
    assert (code, verdict["is_intact"], "record 0 was removed" in verdict["error"]) == (1, False, True)
