"""What an observer believes, the rates, and the lines of the live view."""

import json
import signal
from datetime import UTC, datetime

import pytest
from rich.cells import cell_len

from federation.cli.board import Board, render
from federation.cli.rates import Moving, Rates
from federation.config import load_config
from federation.protocol.views import Activity, Answer, TransferView
from federation.runtime.observing import Condition, Observer
from federation.runtime.posting import PeerStatus, Pulse, Report, Waiting, report_in
from federation.staging.area import staging_folder
from tests.cli.helpers import party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def arriving(done, total=100 * MIB, attempt=b"a"):
    return TransferView(HOST, False, attempt, "model", "1", done, total)


def report(now, asked_at=None, round_trip=0.0, began=0.0, transfers=(), fault=None):
    answers = {} if asked_at is None else {HOST: Answer(asked_at, round_trip)}
    pulse = Pulse(began, now, "", Activity(answers, list(transfers), 0))
    return Report(broker_fault=fault, peers=[PeerStatus(HOST, "online", NOW, None)], pulse=pulse)


def seen(reports, observer=None, start=0):
    """At a look each second: the party's condition, and the initial of its peer's state."""
    observer = observer or Observer()
    sights = [observer.see(each, now) for now, each in enumerate(reports, start)]
    return sights[-1].condition, "".join(each.report.peers[0].state[0] if each.report.peers else "-" for each in sights)


def answering(until, end, **options):
    return [report(now, min(now - 0.5, until), **options) for now in range(end)]


def test_a_peer_is_online_only_while_it_answers():
    assert seen(answering(4, 9)) == (Condition.REPORTING, "uuoooooqq")
    assert seen(answering(0.5, 8)) == (Condition.REPORTING, "uuuuuuqq")  # It was killed just before we looked.
    assert seen(answering(9, 4, fault="refused")) == (Condition.REPORTING, "uuuu")


def test_a_slow_answer_is_allowed_for_only_behind_large_values():
    assert seen(answering(2, 14, round_trip=7, transfers=[arriving(0)]))[1] == "uu" + "o" * 10 + "qq"
    assert seen(answering(2, 9, round_trip=7, transfers=[arriving(0, 20)]))[1] == "uu" + "o" * 5 + "qq"


def test_what_a_frozen_or_killed_party_last_wrote_is_not_believed():
    healthy = answering(9, 4)
    assert seen([healthy[-1]] * 6) == (Condition.UNRESPONSIVE, "uuuuuu")
    assert seen(healthy + [healthy[-1]] * 4) == (Condition.UNRESPONSIVE, "uuooooou")
    assert seen([*healthy, None, healthy[-1]]) == (Condition.ASKED, "uuoo-u")
    assert seen([*healthy, report(4, 3.5, began=3.2), report(5, 4.5, began=3.2)])[1] == "uuoouo"


def test_an_observer_that_was_itself_suspended_asks_again():
    seen(answering(9, 4), observer := Observer())
    assert seen([report(5, 4.5)], observer, start=60) == (Condition.ASKED, "u")


def measured(progress, total=100 * MIB):
    rates = Rates()
    return [rates.measure([arriving(done * MIB, total)], now)[0] for now, done in enumerate(progress)]


@pytest.mark.parametrize("pause", [1, 4, 12])
def test_progress_in_steps_gives_a_steady_rate(pause):
    found = measured([(now + pause - 1) // pause for now in range(50)])[pause + 1 :]
    assert {(each.bytes_per_second, each.stalled_seconds) for each in found} == {(MIB / pause, None)}
    assert found[-1].seconds_left == pytest.approx((100 - found[-1].bytes / MIB) * pause)


def test_the_rate_follows_the_line_and_leaves_out_what_came_before_the_first_look():
    found = measured([*range(40, 60), *range(61, 91, 2)])
    assert [found[index].bytes_per_second for index in (0, 2, -1)] == [None, MIB, 2 * MIB]


def test_no_time_left_is_given_for_an_unknown_size_a_stall_or_a_new_start():
    stream = measured(range(4), None)[-1]
    assert (stream.bytes_per_second, stream.seconds_left) == (MIB, None)
    *_, stalled, _, resumed, anew = measured([0, 1, 2, *[3] * 20, 4, 5, 0])
    assert (stalled.bytes_per_second, stalled.seconds_left, stalled.stalled_seconds) == (None, None, 19)
    assert (resumed.bytes_per_second, anew.bytes_per_second, anew.seconds_left) == (MIB, None, None)


def test_the_view_gives_progress_rate_and_time_left():
    transfers = [
        Moving(HOST, True, "model", "1", 25 * MIB, 100 * MIB, MIB, 75),
        Moving(HOST, False, "rows", "1", 3 * MIB, None, 2 * MIB),
        Moving(HOST, False, "late", "1", MIB, 2 * MIB, stalled_seconds=8),
    ]
    assert render(Board([], [], [], transfers, 2), NOW, 120, 24) == [
        "Transfers: 5, 2.0 MiB/s in, 1.0 MiB/s out",
        "  to host:10000: 'model', tag '1'   [#####---------------] 25% of 100.0 MiB, 1.0 MiB/s, 1 min 15 s left",
        "  from host:10000: 'rows', tag '1'                         3.0 MiB so far, 2.0 MiB/s",
        "  from host:10000: 'late', tag '1'  [##########----------] 50% of 2.0 MiB, no progress for 8 s",
        "  and 2 more",
    ]


def test_the_view_says_what_a_peer_waits_for_from_us():
    peer = PeerStatus(HOST, "online", None, None, ["('model', '4')"])
    assert render(Board([], [peer], [], []), NOW)[1] == f"  {HOST}: online; it waits for ('model', '4') from us"


@pytest.mark.parametrize(("width", "height"), [(200, 24), (80, 24), (44, 24), (20, 5), (2, 1)])
def test_a_hundred_peers_with_odd_names_fit_any_terminal(width, height):
    odd = "模型\x1b[2J\n\x9b" * 4
    peers = [PeerStatus(f"site:{n}", "quiet" if n == 77 else "online", NOW, odd) for n in range(100)]
    transfers = [Moving(peer.party, True, odd, odd, MIB, 4 * MIB, MIB, 3) for peer in peers]
    waits = [Waiting("a value", odd, "1", [peer.party for peer in peers], NOW)]
    lines = render(Board([odd], peers, waits, transfers), NOW, width, height)
    assert height - 1 <= len(lines) <= height
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)
    if height == 24:
        assert (lines[1], lines[2][:16]) == ("Peers: 1 quiet, 99 online", "  site:77: quiet")
        assert any(line.endswith("25% of 4.0 MiB, 1.0 MiB/s, 3 s left") for line in lines)


def wait_for_ever(fed):
    fed.get("never", 0, fed.parties())


@on("local")
def test_a_watch_follows_a_job_from_before_its_start_until_it_is_interrupted(job, start):
    watch = start("status", party_file(job, GUEST), "--watch", "--json")
    views = map(json.loads, watch.stdout)

    def await_peer(state):
        assert any([peer["state"] for peer in view["peers"]] == [state] for view in views)

    assert not next(views)["is_running"]
    host, guest = job.spawn(wait_for_ever, HOST), job.connect(GUEST)
    await_peer("online")
    # Plain `status` would wait in vain for the party to answer itself.
    assert [peer.party for peer in report_in(staging_folder(load_config(job.config(GUEST)))).peers] == [HOST]
    host.kill()
    await_peer("quiet")  # Nothing of the job's would have asked after it.
    guest.close()
    assert any(not view["is_running"] for view in views)
    watch.send_signal(signal.SIGINT)
    assert (watch.communicate()[1], watch.returncode) == ("", 130)
