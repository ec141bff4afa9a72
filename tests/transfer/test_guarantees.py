"""Cases in which a call once hung, went unaudited, or took for delivered what was not."""

import itertools
import signal
import threading
from contextlib import suppress

import numpy as np
import pytest

from federation import BrokerError, FederationError, PeerAbortedError
from federation.config import load_config
from federation.runtime.status import read_status
from mq_backends import find_backend
from tests.audit.test_audit_log import entries_of
from tests.deployments import SHARED, on
from tests.faults import FaultyDisk, start_halfway
from tests.jobs import GUEST, HOST, MIB, in_background, noise
from tests.testbed.servers import wait_until


def records(job, party, kind):
    return [entry for entry in entries_of(job, party) if entry.kind == kind]


@on("local")
def test_both_logs_show_a_transfer_whose_parties_were_killed_halfway(job):
    for player in start_halfway(job)[:2]:
        player.kill()
    assert [[entry.name for entry in records(job, party, "begin")] for party in (GUEST, HOST)] == [["rows"]] * 2
    for party in HOST, GUEST:
        job.connect(party).close()
        assert "process" in records(job, party, "incomplete")[0].reason


def reject_publishes(job, server):
    if job.deployment.url.startswith("amqp"):
        definition = {"max-length": 0, "overflow": "reject-publish"}
        server.admin("PUT", f"policies/%2F/{job.session}", {"pattern": f"{job.session}-host", "definition": definition})
        return {}, lambda: server.admin("DELETE", f"policies/%2F/{job.session}")
    namespace = f"namespaces/public/{job.session}"
    server.admin("PUT", namespace, {})
    with job.connect(GUEST, broker={"namespace": job.session}) as guest:  # A quota counts only what is there already.
        guest.remote(noise(3 * MIB), "backlog", 0, HOST)
    server.admin("POST", f"{namespace}/backlogQuota", {"limitSize": 1, "policy": "producer_exception"})
    wait_until(lambda: server.admin("GET", f"{namespace}/backlogQuotaMap"), "the quota to apply")
    return {"namespace": job.session}, lambda: server.admin("DELETE", f"{namespace}/backlogQuota")


@on("rabbitmq", "pulsar")
def test_close_ends_when_the_broker_keeps_refusing_and_nothing_is_lost(job, monkeypatch):
    (server,), connections = job.deployment.private_servers(), itertools.count()
    backend = find_backend(job.deployment.url.partition(":")[0])
    broker, relent = reject_publishes(job, server)
    connect = backend.__init__
    monkeypatch.setattr(backend, "__init__", lambda *arguments: (next(connections), connect(*arguments))[1])
    guest = job.connect(GUEST, broker=broker, timeouts={"broker": 5})
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    with pytest.raises(BrokerError, match="timeouts.broker is 5 s"):
        guest.close()
    assert next(connections) < 30
    relent()
    job.connect(GUEST, broker=broker)
    assert np.array_equal(job.connect(HOST, broker=broker).get("value", 0, GUEST)[0], noise(3 * MIB))


@on("local")
@pytest.mark.parametrize("ending", ["close", "destroy"])
def test_closing_stops_a_thread_that_keeps_sending_and_delivers_what_it_took(job, ending):
    guest, host, sent = job.connect(GUEST), job.connect(HOST), []

    def keep_sending():
        for tag in itertools.count():
            guest.remote(tag, "value", tag, HOST)
            sent.append(tag)

    sending = in_background(keep_sending)
    wait_until(lambda: sent, "the first send")
    getattr(guest, ending)()
    with pytest.raises(FederationError, match="closed"):
        sending.result(60)
    assert [host.get("value", tag, GUEST, timeout=60)[0] for tag in sent] == sent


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


def signal_within_a_commit(operation, path):
    is_handled = callable(signal.getsignal(signal.SIGTERM))
    if is_handled and path.endswith("journal") and threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.SIGTERM)


def abort_on_a_signal(fed, config):
    signal.signal(signal.SIGTERM, lambda *_: fed.abort("terminated"))
    fed.remote(1, "value", 0, HOST)
    wait_until(lambda: not read_status(load_config(config)).is_running, "the abort")


@on("local")
def test_a_signals_handler_can_abort_in_the_middle_of_a_call(job):
    job.spawn(abort_on_a_signal, GUEST, job.config(GUEST), disk=FaultyDisk(signal_within_a_commit)).result(60)
    with pytest.raises(PeerAbortedError, match="terminated"):
        job.connect(HOST).get("another", 0, GUEST)
