"""A party comes back without something that it had, while its peer waits for it."""

import pytest

from federation import (
    CorruptDataError,
    DuplicateTransferError,
    LimitError,
    PeerAbortedError,
    PeerLostError,
    TransferTimeoutError,
)
from federation.audit.verification import verify
from federation.party import as_party
from federation.protocol.rows import Standing
from federation.wire.frames import Again, Cancel, Delivered, Dtype, Header, Inquiry, Lane, encode_frame
from tests.jobs import ARBITER, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until

sizes = pytest.mark.parametrize("size", [80, 300 * KIB, 5 * MIB])


@pytest.fixture
def job(job):
    job.shared["parties"] = [ARBITER, HOST, HOST2]
    return job


def play_two_rounds(arbiter, client, size, supersede=True):
    for number in range(2):
        arbiter.remote(noise(size, number), "model", number, HOST, supersede=supersede)
        assert client.latest("model", ARBITER)[0] == str(number)
    arbiter.flush()


def assert_finishes_the_round(arbiter, client, size):
    gathering = in_background(arbiter.gather, "update", 1, HOST)
    tag, model = client.latest("model", ARBITER, timeout=5)
    assert (tag, (model == noise(size, 1)).all()) == ("1", True)
    client.remote("trained", "update", tag, ARBITER)
    assert list(gathering.result().values()) == ["trained"]
    with pytest.raises(TransferTimeoutError):
        client.latest("model", ARBITER, timeout=100)


@sizes
@pytest.mark.parametrize("arbiter_restarts", [False, True])
def test_a_replaced_client_gets_the_newest_model_again(job, size, arbiter_restarts):
    play_two_rounds(arbiter := job.connect(ARBITER), job.connect(HOST), size)
    job.replace(HOST)
    if arbiter_restarts:
        job.kill(ARBITER)
        arbiter = job.connect(ARBITER)
    assert_finishes_the_round(arbiter, job.connect(HOST), size)
    assert [each.transfer.tag for each in verify(job.log_of(ARBITER)).entries if each.kind == "send"] == ["0", "1", "1"]


@sizes
@pytest.mark.parametrize("staging", [{"keep_for": 2}, {"keep_tags": 0}])
def test_a_resumed_client_gets_a_model_again_that_it_has_released(job, size, staging):
    job.shared |= {"resume": True, "staging": staging}
    play_two_rounds(arbiter := job.connect(ARBITER), job.connect(HOST), size)
    job.kill(HOST)
    sleep(5)
    assert_finishes_the_round(arbiter, job.connect(HOST), size)


def test_a_replaced_client_that_resumes_may_answer_the_same_model_again(job):
    arbiter, client = job.connect(ARBITER), job.connect(HOST)
    arbiter.remote("weights", "model", 0, HOST, supersede=True)
    for answer in "first", "second":
        client.remote(answer, "update", client.latest("model", ARBITER)[0], ARBITER, first_wins=True)
        client.flush()
        arbiter.flush()
        if answer == "first":
            assert arbiter.get("update", 0, HOST) == ["first"]
        job.replace(HOST)
        client = job.connect(HOST, resume=True)
    arbiter.close()


def test_latest_does_not_miss_the_values_of_a_job_that_is_over(job):
    play_two_rounds(arbiter := job.connect(ARBITER), client := job.connect(HOST), KIB)
    arbiter.close()
    client.destroy()
    arbiter, waiting = job.connect(ARBITER), in_background(job.connect(HOST).latest, "model", ARBITER)
    sleep(300)
    arbiter.remote("new", "model", 2, HOST, supersede=True)
    assert waiting.result() == ("2", "new")


def test_a_model_that_was_half_acknowledged_comes_again_in_full(job):
    arbiter, _ = job.connect(ARBITER), job.connect(HOST)
    job.line(HOST).download = 2 * MIB
    arbiter.remote(noise(12 * MIB, 1), "model", 1, HOST, supersede=True)
    wait_until(lambda: job.staged_bytes(HOST, "in") > 6 * MIB, "half of it")
    job.replace(HOST)
    job.line(HOST).download = 1 << 30
    assert_finishes_the_round(arbiter, job.connect(HOST), 12 * MIB)
    arbiter.flush()


def test_get_and_incoming_find_the_newest_of_each_name_and_the_rest_raises(job):
    arbiter, client = job.connect(ARBITER), job.connect(HOST)
    for name, tag in ("model", 0), ("model", 1), ("plan", 0), ("rate", 0):
        arbiter.remote((name, tag), name, tag, HOST, supersede=True)
        arbiter.flush()
    arbiter.remote("once", "secret", 0, HOST)
    arbiter.flush()
    job.replace(HOST)
    client = job.connect(HOST)
    assert client.get("model", 1, ARBITER) == [("model", 1)]
    for wait, *arguments in (client.get, "model", 0), (client.get, "secret", 0), (client.latest, "secret"):
        with pytest.raises(CorruptDataError, match="state_dir has lost it"):
            wait(*arguments, ARBITER)
    arrivals = client.incoming(ARBITER)
    assert {next(arrivals)[3] for _ in range(2)} == {("plan", 0), ("rate", 0)}


def test_latest_raises_for_an_expired_value_that_the_sender_does_not_keep(job):
    job.shared |= {"resume": True, "staging": {"keep_for": 0}}
    play_two_rounds(arbiter := job.connect(ARBITER), job.connect(HOST), KIB, supersede=False)
    sleep(2)
    job.kill(HOST)
    with pytest.raises(DuplicateTransferError, match="no longer staged"):
        (client := job.connect(HOST)).latest("model", ARBITER)
    arbiter.remote("next", "model", 2, HOST)
    sleep(1)
    assert client.latest("model", ARBITER) == ("2", "next")


@pytest.mark.parametrize("wait", [("gather", "update", 1, HOST), ("latest", "update", HOST)])
def test_without_resume_latest_waits_for_the_next_unless_the_sender_waits_too(job, wait):
    play_two_rounds(arbiter := job.connect(ARBITER), job.connect(HOST), KIB)
    job.kill(HOST)
    waiting = in_background(job.connect(HOST).latest, "model", ARBITER)
    sleep(300)
    assert not waiting.done()
    in_background(getattr(arbiter, wait[0]), *wait[1:])
    with pytest.raises(DuplicateTransferError, match="resume=True"):
        waiting.result()


def test_latest_raises_if_the_newest_value_was_refused(job):
    arbiter, client = job.connect(ARBITER), job.connect(HOST, staging={"limit": MIB})
    play_two_rounds(arbiter, client, KIB)
    arbiter.remote(noise(MIB + KIB), "model", 2, HOST, supersede=True)
    with pytest.raises(LimitError, match="needs at least"):
        client.latest("model", ARBITER)
    arbiter.remote("smaller", "model", 2, HOST, supersede=True)
    assert client.latest("model", ARBITER) == ("2", "smaller")


def test_latest_gives_an_older_value_if_the_one_that_superseded_the_next_never_comes(job):
    arbiter, client = job.connect(ARBITER), job.connect(HOST, staging={"limit": 6 * MIB})
    arbiter.remote("first", "model", 1, HOST, supersede=True)
    arbiter.flush()
    with job.not_reading(HOST, [Lane.DATA]):
        arbiter.remote(noise(4 * MIB), "model", 2, HOST, supersede=True)
        arbiter.remote(noise(8 * MIB), "model", 3, HOST, supersede=True)
    sleep(1)
    assert client.latest("model", ARBITER) == ("1", "first")


def lose_an_update_halfway(job):
    """Returns the arbiter, and the client's next process."""
    arbiter, client = job.connect(ARBITER), job.connect(HOST)
    job.line(HOST).upload = 2 * MIB
    client.remote(noise(12 * MIB), "update", 0, ARBITER)
    wait_until(lambda: job.staged_bytes(ARBITER, "in") > 2 * MIB, "some of it")
    job.replace(HOST)
    return arbiter, job.connect(HOST)


def test_the_room_of_a_value_comes_back_once_its_sender_has_lost_it(job):
    arbiter, client = lose_an_update_halfway(job)
    client.remote("new", "update", 1, ARBITER)
    assert arbiter.latest("update", HOST) == ("1", "new")
    wait_until(lambda: not job.files(ARBITER, "in"), "its room")
    client.close()
    assert list(arbiter.incoming(HOST)) == []


@pytest.mark.parametrize("theirs", ["get", "latest", "incoming"])
@pytest.mark.parametrize("ours", [("get", "update", 0, HOST), ("latest", "update", HOST)])
def test_a_wait_for_what_its_sender_lost_halfway_raises_once_that_waits_too(job, ours, theirs):
    arbiter, client = lose_an_update_halfway(job)
    waiting = in_background(getattr(arbiter, ours[0]), *ours[1:])
    sleep(300)
    assert not waiting.done()
    waits = {"get": (client.get, "model", 1, ARBITER), "latest": (client.latest, "model", ARBITER)}
    in_background(*waits.get(theirs) or (next, client.incoming(ARBITER)))
    with pytest.raises(CorruptDataError, match="has lost its value with tag '0' halfway"):
        waiting.result()


@pytest.mark.parametrize("tag", [0, 1])
def test_a_value_that_was_lost_halfway_is_made_up_for_by_the_next(job, tag):
    arbiter, client = lose_an_update_halfway(job)
    wait_until(lambda: not job.files(ARBITER, "in"), "its room")
    client.remote("new", "update", tag, ARBITER)
    in_background(client.get, "model", 1, ARBITER)
    assert arbiter.latest("update", HOST) == (str(tag), "new")
    with pytest.raises(TransferTimeoutError):
        arbiter.latest("update", HOST, timeout=300)


def test_nobody_is_asked_what_was_lost_unless_one_has_restarted(job):
    arbiter, client = job.connect(ARBITER), job.connect(HOST)
    play_two_rounds(arbiter, client, KIB)
    with pytest.raises(TransferTimeoutError):
        client.latest("model", ARBITER, timeout=100)
    assert Inquiry not in job.tap.kinds


@pytest.mark.parametrize(("resume", "stays"), [(False, False), (True, True)])
def test_the_sender_keeps_one_model_until_its_job_is_over(job, resume, stays):
    play_two_rounds(arbiter := job.connect(ARBITER, resume=resume), job.connect(HOST), 3 * MIB)
    assert 3 * MIB < job.staged_bytes(ARBITER, "out") < 4 * MIB
    arbiter.close()
    assert bool(job.staged_bytes(ARBITER, "out")) == stays


@pytest.mark.parametrize("ending", ["kill", "abort", "close"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_goodbye_holds_across_our_restart(job, ending, resume):
    job.shared |= {"resume": resume, "timeouts": {"join": 600, "peer": 5}}
    server = job.connect(ARBITER)
    with job.connect(HOST) as client:
        client.remote("question", "request", 0, ARBITER)
    sleep(1)
    {"kill": lambda: job.kill(ARBITER), "abort": lambda: server.abort("stopped"), "close": server.close}[ending]()
    server = job.connect(ARBITER)
    assert [each[3] for each in server.incoming(HOST, timeout=10)] == ["question"]
    is_new_job = ending == "close" and not resume
    with pytest.raises(PeerLostError, match="has not come back" if is_new_job else "closed its connection"):
        server.get("request", 1, HOST, timeout=None if is_new_job else 30)


def test_after_our_restart_the_error_still_says_that_a_peer_aborted(job):
    server = job.connect(ARBITER)
    job.connect(HOST).abort("it failed")
    with pytest.raises(PeerAbortedError):
        server.get("request", 0, HOST)
    sleep(2)
    job.kill(ARBITER)
    with pytest.raises(PeerLostError, match="aborted earlier, and has not come back"):
        job.connect(ARBITER).get("request", 0, HOST)


def test_a_server_that_has_served_all_its_clients_waits_for_them_when_it_is_run_again(job):
    for run in range(2):
        server = job.connect(ARBITER)
        serving = in_background(list, server.incoming(HOST))
        sleep(30)
        with job.connect(HOST) as client:
            client.remote("question", "request", run, ARBITER)
        assert len(serving.result()) == 1
        server.close()


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_refusal_holds_across_our_restart_until_it_is_made_up_for(job, is_repeated):
    arbiter, client = job.connect(ARBITER), job.connect(HOST, staging={"limit": 64 * KIB})
    with job.not_reading(HOST):
        arbiter.remote(noise(MIB), "model", 0, HOST)
    with pytest.raises(LimitError):
        client.get("model", 0, ARBITER)
    job.kill(ARBITER)
    arbiter = job.connect(ARBITER)
    if is_repeated:
        arbiter.remote("smaller", "model", 0, HOST)
    else:
        with pytest.raises(LimitError, match="needs at least"):
            arbiter.flush()
    arbiter.close()
    job.connect(ARBITER).flush()


@pytest.mark.parametrize("wait", ["get", "incoming"])
def test_a_client_is_told_that_a_replaced_server_has_lost_its_request(job, wait):
    job.connect(ARBITER)
    (client := job.connect(HOST)).remote("question", "request", 0, ARBITER)
    client.flush()
    job.replace(ARBITER)
    serving = in_background(next, job.connect(ARBITER).incoming(HOST))
    with pytest.raises(CorruptDataError, match="has lost our 'request', tag '0'"):
        client.get("answer", 0, ARBITER) if wait == "get" else next(client.incoming(ARBITER))
    client.remote("question", "request", 1, ARBITER)
    assert serving.result()[1:] == ("request", "1", "question")


def test_a_resumed_incoming_gets_an_expired_model_again(job):
    job.shared |= {"resume": True, "staging": {"keep_for": 2}}
    play_two_rounds(job.connect(ARBITER), job.connect(HOST), KIB)
    job.kill(HOST)
    sleep(5)
    assert next(job.connect(HOST).incoming(ARBITER, timeout=5))[1:3] == ("model", "1")


def test_without_resume_latest_outwaits_a_gather_that_has_a_timeout(job):
    play_two_rounds(arbiter := job.connect(ARBITER), job.connect(HOST), KIB)
    job.kill(HOST)
    waiting = in_background(job.connect(HOST).latest, "model", ARBITER)
    assert arbiter.gather("update", 1, HOST, at_least=0, timeout=300) == {}
    arbiter.remote("next", "model", 2, HOST, supersede=True)
    assert waiting.result() == ("2", "next")


def test_a_new_job_gives_clients_that_had_closed_time_to_come_again(job):
    for run in range(2):
        serving = in_background(next, (server := job.connect(ARBITER)).incoming(HOST))
        sleep(20)
        with job.connect(HOST) as client:
            client.remote("question", "request", run, ARBITER)
        assert serving.result()[2] == str(run)
        sleep(1)
        server.close()


def inject(job, frames):
    """From the client to the arbiter. Returns the message's size."""
    wrap = job.tap.envelopes_of(HOST, b"another process.").wrap
    job.inject(ARBITER, message := wrap(as_party(ARBITER), list(map(encode_frame, frames))))
    return len(message)


def test_a_peer_cannot_make_much_work_of_few_questions(job):
    arbiter, _ = job.connect(ARBITER), job.connect(HOST)
    for number in range(20):
        arbiter.remote("weights", f"layer {number}", 0, HOST, supersede=True)
    arbiter.flush()
    attempt = next(row.sent.header.attempt for row in job.rows(ARBITER) if isinstance(row, Standing))
    for _ in range(100):
        inject(job, [Inquiry(None, None, False), Again(attempt)])
        sleep(0.4)
    assert job.tap.kinds.count(Delivered) < 100 + 20 * 10
    assert sum(each.kind == "send" for each in verify(job.log_of(ARBITER)).entries) < 20 + 10


def test_an_answer_to_no_question_is_ignored(job):
    job.connect(ARBITER)
    headers = [Header(number.to_bytes(16), f"name {number}", "0", Dtype.OBJECT) for number in range(2000)]
    size = inject(job, [Delivered(each, False, Inquiry(each.name, "0", True)) for each in headers])
    sleep(2)
    assert sum(len(inode.content) for inode in job.volumes[ARBITER].files.values()) < size


def test_latest_knows_of_the_newest_failure_though_an_older_one_comes_after_it(job):
    server = job.connect(ARBITER)
    (client := job.connect(HOST)).remote("first", "update", 0, ARBITER)
    assert server.latest("update", HOST)[0] == "0"
    cancels = [
        Cancel(bytes([tag] * 16), 1, "update", str(tag), "lost", 0, serial) for tag, serial in ((2, 1 << 62), (1, 0))
    ]
    for cancel in cancels:
        inject(job, [cancel])
    with pytest.raises(PeerAbortedError, match="tag '2'"):
        server.latest("update", client.party)
