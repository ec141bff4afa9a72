"""What is particular to Pulsar as a shared broker."""

import socket
import subprocess
import sys
import time
from concurrent import futures
from contextlib import ExitStack, contextmanager

import pytest

from federation import BrokerError
from mq_backends import BackendError, RefusedError, Settings
from mq_backends.admin import AdminApi
from mq_backends.pulsar import PulsarBackend, connecting, writer
from tests.backends.test_conformance import new_topic, read, send
from tests.cli.test_doctor import assert_only_failure, doctor
from tests.deployments import Deployment
from tests.jobs import GUEST, HOST, MIB, in_background
from tests.testbed.pulsar import NEWEST, PulsarNode
from tests.testbed.servers import START_SECONDS, free_port, wait_until

HASTY = {"brokerDeleteInactiveTopicsFrequencySeconds": "1", "brokerDeleteInactiveTopicsMaxInactiveDurationSeconds": "1"}
LIMITS = {"brokerMaxConnections": "60", "brokerMaxConnectionsPerIp": "40"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Ours to kill. It collects idle topics after a second instead of a minute."""
    node = PulsarNode(tmp_path_factory.mktemp("hasty"), HASTY | LIMITS, release=NEWEST)
    try:
        node.start()
        yield node
    finally:
        node.kill()


@pytest.fixture
def deployment(node):
    """Without the admin API."""
    return Deployment(node.url, [node])


@pytest.fixture
def open_backend(node):
    opened = []

    def open_(**settings):
        opened.append(PulsarBackend(Settings(url=node.url, **settings)))
        return opened[-1]

    yield open_
    for backend in opened:
        backend.close()


def has_failed(backend):
    try:
        backend.check()
    except BackendError:
        return True
    return False


@contextmanager
def full(node, sources=("127.0.0.2", "127.0.0.3")):
    """Each of these addresses logs in until it is turned away."""
    login = bytes.fromhex("0000000d00000009080212050a0178200f")
    with ExitStack() as held:
        for source in sources:
            answer = b""
            while b"maximum" not in answer:
                connection = held.enter_context(socket.create_connection(("127.0.0.1", node.port), 30, (source, 0)))
                connection.sendall(login)
                answer = connection.recv(1000)
        yield


def test_a_kept_message_outlasts_the_collection_of_idle_topics(open_backend, deployment):
    kept, idle, sender = new_topic(), new_topic(), open_backend()
    send(sender, kept, b"early")
    send(sender, idle, b"lost", keep=False)
    assert deployment.topics(idle.name)
    sender.close()
    wait_until(lambda: not deployment.topics(idle.name), "the collector", pause=0.2)
    assert read(open_backend(), kept)() == b"early"


def test_without_the_admin_api_the_broker_collects_a_destroyed_job(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(1, "value", 0, HOST)
    assert host.get("value", 0, GUEST) == [1]
    guest.destroy()
    host.destroy()
    wait_until(lambda: not job.deployment.topics(job.session), "the collector", pause=0.2)


def test_messages_of_a_removed_topic_do_not_return_before_it_is_collected(open_backend):
    topic, owner = new_topic(), open_backend()
    next_message = read(owner, topic)
    send(open_backend(), topic, b"old")  # Its producer stays, and holds the collector off.
    assert next_message() == b"old"
    owner.remove([topic])
    owner.close()
    next_message = read(open_backend(), topic)
    send(open_backend(), topic, b"new")
    assert next_message() == b"new"


def test_a_topic_is_removed_while_a_peer_that_leaves_too_deletes_it(open_backend, deployment, node, monkeypatch):
    request, peers = AdminApi.request, []

    def race(api, method, path, body=None):
        if path.endswith("?force=true"):
            peers.append(in_background(request, api, method, path.removesuffix("?force=true")))
        return request(api, method, path, body)

    monkeypatch.setattr(AdminApi, "request", race)
    topics, owner = [new_topic() for _ in range(20)], open_backend(admin_url=node.admin_url)
    for topic in topics:
        read(owner, topic)
    owner.remove(topics)
    assert len([peer.result() for peer in peers]) >= len(topics)
    assert not any(deployment.topics(topic.name) for topic in topics)


def test_a_sender_subscribes_again_for_a_reader_that_unsubscribed(open_backend, node):
    topic, owner, sender = new_topic(), open_backend(), open_backend()
    read(owner, topic)
    send(sender, topic, b"before")
    owner.remove([topic])

    def is_held():
        send(sender, topic, b"after")
        return node.admin("GET", f"persistent/public/default/{topic.name}/subscriptions")

    wait_until(is_held, "a new subscription", seconds=20, pause=0.2)
    assert read(open_backend(), topic)() == b"after"


def test_a_topic_deleted_under_its_reader_fails_the_connection(open_backend, node):
    topic, reader = new_topic(), open_backend()
    read(reader, topic)
    failed = in_background(wait_until, lambda: has_failed(reader), "the fault")
    while not failed.done():  # The client is back in a tenth of a second, which a busy machine may sleep through.
        node.delete(topic.name)
        futures.wait([failed], timeout=2)
    assert failed.result()


def test_a_message_over_the_brokers_limit_is_refused(open_backend):
    with pytest.raises(RefusedError, match="lower max_message_size"):
        send(open_backend(), new_topic(), bytes(6 * MIB))


def test_a_wrong_address_or_namespace_is_reported_promptly(job, node):
    began = time.monotonic()
    with pytest.raises(BrokerError, match="Connection refused"):
        job.connect(GUEST, broker={"url": f"pulsar://127.0.0.1:{free_port()}"})
    with pytest.raises(BrokerError, match="did not answer as a Pulsar broker"):
        job.connect(GUEST, broker={"url": f"pulsar://127.0.0.1:{node.admin_port}"})
    with pytest.raises(BrokerError, match="public/absent.*namespace is missing"):
        job.connect(GUEST, broker={"namespace": "absent"})
    assert time.monotonic() - began < 10


def test_a_full_broker_is_named_and_waited_for(job, node, caplog):
    with full(node, ["127.0.0.1"]), pytest.raises(BrokerError, match=r"limit .*\(brokerMaxConnectionsPerIp\)"):
        job.connect(GUEST)
    with full(node):
        assert_only_failure(doctor(job), "broker", r"\(brokerMaxConnections\) => .*raise that limit")
        connected = in_background(job.connect, GUEST, timeouts={"connect": 60})
        wait_until(lambda: "(brokerMaxConnections)); trying" in caplog.text, "the warning")
    connected.result(60).destroy()


def test_a_broker_that_fills_up_after_our_login_was_checked_is_named(open_backend, node, monkeypatch):
    with ExitStack() as stack:
        client = connecting.pulsar.Client

        def fill_first(*arguments, **options):
            stack.enter_context(full(node))
            stack.enter_context(full(node))  # The place of our check may have come free only just now.
            return client(*arguments, **options | {"operation_timeout_seconds": 1})

        monkeypatch.setattr(connecting.pulsar, "Client", fill_first)
        with pytest.raises(BackendError, match="connection limit") as raised:
            open_backend()
    assert not isinstance(raised.value, RefusedError)


def test_a_reconnection_waits_for_room(job, node, proxy_to, caplog):
    proxy = proxy_to(node.url)
    guest = job.connect(GUEST, broker={"url": proxy.url})
    proxy.go_down()
    node.delete(job.session)
    wait_until(lambda: "lost the broker" in caplog.text, "the fault")
    with full(node):
        proxy.come_back()
        wait_until(lambda: "connection limit" in str(job.status(GUEST)), "the limit to be named")
    guest.remote(1, "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == [1]
    job.end()  # While the proxy is still there.


@pytest.mark.parametrize("limit", ["maxProducersPerTopic", "maxTopicsPerNamespace"])
def test_a_limit_of_the_namespace_is_named(open_backend, node, limit):
    node.admin("PUT", f"namespaces/public/{limit}")
    node.admin("POST", f"namespaces/public/{limit}/{limit}", 1)
    send(open_backend(namespace=limit), topic := new_topic(), b"first")
    with pytest.raises(BackendError, match=limit) as raised:
        send(open_backend(namespace=limit), topic if "Producers" in limit else new_topic(), b"second")
    assert not isinstance(raised.value, RefusedError)


@pytest.mark.parametrize("ending", ["backend.close()", "pass"])
def test_nothing_is_printed_and_the_interpreter_exits_cleanly(node, ending):
    program = f"""
from mq_backends import Settings, Topic
from mq_backends.pulsar import PulsarBackend
backend, topic = PulsarBackend(Settings(url={node.url!r})), Topic({new_topic().name!r})
backend.subscribe(topic, bool)
for _ in range(300):
    backend.publish(topic, bytes(10_000), keep=True)
{ending}
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


@pytest.mark.parametrize("blocked_on", ["confirms", "a new producer"])
def test_closing_unblocks_a_publish_to_a_frozen_broker(open_backend, node, blocked_on):
    topic, backend, published = new_topic(), open_backend(prefetch=4), []
    read(backend, topic)
    send(backend, topic, b"first")

    def flood():
        while True:
            published.append(None)
            backend.publish(topic if blocked_on == "confirms" else new_topic(), bytes(MIB), keep=False)

    with node.frozen():
        flooding, expected = in_background(flood), 5 if blocked_on == "confirms" else 1
        wait_until(lambda: len(published) >= expected, "a publish that blocks")
        in_background(backend.close).result(6)
        with pytest.raises(BackendError):
            flooding.result(2)
        assert len(published) == expected


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_job_outlives_its_broker(job, open_backend, node, is_wiped):
    topic, bystander = new_topic(), open_backend()
    send(bystander, topic, b"stored")
    job.allow_for_a_broker_start()
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote("before", "value", 0, HOST)
    assert host.get("value", 0, GUEST) == ["before"]
    node.kill()
    guest.remote("during", "value", 1, HOST)
    wait_until(lambda: has_failed(bystander), "the fault")  # It only sends, so it rides out a quick restart.
    if is_wiped:
        node.wipe()
    node.start()
    assert host.get("value", 1, GUEST) == ["during"]
    if not is_wiped:
        assert read(open_backend(), topic)() == b"stored"


def test_a_sender_that_rides_out_a_wipe_has_its_next_message_kept(open_backend, node, monkeypatch):
    def start_afresh():
        node.kill()
        node.wipe()
        node.start()

    for patience in "_TRUST_SECONDS", "_ABSENCE_SECONDS":  # Any restart then counts as quick.
        monkeypatch.setattr(writer, patience, 3600)
    start_afresh()  # So that the topic's ledger gets the same number both times.
    topic, sender = new_topic(), open_backend()
    send(sender, topic, b"wiped")
    start_afresh()
    wait_until(sender._writers[topic].is_connected, "the client to return", seconds=START_SECONDS)
    send(sender, topic, b"kept")
    assert read(open_backend(), topic)() == b"kept"
