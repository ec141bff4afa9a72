"""What a stranger or one party can cost."""

import random
import socket
import threading
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from federation.relay import server
from federation.relay.intake import Intake
from federation.relay.logins import MOST_LOGINS
from federation.relay.request import BadRequestError, Request
from federation.relay.server import Crowd, Server
from federation.relay.spool import Spool
from federation.wire.frames import Lane
from mq_backends import BackendError, RefusedError
from mq_backends.https.connection import Connection
from mq_backends.https.protocol import MAX_MESSAGE_BYTES, MOST_PIECES, UPLOAD_HEAD
from tests.backends.test_conformance import read, send
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.relay.helpers import ask_raw, metrics, open_raw, page, topic_of
from tests.testbed.servers import wait_until

POST = b"POST /login HTTP/1.1\r\nHost: relay\r\n"
BAD_REQUESTS = {
    "not HTTP": (b"AMQP\x00\x00\x09\x01\r\n\r\n", 400),
    "a long head": (b"GET /health HTTP/1.1\r\n" + b"A: b\r\n" * 3000, 431),
    "a large login, before any of it is sent": (POST + b"Content-Length: 40000\r\n\r\n", 413),
    "a large login in chunks": (POST + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n" + bytes(0xFFFF), 413),
    "an endless trailer": (POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"b" * 70_000, 413),
    "a length of many digits": (POST + b"Content-Length: " + b"0" * 5000 + b"\r\n\r\n", 400),
    "two lengths": (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
    "no login": (POST + b"Content-Length: 3\r\n\r\n\x91\x91\x91", 400),
    "a deep login": (POST + b"Content-Length: 30003\r\n\r\n\x81\xa1a" + b"\x91" * 30000, 400),
    "an upload with no proof": (b"POST /publish?offset=0 HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n", 403),
    "a proof that is no text": (b"POST /report HTTP/1.1\r\nFedbus-Proof: \xff.\xb2.\xff\r\n\r\n", 503),
    "a WebSocket": (b"GET /health HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", 400),
    "a tunnel": (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
    "another page": (b"GET /../metrics.token HTTP/1.1\r\n\r\n", 404),
}


def test_bad_requests_are_refused_and_leave_no_line_in_the_log(start_relay):
    node = start_relay()
    before = node.log()
    statuses = {name: ask_raw(node, request)[0] for name, (request, _) in BAD_REQUESTS.items()}
    assert statuses == {name: status for name, (_, status) in BAD_REQUESTS.items()}
    assert page(node, "/health") == (200, b"ok\n")
    assert node.log() == before


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_strangers_time_is_limited_whatever_it_sends(monkeypatch, is_busy):
    monkeypatch.setattr(server, "STRANGER_SECONDS", 0.2)
    listener, stopped = Server("127.0.0.1", 0, None), threading.Event()

    def serve(caller, request):
        caller.wait_for_turn()
        request.answer()

    (thread := threading.Thread(target=listener.run, args=(serve, stopped.is_set))).start()
    try:
        with socket.create_connection(("127.0.0.1", listener.port), 60) as stranger, suppress(ConnectionError):
            while True:
                stranger.sendall(b"GET / HTTP/1.1\r\n" + b"\r\n" * is_busy)
                if not stranger.recv(1000):
                    break
        wait_until(lambda: len(listener.strangers) == 0, "its place to be free")
    finally:
        stopped.set()
        thread.join()
        listener.close()


def test_a_full_crowd_gives_up_the_oldest_of_its_largest_group():
    class Caller(SimpleNamespace):
        __hash__, __eq__ = object.__hash__, object.__eq__

    crowd, cut = Crowd(4), []
    for name in "hospital 1", "flood 1", "flood 2", "flood 3", "flood 4", "bank 1", "flood 5":
        crowd.add(Caller(cut=partial(cut.append, name)), name.split()[0])
    assert (len(crowd), cut) == (4, ["flood 1", "flood 2", "flood 3"])


def test_parties_get_in_and_go_on_while_strangers_fill_the_relay(job_at, start_relay):
    job = job_at(start_relay())
    guest = job.connect(GUEST)
    with ExitStack() as stack:
        for _ in range(server.MOST_STRANGERS + 50):
            stack.enter_context(socket.create_connection(("127.0.0.1", job.node.port)))
        guest.remote("through", "value", 0, HOST)
        assert job.connect(HOST).get("value", 0, GUEST) == ["through"]
        assert metrics(job.node)["strangers"] <= server.MOST_STRANGERS


def test_a_party_that_is_stuck_reading_and_uploading_holds_up_no_other(job_at, start_relay):
    job, stuck = job_at(start_relay()), threading.Event()
    job.shared["parties"] = [GUEST, HOST, HOST2]
    (slow := job.log_in(HOST2)).subscribe(topic := topic_of(job, HOST2, Lane.DATA), lambda message: stuck.wait())
    send(job.log_in(GUEST), topic, *[bytes(MIB)] * 30)
    with ExitStack() as stack:
        stack.callback(stuck.set)
        for number in range(1000, 1040):  # More than the relay holds in memory.
            proof = slow._address.secret.proof(number, target := f"publish?offset={number}")
            head = f"POST /{target} HTTP/1.1\r\nFedbus-Proof: {proof}\r\nContent-Length: 1000000\r\n\r\n"
            stack.enter_context(open_raw(job.node)).sendall(head.encode() + b"a beginning")
        guest, host = job.connect(GUEST), job.connect(HOST)
        guest.remote(noise(8 * MIB), "value", 0, HOST)
        assert (host.get("value", 0, GUEST)[0] == noise(8 * MIB)).all()


def test_a_party_has_a_limit_on_its_logins_and_its_requests(job_at, start_relay):
    job = job_at(start_relay(tls=False))
    config = job.config(GUEST)
    job.config = lambda party: config if party == GUEST else type(job).config(job, party)
    first, second, *_ = [job.log_in(GUEST) for _ in range(MOST_LOGINS)]
    with pytest.raises(BackendError, match="256 logins"):
        job.log_in(GUEST)
    assert job.log_in(HOST)
    first.close()
    assert job.log_in(GUEST)
    with pytest.raises(RefusedError, match="may hold 1,000,000 bytes at most"):
        Connection(second._address).ask("publish?offset=0", [bytes(1_000_001)], seconds=60)


@pytest.mark.parametrize("memory", [0, MIB])
@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("size", [0, 10, 70_000, 70_001])
def test_a_body_is_the_same_however_a_proxy_frames_it_and_wherever_it_is_held(tmp_path, memory, is_chunked, size):
    body = random.Random(0).randbytes(size)
    chunks = [body[start : start + 999] for start in range(0, size, 999)]
    chunked = b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(
        b"%x\r\n%s\r\n" % (len(each), each) for each in [*chunks, b""]
    )
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(BadRequestError, match="70,000 bytes") if size > 70_000 else nullcontext():
        theirs.sendall(POST + (chunked if is_chunked else b"Content-Length: %d\r\n\r\n%s" % (size, body)))
        (request := Request(ours)).read_head()
        (held := Spool(tmp_path, memory).hold("a:1", request.open_body(70_000))).fill(request.read_into)
        assert (b"".join(held.parts()), held.size, request.is_whole) == (body, size, True)


def stream_of(messages):
    return b"".join(UPLOAD_HEAD.pack(keep, len(names), len(body)) + names + body for names, body, keep in messages)


def open_intake(spool, stored):
    def store(names, message, keep):
        with message.whole() as content:
            stored.append((" ".join(names).encode(), content, keep))

    intake = Intake(partial(spool.hold, "a:1"), store, lambda: None)

    def add(offset, content):
        (piece := spool.hold("a:1", len(content))).write(content)
        return intake.add(offset, piece)

    return intake, add


MESSAGES = st.tuples(st.sampled_from([b"a", b"a bb ccc"]), st.binary(max_size=60), st.booleans())


@given(st.lists(MESSAGES, min_size=1, max_size=8), st.integers(), st.sampled_from([0, 50, 10_000]))
def test_pieces_in_any_order_and_repeated_give_each_message_once(tmp_path_factory, messages, seed, memory):
    stream, chance, stored = stream_of(messages), random.Random(seed), []
    cuts = sorted({0, len(stream), *chance.choices(range(len(stream)), k=chance.randrange(12))})
    pieces = [(start, stream[start:end]) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    intake, add = open_intake(spool := Spool(tmp_path_factory.getbasetemp(), memory), stored)
    for piece in chance.sample(pieces * 2, 2 * len(pieces)):
        confirmed = add(*piece)
        assert stored == [
            each for count, each in enumerate(messages, 1) if len(stream_of(messages[:count])) <= confirmed
        ]
    assert (confirmed, stored) == (len(stream), messages)
    intake.close()
    assert (spool._free, +spool._held) == (memory, {})


def test_a_stream_past_a_limit_is_refused_and_frees_what_it_held(tmp_path):
    spool = Spool(tmp_path, 1000)
    _, add = open_intake(spool, [])
    for offset in range(1, MOST_PIECES + 1):
        assert add(100 * offset, b"early") == 0
    with pytest.raises(RefusedError, match="at most 32 pieces"):
        add(9999, b"one more")
    _, add = open_intake(spool, [])
    for offset in 0, UPLOAD_HEAD.size:  # The piece behind it gets the same reason.
        with pytest.raises(RefusedError, match="at most 4,194,304 bytes"):
            add(offset, UPLOAD_HEAD.pack(False, 1, MAX_MESSAGE_BYTES + 1))
    assert (spool._free, +spool._held) == (1000, {})


def test_one_partys_unfinished_uploads_are_limited_across_its_logins(tmp_path):
    spool = Spool(tmp_path)
    first, *_ = [spool.hold("a:1", 1) for _ in range(1024)]
    with pytest.raises(BackendError, match="too many unfinished uploads"):
        spool.hold("a:1", 1)
    assert spool.hold("b:2", 1)
    first.close()
    assert spool.hold("a:1", 1)


def test_a_killed_reader_behind_a_proxy_that_hides_it_makes_way_for_the_next(job_at, relay_behind_buffers, monkeypatch):
    job = job_at(relay_behind_buffers.node)
    job.deployment, in_handler = relay_behind_buffers, threading.Event()
    (first := job.log_in(GUEST)).subscribe(topic := topic_of(job, GUEST), lambda _: in_handler.set() or False)
    send(job.log_in(HOST), topic, b"declined")
    assert in_handler.wait(60)
    first._fail(BackendError("it says nothing more"))
    assert read(job.log_in(GUEST), topic)() == b"declined"
