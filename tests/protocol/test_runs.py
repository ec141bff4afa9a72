"""`join`: which run each party ends up in, and that no value passes from one run to another."""

import errno
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from federation import ConfigError, LimitError, PeerAbortedError, PeerLostError, TransferTimeoutError
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.protocol.core import Core
from federation.wire.frames import Lane
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.protocol.pair import in_background, sleep


def join_both(job, **options):
    return job.join(GUEST, **options), job.join(HOST, **options)


def swap(job, party, value, delay=0, stays=0):
    sleep(delay)
    with job.join(party) as fed:
        fed.remote(value, "value", 1, fed.parties())
        (theirs,) = fed.get("value", 1, fed.parties())
        sleep(stays)
        return fed.run_id, theirs


def left_on_disk(job, party):
    return [path for path in job.volumes[party].files if not path.endswith(".tfrecord")]


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize("late", [GUEST, HOST])
@pytest.mark.parametrize("slow", [GUEST, HOST])
def test_the_same_program_starts_a_new_run_in_any_order(job, slow, late, audit):
    job.shared["audit"] = audit

    def thrice(party):
        return [swap(job, party, (party, n), 5 * (party == late and not n), 20 * (party == slow)) for n in range(3)]

    guest, host = [call.result(400) for call in [in_background(thrice, party) for party in (GUEST, HOST)]]
    assert [value for _, value in guest] == [(HOST, n) for n in range(3)]
    assert [value for _, value in host] == [(GUEST, n) for n in range(3)]
    assert [run for run, _ in guest] == [run for run, _ in host]
    assert len({run for run, _ in guest}) == 3
    assert left_on_disk(job, GUEST) == left_on_disk(job, HOST) == []


@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_a_leader_that_only_sends_stays_for_its_receiver(job, size):
    guest = job.join(GUEST)
    guest.remote(noise(size), "model", 1, HOST)
    ending = in_background(guest.close)
    sleep(60)
    assert not ending.done()
    with job.join(HOST) as host:
        ending.result(5)
        assert (host.get("model", 1, GUEST)[0] == noise(size)).all()
        assert host.stats()[guest.party].bytes_received < 1.01 * size + 5000


def test_a_run_does_not_end_while_its_receiver_has_never_come(job):
    guest = job.join(GUEST)
    guest.remote("Monday", "model", 1, HOST)
    with pytest.raises(PeerLostError, match="never joined"):
        guest.close()
    again, host = join_both(job)
    assert (again.run_id, host.get("model", 1, GUEST)) == (guest.run_id, ["Monday"])


@pytest.mark.parametrize("wiped", [[], [GUEST], [HOST], [GUEST, HOST]])
def test_a_replay_of_all_that_was_said_brings_no_value_back(job, wiped):
    recorded = []
    job.tap.before_reading = recorded.append
    for call in [in_background(swap, job, party, "Monday") for party in (GUEST, HOST)]:
        old, _ = call.result()
    job.tap.before_reading = lambda message: None

    def replay():
        for each in recorded:
            job.inject(each.receiver, each.raw, each.lane)

    for party in wiped:
        job.replace(party)
    replay()
    joining = in_background(job.join, HOST)
    sleep(20)
    assert not joining.done()
    guest, host = job.join(GUEST), joining.result()
    replay()
    for fed in guest, host:
        with pytest.raises(TransferTimeoutError):
            fed.get("value", 1, fed.parties(), timeout=10)
    guest.remote("Tuesday", "value", 1, HOST)
    assert host.get("value", 1, GUEST) == ["Tuesday"]
    assert guest.run_id == host.run_id != old


@pytest.mark.parametrize("memory", ["its own log", "the leader"])
def test_a_party_does_not_enter_a_run_that_it_has_finished(job, memory):
    guest, host = join_both(job)
    if memory == "the leader":
        host.close()
        job.replace(HOST)
    else:
        job.kill(GUEST)
        host.close()
        job.wipe_broker()
        guest = job.join(GUEST)
    joining = in_background(job.join, HOST)
    sleep(30)
    assert not joining.done()
    guest.close()
    assert job.join(GUEST).run_id == joining.result().run_id != host.run_id


def test_a_party_that_lost_its_disk_joins_the_current_run_with_no_state(job):
    guest, host = join_both(job)
    guest.remote([1], "model", 1, HOST, supersede=True)
    host.save(host.latest("model", GUEST))
    job.replace(HOST)
    host = job.join(HOST)
    assert (host.run_id, host.state, host.latest("model", GUEST)) == (guest.run_id, None, ("1", [1]))


@pytest.mark.parametrize("how", ["fresh", "environment", "a lost disk"])
def test_when_the_leader_starts_over_the_others_are_told(three, how, monkeypatch):
    job = three
    old, host, host2 = job.join(GUEST), job.join(HOST), job.join(HOST2)
    for fed in old, host, host2:
        fed.save("old")
    waiting = in_background(host.get, "never", 1, HOST2)
    sleep(1)
    job.kill(HOST2)
    job.replace(GUEST) if how == "a lost disk" else job.kill(GUEST)
    if how == "environment":
        monkeypatch.setenv("FEDBUS_FRESH", "1")
    guest = job.join(GUEST, fresh=how == "fresh")
    with pytest.raises(PeerAbortedError, match="the leader has started over"):
        waiting.result(5)
    with pytest.raises(PeerAbortedError, match="the leader has started over"):
        host.close()
    assert {(fed.run_id, fed.state) for fed in (guest, job.join(HOST), job.join(HOST2))} == {(guest.run_id, None)}
    assert guest.run_id != old.run_id


def test_a_party_that_comes_back_first_waits_to_hear_whether_the_leader_starts_over(job):
    for fed in join_both(job):
        fed.save("old")
        fed.abort("Ctrl-C")
    joining = in_background(job.join, HOST)
    sleep(30)
    guest, host = job.join(GUEST, fresh=True), joining.result()
    assert (host.run_id, host.state) == (guest.run_id, None)


def test_a_party_whose_connection_was_reopened_after_ctrl_c_is_told_too(job, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    _, host = join_both(job)
    with monkeypatch.context() as patch:
        patch.setattr(Core, "view", interrupt)
        with pytest.raises(KeyboardInterrupt):
            host.stats()
    host.save("reopened")
    job.kill(GUEST)
    job.join(GUEST, fresh=True)
    with pytest.raises(PeerAbortedError, match="the leader has started over"):
        host.get("never", 1, GUEST, timeout=20)


def test_only_the_leader_can_start_over(job, caplog):
    guest, host = join_both(job)
    host.save("kept")
    job.kill(HOST)
    host = job.join(HOST, fresh=True)
    assert (host.run_id, host.state) == (guest.run_id, "kept")
    assert "only the leader" in caplog.text


@pytest.mark.parametrize("is_goodbye_lost", [False, True])
def test_a_party_that_is_still_finishing_keeps_its_values_when_the_next_run_begins(job, is_goodbye_lost):
    guest, host = join_both(job)
    guest.remote("last", "model", 1, HOST)
    guest.flush()
    with job.not_reading(HOST):
        guest.remote("in the way", "model", 2, HOST, supersede=True)
        guest._go_on_without(HOST)
        guest.close()
        if is_goodbye_lost:
            job.wipe_broker()
    job.join(GUEST).remote("next", "model", 1, HOST)
    sleep(30)
    assert host.get("model", 1, GUEST) == ["last"]
    with pytest.raises(PeerLostError, match="has finished this run"):
        host.get("never", 1, GUEST, timeout=3)
    host.close()
    assert job.join(HOST).get("model", 1, GUEST) == ["next"]


@pytest.mark.parametrize("is_goodbye_lost", [False, True])
def test_a_party_that_was_killed_at_the_end_finishes_after_the_leader_has(job, is_goodbye_lost):
    guest, host = join_both(job)
    host.save(9)
    guest.remote("last", "model", 10, HOST)
    guest.flush()
    job.kill(HOST)
    guest.close()
    if is_goodbye_lost:
        job.wipe_broker()
    with in_background(job.join, HOST).result(100 if is_goodbye_lost else 3) as host:
        assert (host.run_id, host.state, host.get("model", 10, GUEST)) == (guest.run_id, 9, ["last"])
    assert left_on_disk(job, HOST) == []


def test_a_latecomer_is_let_in_by_the_party_that_waits_for_it(three):
    job = three
    guest, host = join_both(job)
    guest.close()
    host.remote("passed on", "value", 1, HOST2)
    ending = in_background(host.close)
    sleep(30)
    host2 = job.join(HOST2)
    assert (host2.run_id, host2.get("value", 1, HOST)) == (guest.run_id, ["passed on"])
    ending.result()


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize("late", [0, 10])
def test_a_pipeline_runs_again_while_its_last_party_has_yet_to_take_the_run_before(three, late, audit):
    job, before, after = three, {HOST: GUEST, HOST2: HOST}, {GUEST: HOST, HOST: HOST2}
    job.shared["audit"] = audit

    def thrice(party):
        seen = []
        for number in range(3):
            sleep(late * (party == HOST2))
            with job.join(party) as fed:
                seen.append(fed.get("value", 1, before[party])[0] if party in before else number)
                sleep(3 * (party == HOST))
                if party in after:
                    fed.remote(seen[-1], "value", 1, after[party])
        return seen

    calls = [in_background(thrice, party) for party in (GUEST, HOST, HOST2)]
    assert [call.result() for call in calls] == [[0, 1, 2]] * 3


def test_a_killed_party_goes_on_with_a_run_that_others_are_still_in_though_the_leader_has_begun_the_next(three):
    job = three
    guest, host, host2 = job.join(GUEST), job.join(HOST), job.join(HOST2)
    host.save("kept")
    sleep(1)
    guest.close()
    job.kill(HOST)
    waiting = in_background(host2.get, "value", 1, HOST)
    job.join(GUEST)
    host = job.join(HOST)
    host.remote(host.state, "value", 1, HOST2)
    assert waiting.result(5) == ["kept"]


def test_a_party_that_finishes_as_soon_as_it_has_its_value_is_not_said_to_lack_it(job, caplog):
    guest, host = join_both(job)
    guest.remote(1, "value", 1, HOST)
    ending = in_background(guest.close)
    with host:
        host.get("value", 1, GUEST)
    ending.result()
    assert caplog.text == ""


def test_the_logs_agree_though_a_run_was_given_up_with_a_value_on_its_way(job):
    guest, _ = join_both(job)
    job.kill(HOST)
    guest.remote(1, "value", 1, HOST)
    guest.abort("Ctrl-C")
    assert len(reconcile([verify(job.log_of(party)) for party in (GUEST, HOST)])) == 1
    job.join(GUEST, fresh=True)
    assert reconcile([verify(job.log_of(party)) for party in (GUEST, HOST)]) == []


def test_a_slow_party_forfeits_nothing_unless_the_job_has_gone_on_without_it(three):
    guest, host = three.join(GUEST, window=MIB, staging={"backlog": MIB}), three.join(HOST)
    sending = in_background(lambda: [guest.remote(noise(MIB, tag), "model", tag, [HOST, HOST2]) for tag in range(5)])
    sleep(30)
    host2 = three.join(HOST2)
    sending.result()
    assert all((fed.get("model", tag, GUEST)[0] == noise(MIB, tag)).all() for tag in range(5) for fed in (host, host2))


def test_a_send_that_a_power_cut_took_is_no_error_if_the_resumed_run_does_not_repeat_it(job):
    job.join(GUEST).remote(noise(MIB), "model", 1, HOST)
    job.kill(GUEST)
    for inode in job.volumes[GUEST].under("/out/"):
        inode.content.clear()
    job.join(GUEST).close()
    assert left_on_disk(job, GUEST) == []


def test_a_run_ends_without_a_site_that_the_job_went_on_without(three, caplog):
    guest, host = join_both(three)
    guest.remote(1, "model", 1, [HOST, HOST2])
    host.remote(1, "update", 1, GUEST)
    guest.gather("update", 1, [HOST, HOST2], at_least=1, timeout=2)
    in_background(guest.close).result(3)
    assert left_on_disk(three, GUEST) == []
    assert f"{HOST2} has not acknowledged 'model'" in caplog.text


@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_a_stragglers_answer_to_a_leader_that_has_finished_is_no_error(job, size):
    guest, host = join_both(job, window=MIB)
    guest.remote(None, "model", "end", HOST, supersede=True)
    guest.close()
    host.remote(noise(size), "update", 1, GUEST)
    assert host.latest("model", GUEST) == ("end", None)
    in_background(host.close).result(3)
    assert (left_on_disk(job, HOST), job.queue(GUEST, Lane.DATA)) == ([], [])


def finish_while_the_host_is_away(job, size):
    """The broker is left with no more of the value than a window."""
    job.shared["window"] = 8 * MIB
    guest, host = join_both(job)
    job.wait_until_answered(guest, host)
    job.kill(HOST)
    guest.remote(noise(size), "model", 1, [GUEST, HOST])
    guest._go_on_without(HOST)
    guest.close()


@pytest.mark.parametrize("call", ["get", "latest", "incoming"])
def test_half_a_value_from_a_party_that_has_finished_is_not_waited_for(job, call):
    finish_while_the_host_is_away(job, 20 * MIB)
    host = job.join(HOST, timeouts={"peer": 3000})
    if call == "incoming":
        assert in_background(list, host.incoming(GUEST)).result(40) == []
    else:
        with pytest.raises(PeerLostError, match="has finished this run"):
            in_background(getattr(host, call), "model", *[1] * (call == "get"), GUEST).result(40)
    assert not job.files(HOST, "in")


def test_what_a_party_that_has_finished_left_with_the_broker_arrives_however_slowly(job):
    finish_while_the_host_is_away(job, 6 * MIB)
    job.line(HOST).download = 30_000
    assert (job.join(HOST).get("model", 1, GUEST)[0] == noise(6 * MIB)).all()


def test_an_integration_can_go_on_without_a_site_that_is_heard_once_more(job):
    guest, host = join_both(job)
    guest._go_on_without(HOST)
    host.remote(1, "update", 1, GUEST)
    host.flush()
    job.kill(HOST)
    guest.remote(1, "model", 2, HOST)
    in_background(guest.close).result(15)
    assert left_on_disk(job, GUEST) == []


def test_a_server_does_not_take_a_client_that_failed_for_one_that_finished(job):
    guest, host = join_both(job)
    serving = in_background(list, guest.incoming())
    with pytest.raises(ZeroDivisionError), closing(host):
        host.remote(1 // 0, "request", 1, GUEST)
    sleep(30)
    with job.join(HOST) as host:
        host.remote(1, "request", 1, GUEST)
    assert [value for *_, value in serving.result(5)] == [1]


def test_a_leader_that_never_comes_is_named(job):
    with pytest.raises(PeerLostError, match=f"the leader never came.*{GUEST}"):
        job.join(HOST)
    assert job.volumes[HOST].files == {}


@pytest.mark.parametrize(
    ("guest", "host", "complaint"),
    [(None, GUEST, "uses connect"), (GUEST, None, "uses connect"), (GUEST, HOST, "takes"), (HOST, GUEST, "takes")],
)
def test_parties_that_disagree_on_the_leader_or_on_joining_are_told(job, guest, host, complaint):
    def play(party, leader):
        fed = job.join(party, leader=leader) if leader else job.connect(party)
        fed.get("never", 1, fed.parties())

    calls = [in_background(play, GUEST, guest), in_background(play, HOST, host)]
    for call, leader in zip(calls, [guest, host], strict=True):
        with pytest.raises(ConfigError, match=complaint if leader else "uses join"):
            call.result(60)


def test_a_plain_sender_learns_that_a_party_in_a_run_drops_its_value(job, caplog):
    job.join(GUEST)
    with job.connect(HOST) as host:
        host.remote(1, "value", 1, GUEST)
    assert f"{GUEST} drops what we send: the peer uses join()" in caplog.text


def test_connect_and_join_leave_each_others_unfinished_work_alone(job):
    with job.connect(GUEST) as guest:
        guest.remote(1, "undelivered", 1, HOST)
    with pytest.raises(ConfigError, match="not yet fetched or delivered"):
        job.join(GUEST)
    job.join(GUEST, fresh=True).save("kept")
    job.kill(GUEST)
    with pytest.raises(ConfigError, match="has not finished run"):
        job.connect(GUEST)
    with pytest.raises(ConfigError, match=f"is led by {GUEST}"):
        job.join(GUEST, leader=HOST)
    with job.join(GUEST) as guest:
        assert guest.state == "kept"
    job.connect(GUEST).close()


@pytest.mark.parametrize("is_closed", [False, True])
def test_destroy_ends_the_run_too(job, is_closed):
    guest, host = join_both(job)
    host.remote(1, "value", 1, GUEST)
    if is_closed:
        host.close()
    host.destroy()
    assert (guest.get("value", 1, HOST), list(guest.incoming()), left_on_disk(job, HOST)) == ([1], [], [])


def test_both_parties_sign_for_the_run(job):
    runs = []
    for _ in range(2):
        other = in_background(swap, job, HOST, 0)
        runs.append(swap(job, GUEST, 0)[0])
        other.result()
    entries = verify(job.log_of(HOST)).entries
    assert [each.run for each in entries if each.kind == "connect"] == runs
    assert [each.finished for each in entries if each.kind == "close"] == runs
    assert [each.transfer.run for each in entries if each.kind == "receive"] == runs


@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_a_save_that_finds_the_disk_full_does_not_cost_what_was_fetched_since_the_last(job, size):
    guest, host = join_both(job)
    host.save(0)
    for tag in range(3):
        guest.remote(noise(size, tag), "model", tag, HOST)
        host.get("model", tag, GUEST)
    job.volumes[HOST].capacity = 0
    guest.remote(noise(size, 3), "model", 3, HOST)
    with pytest.raises(LimitError, match="is full"):
        host.save(3)
    job.kill(HOST)
    with suppress(LimitError):
        job.join(HOST).abort("it is still full")
    job.volumes[HOST].capacity = 1 << 40
    host = job.join(HOST)
    assert all((host.get("model", tag, GUEST)[0] == noise(size, tag)).all() for tag in range(4))


@pytest.mark.parametrize("trouble", ["full", "failing"])
def test_a_value_waits_for_its_receivers_disk_since_a_sender_that_has_saved_would_not_repeat_it(job, trouble):
    def before(operation, path):
        if trouble == "failing" and operation == "write" and "/in/" in path:
            raise OSError(errno.EFBIG, "too large")

    guest, host = job.join(GUEST), job.join(HOST, disk=SimpleNamespace(before=before))
    job.volumes[HOST].capacity = 0 if trouble == "full" else 1 << 40
    guest.remote(noise(MIB // 8), "model", 1, HOST)
    guest.save("sent")
    sleep(200)
    with pytest.raises(LimitError):
        host.get("model", 1, GUEST)
    trouble, job.volumes[HOST].capacity = "over", 1 << 40
    sleep(30)
    assert (host.get("model", 1, GUEST)[0] == noise(MIB // 8)).all()


def test_a_run_does_not_end_without_its_leader_which_could_then_never_begin_another(three):
    job = three
    _, host, host2 = job.join(GUEST), job.join(HOST), job.join(HOST2)
    job.kill(GUEST)
    host2.remote(1, "update", 1, HOST)
    host.gather("update", 1, [GUEST, HOST2], at_least=1, timeout=2)
    host.remote(None, "model", "end", GUEST, supersede=True)
    with pytest.raises(PeerLostError):
        host.close()
    guest = job.join(GUEST)
    with job.join(HOST) as again:
        assert (again.run_id, guest.latest("model", HOST)) == (host.run_id, ("end", None))
