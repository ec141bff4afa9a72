"""The broker or the network fails, and the value arrives all the same."""

import time
from functools import partial

import pytest

from federation import Table, TransferTimeoutError
from federation.wire.frames import Query
from tests.deployments import NETWORKED, REPLICATED, SHARED, on
from tests.faults import ROWS, assert_survives, checksums, paused, receive_rows, rows, send_rows
from tests.jobs import ARBITER, GUEST, HOST, KIB, MIB, in_background, noise
from tests.taps import Tap
from tests.testbed.proxy import Proxy
from tests.testbed.servers import wait_until


@pytest.mark.parametrize(
    ("deployment", "wiped"),
    [(name, False) for name in NETWORKED] + [(name, True) for name in SHARED + REPLICATED],
    indirect=["deployment"],
)
def test_the_broker_is_killed_and_comes_back(job, wiped):
    def restart():
        server = job.deployment.private_servers()[-1]
        server.kill()
        if wiped:
            server.wipe()
        server.start()

    job.allow_for_a_broker_start()
    assert_survives(job, restart)


@on("local", "rabbitmq")  # Pulsar stores every message.
def test_what_was_sent_to_a_peer_that_seemed_online_outlasts_the_sender_and_the_broker(job):
    job.shared["parties"] = [GUEST, HOST, ARBITER]
    [server], host = job.deployment.private_servers(), job.spawn(receive_rows, HOST)
    guest, arbiter = job.connect(GUEST, timeouts={"peer": 4}), job.connect(ARBITER)
    for fed in guest, arbiter:
        fed.remote(None, "greeting", 0, HOST)
        fed.flush()
    for party in GUEST, ARBITER:
        job.wait_until_online(party, HOST)
    host.kill()
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    arbiter.remote("last words", "value", 0, HOST)
    guest.close()
    arbiter.abort("it is late")
    server.kill()
    server.start()
    large, small = job.connect(HOST).get("value", 0, [GUEST, ARBITER])
    assert (large == noise(3 * MIB)).all()
    assert small == "last words"


@on(*NETWORKED)
@pytest.mark.parametrize("fault", [Proxy.reset, Proxy.black_hole])
def test_connections_are_cut(job, proxy_to, fault):
    proxy = proxy_to(job.deployment.url)
    settings = {"broker": {"url": proxy.url}, "timeouts": {"broker": job.deployment.time_to_notice_silence}}
    assert_survives(job, partial(fault, proxy), guest=settings, host=settings)


@on(*REPLICATED)
def test_a_link_between_brokers_goes_down_and_returns(job, proxy_to):
    proxy = proxy_to(job.deployment.sites["10000"].route)
    guest, host = job.connect(GUEST, broker={"routes": {"10000": proxy.url}}), job.connect(HOST)

    def cut():
        wait_until(lambda: any(each.name and each.bytes for each in job.status(HOST).receiving), "the first rows")
        proxy.go_down()

    guest.remote(Table.from_pairs(rows(halfway=cut)), "rows", 0, HOST)
    with pytest.raises(TransferTimeoutError, match="is sending"):
        host.get("rows", 0, GUEST, timeout=1)
    proxy.come_back()
    assert receive_rows(host) == checksums(rows())


@on(*SHARED)
@pytest.mark.parametrize("action", ["purge", "delete"])
def test_a_queue_is_emptied_or_deleted_under_a_waiting_get(job, action):
    job.shared["max_message_size"] = "16KiB"  # More messages than a paused reader has been handed.
    assert_survives(job, partial(getattr(job.deployment.private_servers()[0], action), job.session))


def announce_and_receive(fed):
    fed.remote(None, "ready", 0, GUEST)
    fed.flush()
    return receive_rows(fed)


def test_a_paused_reader_is_sent_one_window_and_no_more(job, monkeypatch):
    """A query that the broker let overtake the slices would have them sent twice."""
    window = ROWS * MIB // 10
    tap, guest = Tap(job).install(monkeypatch.setattr), job.connect(GUEST, window=window, max_message_size="128KiB")
    receiver = job.spawn(announce_and_receive, HOST)
    guest.get("ready", 0, HOST)
    job.wait_until_online(GUEST, HOST)
    with paused(receiver):
        sending = in_background(send_rows, guest)
        wait_until(lambda: sum(tap.sizes) > window - 256 * KIB, "a full window")
        queries_before = tap.kinds.count(Query)
        wait_until(lambda: tap.kinds.count(Query) > queries_before, "the sender to ask after its slices")
        assert not sending.done()
        assert sum(tap.sizes) <= window
    assert receiver.result() == checksums(rows())
    sending.result(60)
    assert sum(tap.sizes) < 1.01 * ROWS * MIB


def why_flush_times_out(fed):
    with pytest.raises(TransferTimeoutError) as caught:
        fed.flush(timeout=0.2)
    return str(caught.value)


@on("rabbitmq")
def test_a_memory_alarm_comes_and_clears(job):
    [node], guest, host = job.deployment.private_servers(), job.connect(GUEST), job.connect(HOST)
    node.control("set_vm_memory_high_watermark", "absolute", "1MB")
    try:
        guest.remote(Table.from_pairs(rows()), "rows", 0, HOST)
        wait_until(lambda: "the broker blocks publishers: low on memory" in why_flush_times_out(guest), "the alarm")
    finally:
        node.control("set_vm_memory_high_watermark", "0.6")
    assert receive_rows(host) == checksums(rows())


@on(*NETWORKED)
def test_a_slow_transfer_that_makes_progress_is_never_declared_lost(job, proxy_to):
    job.shared |= {"max_message_size": "64KiB", "timeouts": {"peer": 2, "join": 60, "broker": 60}}
    slow = {"url": proxy_to(job.deployment.url, 500 * KIB).url}
    guest, host, began = job.connect(GUEST, window="1MiB"), job.connect(HOST, broker=slow), time.monotonic()
    sending = in_background(lambda: (guest.remote(noise(3 * MIB), "slow", 0, HOST), guest.flush()))
    assert (host.get("slow", 0, GUEST)[0] == noise(3 * MIB)).all()
    sending.result(60)
    assert time.monotonic() - began > 4, "the transfer must outlast the timeout for this test to mean anything"


@on(*NETWORKED)
def test_closing_hands_over_again_what_a_failed_connection_lost(job, proxy_to, monkeypatch):
    proxy = proxy_to(job.deployment.url)
    tap = Tap(job).install(monkeypatch.setattr)
    guest = job.connect(GUEST, broker={"url": proxy.url})
    proxy.black_hole()
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    wait_until(lambda: tap.sent, "the publisher to publish into the void")
    proxy.reset()
    guest.close()
    assert (job.connect(HOST).get("value", 0, GUEST)[0] == noise(3 * MIB)).all()
