"""A long wait says what its peer waits for from us, and only while that is so."""

from contextlib import suppress

import pytest

from federation import TransferTimeoutError
from federation.party import as_party
from federation.wire.frames import Need, Receipt, Small, Want, Wanting, encode_frame
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.protocol.pair import in_background, sleep
from tests.taps import dropping

WAITS = "waits for ('model', '4') from us"
WITHOUT_RECEIPTS = dropping(lambda message: Receipt in message.kinds)


@pytest.fixture
def pair(job):
    def connect(**settings):
        job.wait_until_answered(guest := job.connect(GUEST, **settings), host := job.connect(HOST, **settings))
        return guest, host

    return connect


def timeout_of(fed, parties=HOST, seconds=3):
    with pytest.raises(TransferTimeoutError) as caught:
        fed.get("update", 3, parties, timeout=seconds)
    return str(caught.value)


def wantings(job):
    return [(each.receiver, frame) for each in job.tap.sent for frame in each.frames if isinstance(frame, Wanting)]


def test_two_parties_that_wait_for_each_other_both_say_so(job, pair, caplog):
    guest, host = pair(timeouts={"peer": 120})
    guest.remote(None, "model", 3, HOST)
    host.get("model", 3, GUEST)
    in_background(host.get, "model", 4, GUEST)
    in_background(guest.get, "update", 3, HOST)
    sleep(32)
    assert (
        f"30 s so far, waiting for a value; {HOST} is online, {WAITS}, was last sent ('model', '3') "
        f"[peer {HOST}, name 'update', tag '3']"
    ) in caplog.text
    assert f"{GUEST} is online, waits for ('update', '3') from us" in caplog.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fed: fed.gather("model", 4, GUEST), "('model', '4')"),
        (lambda fed: list(fed.as_completed("model", 4, GUEST)), "('model', '4')"),
        (lambda fed: fed.latest("model", GUEST), "('model', any tag)"),
        (lambda fed: next(fed.incoming()), "any value"),
        (lambda fed: fed.barrier(1), "('fedbus.barrier', '1')"),
        (lambda fed: fed.contribute(1.0, "loss", 7, GUEST), "('loss', '7', a request in a sum)"),
        (lambda fed: fed.aggregate("loss", "a#b", GUEST, masked=False), "('loss', 'a#b', a reply in step 1 of a sum)"),
    ],
)
def test_a_short_timeout_names_each_kind_of_wait_for_a_value(job, pair, call, words):
    guest, host = pair(timeouts={"peer": 120})
    in_background(call, host)
    assert f"{HOST} is online, waits for {words} from us" in timeout_of(guest, seconds=1)


@pytest.mark.parametrize(("size", "words"), [(100, "receipts"), (3 * MIB, "room in its window")])
def test_a_blocked_sender_is_named_without_what_it_sends(job, pair, size, words):
    guest, host = pair(window="2MiB", staging={"backlog": 0})
    job.tap.alter = WITHOUT_RECEIPTS
    in_background(lambda: (host.remote(noise(size), "private", 0, GUEST), host.flush()))
    assert f"{HOST} is online, waits for {words} from us" in timeout_of(guest)
    assert {(want.name, want.tag) for to, each in wantings(job) for want in each.wants if to == GUEST} == {(None, None)}


def test_a_flush_says_it_too(job, pair):
    guest, host = pair()
    job.tap.alter = WITHOUT_RECEIPTS
    in_background(host.get, "model", 4, GUEST)
    guest.remote(None, "model", 3, HOST)
    with pytest.raises(TransferTimeoutError) as caught:
        guest.flush(3)
    assert f"waiting for a receipt; {HOST} is online, {WAITS}, was last sent ('model', '3')" in str(caught.value)


@pytest.mark.parametrize("end", ["gives up", "gives up unheard", "is answered", "dies", "restarts", "closes"])
def test_nothing_is_said_of_a_wait_that_is_over(job, pair, end):
    def wait():
        with suppress(TransferTimeoutError):
            host.get("model", 4, GUEST, timeout=5 if end.startswith("gives up") else None)

    guest, host = pair(timeouts={"peer": 120})
    job.start_in(HOST, wait) if end in ("dies", "restarts") else in_background(wait)
    assert WAITS in timeout_of(guest)
    if end == "gives up unheard":
        job.tap.alter = dropping(lambda message: message.kinds == [Wanting])
    elif end == "is answered":
        guest.remote(None, "model", 4, HOST)
    elif end in ("dies", "restarts"):
        job.kill(HOST)
    elif end == "closes":
        host.close()
    if end == "restarts":
        job.connect(HOST)
    sleep(3.1 if end.startswith("gives up") else 1.1)  # A wait is taken back within a tick.
    # Only a loss and a death take a question to find. A wait as short as the other asks none.
    assert "waits for" not in timeout_of(guest, seconds=2 if end in ("dies", "gives up unheard") else 0)


def test_it_is_known_without_asking_and_forgotten_when_the_peer_is_silent(job, pair):
    guest, host = pair(timeouts={"peer": 120})
    job.start_in(HOST, lambda: host.get("model", 4, GUEST))
    for number in range(12):  # A peer that keeps hearing from us sends no ping.
        guest.remote(None, "news", number, HOST)
        sleep(3)
    assert WAITS in timeout_of(guest, seconds=0)
    job.kill(HOST)
    sleep(15)
    assert "waits for" not in timeout_of(guest, seconds=0)


def test_a_peer_learns_only_what_is_awaited_from_itself(three):
    three.wait_until_answered(*(feds := [three.connect(each) for each in (GUEST, HOST, HOST2)]))
    in_background(feds[1].get, "for the other", 0, HOST2)
    in_background(feds[1].get, "model", 4, GUEST)
    sleep(25)
    assert {(to, want.name) for to, each in wantings(three) for want in each.wants} == {
        (GUEST, "model"),
        (HOST2, "for the other"),
    }


def test_a_peers_words_stay_one_short_line(job, pair):
    guest, host = pair()
    for number in range(50):
        in_background(host.get, "\x1b[2J\n" * 100, f"{number}\n", GUEST)
    text = timeout_of(guest)
    assert text.count("\\x1b[2J") > 3
    assert text.isprintable()
    assert len(text) < 600
    ours, theirs = (
        next(each.opened.incarnation for each in job.tap.sent if each.opened.sender == as_party(party))
        for party in (GUEST, HOST)
    )
    forged, envelopes = Wanting(ours, [Want(Need.VALUE, "a", "b", "\x1b[2J\nc")]), job.tap.envelopes_of(HOST, theirs)
    for _ in job.tap.sent[:]:  # Its counter must get past the real one's.
        message = envelopes.wrap(as_party(GUEST), [encode_frame(forged)])
    job.inject(GUEST, message)
    sleep(0.1)
    assert "waits for ('a', 'b',  [2J c) from us" in timeout_of(guest, seconds=0)


def test_many_peers_take_one_short_line(job):
    clients = [f"client:{number}" for number in range(12)]
    job.shared["parties"] = [GUEST, *clients]
    guest = job.connect(GUEST)
    for client in clients[:-1]:
        in_background(job.connect(client).get, "model", 4, GUEST)
    assert timeout_of(guest, clients) == (
        "timed out after 3.0 s, waiting for a value; each of client:0, client:1, client:2 and 8 more is online, "
        f"{WAITS}; client:11 is not answering [peer client:0, name 'update', tag '3']"
    )


def test_healthy_rounds_of_some_seconds_cost_no_message_more(job, pair):
    def serve():
        for number in range(10):
            host.get("model", number, GUEST, timeout=60)
            sleep(3)
            host.remote(None, "update", number, GUEST)

    guest, host = pair(timeouts={"peer": 120})
    in_background(serve)
    for number in range(10):
        guest.remote(None, "model", number, HOST)
        guest.get("update", number, HOST, timeout=60)
    assert wantings(job) == []


def test_the_end_of_a_long_wait_rides_with_the_answer(job, pair):
    def serve():
        host.get("model", 0, GUEST)
        host.remote(None, "update", 0, GUEST)

    guest, host = pair(timeouts={"peer": 120})
    in_background(serve)
    sleep(15)
    before = len(job.tap.sent)
    guest.remote(None, "model", 0, HOST)
    guest.get("update", 0, HOST)
    sleep(2)
    (taking_back,) = [message for message in job.tap.sent[before:] if Wanting in message.kinds]
    assert Small in taking_back.kinds


def test_a_sum_is_shown_by_its_callers_name_and_tag(job, pair, caplog):
    guest, host = pair()
    in_background(host.contribute, 1.0, "loss", 7, GUEST, masked=False)
    assert "has sent, unfetched: ('loss', '7', a reply in step 1 of a sum)" in timeout_of(guest)
    sleep(32)
    assert f"[peer {GUEST}, name 'loss', tag '7', a request in a sum]" in caplog.text
    assert "fedbus.sum" not in caplog.text


@pytest.mark.parametrize("name", ["fedbus.sum", "fedbus.sum " + "[" * 3000, 'fedbus.sum ["a", 1]', "fedbus.summary"])
def test_a_name_that_only_looks_like_a_sums_is_shown_as_it_is(name):
    assert f"name {name!r:.300}, tag '#1.2']" in str(TransferTimeoutError("late", None, name, "#1.2"))
