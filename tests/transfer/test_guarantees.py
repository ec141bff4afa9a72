"""Cases in which a call once hung, went unaudited, or took for delivered what was not."""

import itertools
import signal
import threading
from contextlib import suppress

import numpy as np
import pytest

from federation import BrokerError, DuplicateTransferError, FederationError, LimitError, PeerAbortedError, Table
from federation.codec import layout
from federation.protocol import arrival
from federation.runtime.link import Link
from federation.wire.frames import Header, Slice
from testbed.servers import wait_until
from tests.audit.test_audit_log import entries_of
from tests.deployments import SHARED, on
from tests.faults import Failing, Tap, publisher_held_back, rows, start_halfway
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, in_background, noise, peer_of


def records(job, party, kind):
    return [entry for entry in entries_of(job, party) if entry.kind == kind]


@on("local")
def test_both_logs_show_what_moved_of_a_table_whose_source_raised(job):
    def fail():
        wait_until(lambda: job.staged_bytes(HOST, "in") > 9 * MIB, "the first rows")
        raise KeyError

    guest, host = job.connect(GUEST), job.connect(HOST)
    with pytest.raises(KeyError):
        guest.remote(Table.from_pairs(rows(halfway=fail)), "rows", 0, HOST)
    with pytest.raises(PeerAbortedError):
        host.get("rows", 0, GUEST)
    [left], [arrived] = (records(job, party, "incomplete") for party in (GUEST, HOST))
    assert (left.name, left.sender, left.attempt) == ("rows", GUEST, arrived.attempt)
    assert 9 * MIB < arrived.size <= left.size <= 12 * MIB
    assert left.reason == arrived.reason == "its source raised KeyError"


@on("local")
def test_both_logs_show_a_transfer_whose_parties_were_killed_halfway(job):
    for player in start_halfway(job)[:2]:
        player.kill()
    assert [[entry.name for entry in records(job, party, "begin")] for party in (GUEST, HOST)] == [["rows"]] * 2
    for party in HOST, GUEST:
        job.connect(party).close()
        assert "process" in records(job, party, "incomplete")[0].reason


@on(*SHARED)
def test_a_get_for_a_value_that_is_stuck_at_its_sender_behind_our_full_staging_is_a_limit_error(job):
    values = {"a": noise(8 * MIB), "b": noise(8 * MIB, 1), "c": noise(8)}
    guest, host = job.connect(GUEST, window="4MiB"), job.connect(HOST, staging={"limit": "10MiB"}, timeouts={"peer": 3})
    sending = in_background(lambda: [guest.remote(value, name, 0, HOST) for name, value in values.items()])
    with pytest.raises(LimitError, match="fetch those first"):
        host.get("c", 0, GUEST, timeout=60)
    assert all(np.array_equal(host.get(name, 0, GUEST)[0], value) for name, value in values.items())
    sending.result(60)


@on("local")
def test_a_get_goes_on_waiting_for_a_sender_that_our_full_staging_does_not_block(job):
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "10MiB"}, timeouts={"peer": 2})
    in_background(host.barrier, 0)
    guest.barrier(0)
    for name in "ab":
        guest.remote(noise(8 * MIB), name, 0, HOST)
    with pytest.raises(TimeoutError):
        host.get("c", 0, GUEST, timeout=4)


@on("local")
def test_parties_that_have_no_room_for_each_other_can_close(job):
    job.shared |= {"staging": {"limit": "4MiB"}, "timeouts": {"peer": 2, "join": 90, "broker": 90}}
    feds = job.connect(GUEST), job.connect(HOST)
    for tag, fed in itertools.product(range(2), feds):
        fed.remote(noise(3 * MIB), "value", tag, fed.parties())
        if tag == 0:
            fed.flush()
    for closing in [in_background(fed.close) for fed in feds]:
        closing.result(60)


def reject_publishes(job, server):
    if job.deployment.url.startswith("amqp"):
        definition = {"max-length": 0, "overflow": "reject-publish"}
        server.admin("PUT", f"policies/%2F/{job.session}", {"pattern": f"{job.session}-host", "definition": definition})
        return {}, lambda: server.admin("DELETE", f"policies/%2F/{job.session}")
    namespace = f"namespaces/public/{job.session}"
    server.admin("PUT", namespace, {})
    server.admin("POST", f"{namespace}/backlogQuota", {"limitSize": 1, "policy": "producer_exception"})
    return {"namespace": job.session}, lambda: server.admin("DELETE", f"{namespace}/backlogQuota")


@on("rabbitmq", "pulsar")
def test_close_ends_when_the_broker_keeps_refusing_and_nothing_is_lost(job, monkeypatch):
    (server,), connections, connect = job.deployment.private_servers(), itertools.count(), Link.connect
    broker, relent = reject_publishes(job, server)
    with job.connect(GUEST, broker=broker) as guest:  # A quota counts only what is there already.
        if broker:
            guest.remote(noise(3 * MIB), "backlog", 0, HOST)
    monkeypatch.setattr(Link, "connect", lambda link: (next(connections), connect(link)))
    guest = job.connect(GUEST, broker=broker, timeouts={"broker": 5})
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    with pytest.raises(BrokerError, match="timeouts.broker is 5 s"):
        guest.close()
    assert next(connections) < 30
    relent()
    job.connect(GUEST, broker=broker)
    assert np.array_equal(job.connect(HOST, broker=broker).get("value", 0, GUEST)[0], noise(3 * MIB))


@on(*SHARED)
@pytest.mark.parametrize("size", [30 * KIB, 500 * KIB, 3 * MIB])
def test_an_outbox_that_was_cut_for_larger_messages_is_delivered_within_the_new_limit(job, monkeypatch, size):
    with monkeypatch.context() as patch:
        Tap(lambda *_: []).install(patch.setattr)
        with job.connect(GUEST) as guest:
            guest.remote(noise(size), "value", 0, HOST)
    tap = Tap().install(monkeypatch.setattr)
    guest, host = job.connect(GUEST, max_message_size="16KiB"), job.connect(HOST)
    guest.remote(noise(size, 1), "value", 1, HOST)
    assert all(np.array_equal(host.get("value", tag, GUEST)[0], noise(size, tag)) for tag in (0, 1))
    assert max(tap.sizes) <= 16 * KIB


@on("local")
def test_a_manifest_past_its_limit_is_the_senders_error(job, monkeypatch):
    monkeypatch.setattr(layout, "MAX_MANIFEST_BYTES", 1000)
    guest = job.connect(GUEST)
    with pytest.raises(LimitError, match="manifest"):
        guest.remote([noise(8 * KIB, seed) for seed in range(300)], "value", 0, HOST)
    guest.remote("fewer", "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == ["fewer"]


@on("local")
@pytest.mark.parametrize("ending", ["close", "destroy"])
def test_closing_takes_no_more_sends_and_delivers_those_it_took(job, ending):
    guest, host, sent = job.connect(GUEST), job.connect(HOST), []
    has_begun, late = threading.Event(), []

    def keep_sending():
        for tag in itertools.count():
            is_late = guest._endpoint.core.is_closing
            guest.remote(tag, "value", tag, HOST)
            (late if is_late else sent).append(tag)
            has_begun.set()

    sending = in_background(keep_sending)
    assert has_begun.wait(60)
    getattr(guest, ending)()
    with pytest.raises(FederationError, match="closed"):
        sending.result(60)
    assert late == []
    assert [host.get("value", tag, GUEST, timeout=60)[0] for tag in sent] == sent


@on("local")
@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_a_resumed_send_of_another_value_is_a_warning_and_a_record(job, caplog, size):
    host = job.connect(HOST)
    with job.connect(GUEST) as guest:
        for tag in "same", "other":
            guest.remote(noise(size), "value", tag, HOST)
    with job.connect(GUEST, resume=True, max_message_size="64KiB") as guest:
        guest.remote(noise(size), "value", "same", HOST)
        guest.remote(noise(size, 1), "value", "other", HOST)
    assert [record.getMessage().count("'other'") for record in caplog.records if record.levelname == "WARNING"] == [1]
    [repeat] = records(job, GUEST, "repeat")
    assert (repeat.tag, "differs" in repeat.reason, len(repeat.digest)) == ("other", True, 64)
    assert np.array_equal(host.get("value", "other", GUEST)[0], noise(size))


@on("local")
def test_under_resume_a_refusal_is_no_delivery(job):
    job.connect(HOST)
    with job.connect(GUEST) as guest:
        guest.remote("first", "value", 0, HOST)
    guest = job.connect(GUEST, resume=True, state_dir=job.folder / "new")
    guest.remote("second", "value", 0, HOST)
    with pytest.raises(DuplicateTransferError, match="peer refused"):
        guest.flush(60)


@on("local")
def test_attempts_that_never_get_past_their_header_are_bounded(job, monkeypatch):
    monkeypatch.setattr(arrival, "MOST_ARRIVALS", 4)
    job.shared["max_message_size"] = "4KiB"
    guest, host = job.connect(GUEST), job.connect(HOST, timeouts={"peer": 600})
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    with monkeypatch.context() as patch:
        headers = []
        Tap(lambda message, kinds: [] if Slice in kinds else headers.extend(kinds) or [message]).install(patch.setattr)
        for tag in range(8):
            guest.remote(noise(10 * KIB, tag), "value", tag, HOST)
        wait_until(lambda: headers.count(Header) >= 8 and peer_of(guest, HOST).has_no_room, "the refusal")
        assert len(list(host._endpoint.core.inbox.arrivals)) == 4
    assert all(np.array_equal(host.get("value", tag, GUEST)[0], noise(10 * KIB, tag)) for tag in range(8))


@on("local")
def test_the_staging_limit_counts_whole_blocks(job):
    job.shared["max_message_size"] = "4KiB"
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "40KiB"}, timeouts={"peer": 2})
    for tag in range(9):
        guest.remote(noise(4200, tag), "value", tag, HOST)
    with pytest.raises(LimitError, match="staging is full"):
        host.get("value", 8, GUEST)
    assert sum(file.stat().st_blocks * 512 for file in job.folder.glob("state/staging/*-host-*/in/*")) <= 40 * KIB


@on("local")
def test_a_value_that_is_refused_before_its_header_has_come_still_fails_its_get(job, monkeypatch):
    headers = itertools.count()
    Tap(lambda message, kinds: [] if Header in kinds and not next(headers) else [message]).install(monkeypatch.setattr)
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "500KiB"})
    guest.remote(noise(2 * MIB), "value", 0, HOST)
    with pytest.raises(LimitError, match="needs at least"):
        host.get("value", 0, GUEST, timeout=60)


@on("local")
def test_values_that_are_fetched_in_the_order_sent_never_take_each_others_room(job):
    job.shared["max_message_size"] = "64KiB"
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "4MiB"}, timeouts={"peer": 4})
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    sizes = [3 * MIB, 3 * MIB, 3 * MIB // 2, 3 * MIB, MIB // 2, 2 * MIB]
    with publisher_held_back(guest):
        for tag, size in enumerate(sizes):
            guest.remote(noise(size), "value", tag, HOST)
    assert [host.get("value", tag, GUEST)[0].nbytes for tag in range(len(sizes))] == sizes


def send_through_interruptions(fed, times):
    """Returns the tags for which `remote` returned."""
    sent, tags, interruptions = [], itertools.count(), []

    def interrupt(*_):
        interruptions.append(None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for number in range(times):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05 + number / 10_000)
            # Python drops an exception that strikes within a finalizer, so the loop must also end without it.
            while len(interruptions) == number:
                fed.remote(tag := next(tags), "value", tag, HOST)
                sent.append(tag)
        fed.remote(tag := next(tags), "value", tag, HOST)
        sent.append(tag)
    return sent


@on(*SHARED)
def test_the_connection_outlasts_ctrl_c_at_any_moment(job):
    sent, host = job.spawn(send_through_interruptions, GUEST, 12).result(), job.connect(HOST)
    assert [host.get("value", tag, GUEST, timeout=60)[0] for tag in sent] == sent


def abort_on_a_signal_within_a_commit(fed):
    signal.signal(signal.SIGTERM, lambda *_: fed.abort("terminated"))
    fed._endpoint.driver.system.disk.before = lambda operation, path: (
        path.endswith("journal")
        and threading.current_thread() is threading.main_thread()
        and signal.raise_signal(signal.SIGTERM)
    )
    fed.remote(1, "value", 0, HOST)
    wait_until(lambda: fed._endpoint.core.is_closed, "the abort")


@on("local")
def test_a_signals_handler_can_abort_in_the_middle_of_a_call(job):
    job.spawn(abort_on_a_signal_within_a_commit, GUEST, disk=Failing("write", "")).result(60)
    with pytest.raises(PeerAbortedError, match="terminated"):
        job.connect(HOST).get("another", 0, GUEST)


@on("local")
def test_an_abort_stands_while_destroy_waits_for_a_third_party(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(1, "value", 0, HOST2)
    guest.abort("gone")
    destroying = in_background(guest.destroy)
    wait_until(lambda: not guest._is_closed and guest._endpoint.core.waits, "the flush")
    with pytest.raises(PeerAbortedError, match="gone"):
        host.get("value", 0, GUEST, timeout=60)
    job.connect(HOST2).get("value", 0, GUEST)
    destroying.result(60)
