"""`gather`, `as_completed`, `barrier`, `stats` and progress."""

import itertools

import pytest

from federation import (
    ConfigError,
    DuplicateTransferError,
    LimitError,
    PeerAbortedError,
    Progress,
    Table,
    TransferTimeoutError,
)
from federation.audit.verification import verify
from federation.party import as_party
from federation.wire.frames import Lane, Slice
from tests.faults import rows
from tests.jobs import GUEST, HOST, HOST2, HOST3, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until
from tests.taps import dropping, unaltered

HOSTS = [HOST, HOST2, HOST3]


class NotAllowed:
    pass


@pytest.fixture
def four(job):
    job.shared["parties"] = [GUEST, *HOSTS]
    return job


def deliver(fed, value, name="update", tag=0):
    fed.remote(value, name, tag, GUEST)
    fed.flush()


def by_text(answers):
    return {str(party): value for party, value in answers.items()}


def test_gather_gives_every_answer_in_the_order_asked(four):
    guest = four.connect(GUEST)
    for host in reversed(HOSTS):
        deliver(four.connect(host), host)
    assert list(by_text(guest.gather("update", 0, HOSTS)).items()) == [(host, host) for host in HOSTS]


def test_gather_goes_on_without_peers_that_abort_are_lost_or_send_something_unsafe(four):
    four.shared["parties"].append("host:10003")
    guest = four.connect(GUEST, timeouts={"join": 2})
    deliver(four.connect(HOST), 1)
    four.connect(HOST2).abort("out of memory")
    deliver(four.connect(HOST3), NotAllowed())
    assert by_text(guest.gather("update", 0, guest.parties(), at_least=1)) == {HOST: 1}


def test_gather_raises_once_too_few_are_left_and_takes_nothing(four):
    guest = four.connect(GUEST)
    deliver(four.connect(HOST), 1)
    four.connect(HOST2).abort("no")
    with pytest.raises(PeerAbortedError, match=HOST2):
        guest.gather("update", 0, HOSTS)
    with pytest.raises(TransferTimeoutError, match=HOST3):
        guest.gather("update", 0, [HOST, HOST3], at_least=2, timeout=0.1)
    assert by_text(guest.gather("update", 0, [HOST, HOST3], at_least=1, timeout=0.1)) == {HOST: 1}


@pytest.mark.parametrize("at_least", [-1, 4, 1.5, "2"])
def test_an_impossible_at_least_is_refused(four, at_least):
    with pytest.raises(ConfigError, match="from 0 to 3"):
        four.connect(GUEST).gather("update", 0, HOSTS, at_least=at_least)


def test_a_stragglers_values_do_not_pile_up_even_after_a_restart(job):
    guest, straggler = job.connect(GUEST), job.connect(HOST)
    for round_ in range(8):
        assert guest.gather("update", round_, HOST, at_least=0, timeout=0) == {}
    guest.close()
    guest = job.connect(GUEST)
    for round_ in range(8):
        deliver(straggler, noise(MIB, round_), tag=round_)
    assert job.staged_bytes(GUEST, "in") < 3 * MIB
    assert (guest.get("update", 7, HOST)[0] == noise(MIB, 7)).all()
    with pytest.raises(DuplicateTransferError, match="went on without this"):
        guest.get("update", 0, HOST)


def test_as_completed_follows_arrival_and_leaves_the_rest_to_be_fetched(four):
    guest, hosts = four.connect(GUEST), {host: four.connect(host) for host in HOSTS}
    for host in HOST3, HOST:
        deliver(hosts[host], host)
    arrivals = guest.as_completed("update", 0, HOSTS, timeout=0.5)
    assert [next(arrivals), next(arrivals)] == [(as_party(HOST3), HOST3), (as_party(HOST), HOST)]
    with pytest.raises(TransferTimeoutError, match=HOST2):
        next(arrivals)
    waiting = in_background(list, guest.as_completed("update", 0, HOST2))
    deliver(hosts[HOST2], "last")
    assert waiting.result(60) == [(as_party(HOST2), "last")]


def test_a_barrier_holds_until_all_have_come_and_can_be_retried(four):
    guest, *hosts = [four.connect(party) for party in four.shared["parties"]]
    early = [in_background(host.barrier, "epoch") for host in hosts[:2]]
    with pytest.raises(TransferTimeoutError, match=HOST3):
        guest.barrier("epoch", timeout=0.5)
    assert not any(each.done() for each in early)
    for each in [*early, in_background(hosts[2].barrier, "epoch"), in_background(guest.barrier, "epoch")]:
        each.result(60)
    with pytest.raises(DuplicateTransferError):
        guest.barrier("epoch")


def test_stats_and_the_audit_log_count_slices_repeats_repairs_and_waiting(job):
    fates = [0, 2]  # The first slice is lost, and the second comes twice.
    job.tap.alter = lambda message: [message.raw] * (fates.pop(0) if fates and Slice in message.kinds else 1)
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(4 * MIB + 500 * KIB), "model", 0, HOST)
    host.get("model", 0, GUEST)
    guest.flush()
    sent, received = guest.stats()[host.party], host.stats()[guest.party]
    assert (sent.slices_sent, sent.resends, received.slices_received, received.duplicates) == (5, 1, 5, 1)
    assert 5 * MIB < sent.bytes_sent < 6 * MIB
    assert 5 * MIB < received.bytes_received < 6 * MIB
    assert received.seconds_waited > 0
    host.close()
    entries = {entry.kind: entry for party in (GUEST, HOST) for entry in verify(job.log_of(party)).entries}
    assert entries["receipt"].resent == 1
    assert entries["fetch"].seconds >= received.seconds_waited


def test_a_receiver_sees_progress_while_a_value_is_still_coming(job):
    guest, host, seen = job.connect(GUEST), job.connect(HOST), []
    source = rows(halfway=lambda: wait_until(lambda: any(each.done > MIB for each in seen), "a report"))
    sending = in_background(guest.remote, Table.from_pairs(source), "rows", 0, HOST)
    host.get("rows", 0, GUEST, progress=seen.append)
    sending.result(60)
    done = [each.done for each in seen]
    assert done == sorted(done)
    assert seen[-1] == Progress(guest.party, "rows", "0", done[-1], done[-1])
    assert done[-1] > 24 * MIB


def test_a_sender_sees_what_it_has_queued_and_then_what_was_acknowledged(job):
    guest, _, queued, acknowledged = job.connect(GUEST), job.connect(HOST), [], []
    with job.not_reading(HOST):
        guest.remote(Table.from_pairs(rows()), "rows", 0, HOST, progress=queued.append)
        flushing = in_background(guest.flush, progress=acknowledged.append)
        wait_until(lambda: acknowledged, "a report")
    flushing.result(60)
    assert queued[0].done < queued[-1].done == queued[-1].total
    assert (acknowledged[0].done, acknowledged[-1]) == (0, queued[-1])


def test_the_room_of_a_half_sent_value_is_taken_back_after_gather_went_on(three):
    guest, dying = three.connect(GUEST, staging={"limit": 10 * MIB}, timeouts={"peer": 4}), three.connect(HOST)
    slices = itertools.count()
    three.tap.alter = dropping(lambda message: Slice in message.kinds and next(slices))
    dying.remote(noise(6 * MIB), "update", 0, GUEST)
    wait_until(lambda: three.staged_bytes(GUEST, "in"), "the first slice")
    dying.abort("killed")
    three.tap.alter = unaltered
    assert guest.gather("update", 0, HOST, at_least=0) == {}
    three.connect(HOST2).remote(noise(6 * MIB), "update", 1, GUEST)
    assert (guest.get("update", 1, HOST2)[0] == noise(6 * MIB)).all()


def test_gather_does_not_blame_a_peer_for_our_full_staging(three):
    guest = three.connect(GUEST, staging={"limit": 5 * MIB}, timeouts={"peer": 2})
    for host in HOST, HOST2:
        three.connect(host).remote(noise(3 * MIB), "update", 0, GUEST)
    with pytest.raises(LimitError, match="staging is full"):
        guest.gather("update", 0, [HOST, HOST2], at_least=2)


@pytest.mark.parametrize("size", [3 * MIB, 50 * KIB])
@pytest.mark.parametrize("have_left", [False, True])
def test_gather_goes_on_without_a_value_for_which_there_is_no_room(job, size, have_left):
    job.shared["parties"] = [GUEST, *(hosts := [f"host:{number}" for number in range(4)])]
    for host in map(job.connect, hosts):
        host.remote(noise(size), "update", 0, GUEST)
        if have_left:
            host.close()
    guest = job.connect(GUEST, staging={"limit": 7 * size // 2}, timeouts={"peer": 2})
    assert len(guest.gather("update", 0, hosts, at_least=2)) == 3


def test_a_resumed_gather_leaves_out_the_same_parties(three):
    guest, prompt, slow = (three.connect(party, resume=True) for party in (GUEST, HOST, HOST2))
    prompt.remote(1, "update", 0, GUEST)
    prompt.flush()
    first = guest.gather("update", 0, [HOST, HOST2], at_least=1, timeout=0)
    slow.remote(2, "update", 0, GUEST)
    slow.flush()
    guest.close()
    assert three.connect(GUEST, resume=True).gather("update", 0, [HOST, HOST2], at_least=1) == first


def test_a_resumed_job_passes_every_barrier_that_it_had_passed(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    for tag in range(4):
        other = in_background(host.barrier, tag)
        guest.barrier(tag)
        other.result(60)
    guest.close()
    guest = job.connect(GUEST, resume=True)
    for tag in range(4):
        guest.barrier(tag, timeout=0)
    with pytest.raises(TransferTimeoutError):
        guest.barrier(4, timeout=0)


def test_a_barrier_times_out_behind_a_full_window(job):
    guest = job.connect(GUEST, window=4 * KIB)
    guest.remote(noise(8 * KIB), "value", 0, HOST)
    with pytest.raises(TransferTimeoutError, match="room in the window"):
        guest.barrier(0, timeout=0.1)


@pytest.mark.parametrize("other", ["answers", "aborts"])
def test_a_party_that_failed_counts_if_its_value_comes_while_others_are_awaited(three, other):
    guest, first, second = three.connect(GUEST), three.connect(HOST), three.connect(HOST2)
    waiting = in_background(guest.gather, "update", 0, [HOST, HOST2], at_least=1)
    first.abort("it failed")
    sleep(5)
    three.connect(HOST).remote(1, "update", 0, GUEST)
    sleep(5)
    second.remote(2, "update", 0, GUEST) if other == "answers" else second.abort("it failed")
    assert by_text(waiting.result()) == ({HOST: 1, HOST2: 2} if other == "answers" else {HOST: 1})


def clock(job):
    return job.process_of(GUEST).scheduler.now


def gathered(fed, call, **terms):
    return list(by_text(dict(getattr(fed, call)("update", 0, HOSTS, **terms))))


both_calls = pytest.mark.parametrize("call", ["gather", "as_completed"])


@both_calls
@pytest.mark.parametrize(("grace", "counted", "seconds"), [(0, 1, 20), (4, 1, 24), (7, 2, 27), (60, 3, 50)])
def test_the_grace_begins_once_enough_have_answered(four, call, grace, counted, seconds):
    guest, began = four.connect(GUEST), clock(four)
    for host, delay in zip(HOSTS, [20, 25, 50], strict=True):
        in_background(lambda fed, delay: (sleep(delay), deliver(fed, 1)), four.connect(host), delay)
    assert gathered(guest, call, at_least=1, grace=grace) == HOSTS[:counted]
    assert clock(four) - began == pytest.approx(seconds, abs=0.5)
    assert counted == 3 or guest.get("update", 0, HOST3) == [1]


@both_calls
def test_a_grace_does_not_outlast_the_timeout_nor_make_do_with_too_few(four, call):
    guest, host, *_ = map(four.connect, [GUEST, *HOSTS])
    deliver(host, 1)
    began = clock(four)
    assert gathered(guest, call, at_least=1, grace=60, timeout=5) == [HOST]
    assert clock(four) - began == pytest.approx(5, abs=0.5)
    with pytest.raises(TransferTimeoutError):
        dict(getattr(guest, call)("other", 0, HOSTS, at_least=1, grace=0, timeout=5))


def test_as_completed_goes_on_without_the_failed_while_enough_are_left(four):
    guest, host, host2, host3 = map(four.connect, [GUEST, *HOSTS])
    deliver(host, NotAllowed())
    host2.abort("no rows")
    in_background(lambda: (sleep(30), deliver(host3, 3)))
    assert gathered(guest, "as_completed", at_least=1) == [HOST3]
    with pytest.raises(PeerAbortedError):
        next(guest.as_completed("other", 0, HOSTS, at_least=3))


def test_a_slow_reader_of_as_completed_loses_nothing_that_came_within_the_grace(four):
    guest, host, host2, _ = map(four.connect, [GUEST, *HOSTS])
    deliver(host, 1)
    arrivals = guest.as_completed("update", 0, HOSTS, at_least=1, grace=5)
    assert next(arrivals)[1] == 1
    deliver(host2, 2)
    sleep(100)
    began = clock(four)
    assert [value for _, value in arrivals] == [2]
    assert clock(four) - began < 1


@both_calls
def test_a_resumed_call_goes_on_without_those_that_the_grace_left_behind(four, call):
    guest, host, host2, _ = (four.connect(party, resume=True) for party in [GUEST, *HOSTS])
    deliver(host, 1)
    assert gathered(guest, call, at_least=1, grace=1) == [HOST]
    deliver(host2, 2)
    four.kill(GUEST)
    assert gathered(four.connect(GUEST, resume=True), call, at_least=1, grace=1) == [HOST]


@both_calls
@pytest.mark.parametrize("terms", [{"grace": -1}, {"grace": float("nan")}, {"grace": "1"}, {"at_least": 4}], ids=str)
def test_bad_terms_are_refused_at_once(four, call, terms):
    with pytest.raises(ConfigError, match=next(iter(terms))):
        getattr(four.connect(GUEST), call)("update", 0, HOSTS, **terms)


def test_slices_that_overtake_their_headers_do_not_share_out_all_the_room(job):
    job.shared["parties"] = [GUEST, *(sites := [f"site:{number}" for number in range(8)])]
    guest = job.connect(GUEST, staging={"limit": MIB})
    senders = [job.connect(site, max_message_size=64 * KIB, window=128 * KIB) for site in sites]
    job.wait_until_answered(guest, *senders)
    with job.not_reading(GUEST, [Lane.CONTROL]):
        for sender in senders:
            in_background(sender.remote, noise(400 * KIB), "update", 0, GUEST)
        sleep(1)
    assert len(list(guest.as_completed("update", 0, sites))) == 8
