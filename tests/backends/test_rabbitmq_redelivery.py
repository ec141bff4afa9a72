"""A quorum queue's delivery limit, which RabbitMQ 3 and 4 read differently."""

from contextlib import closing

import pytest

from mq_backends import RefusedError, Settings, Topic
from mq_backends.rabbitmq import RabbitBackend
from mq_backends.settings import Replication
from tests.backends.test_conformance import new_topic, read, send
from tests.backends.test_rabbitmq import exchange
from tests.deployments import Replicated, on
from tests.jobs import GUEST, HOST, processes
from tests.releases import run_old
from tests.testbed.rabbitmq import RabbitNode
from tests.testbed.servers import wait_until

QUORUM = {"queue_type": "quorum"}
MESSAGES = [b"%d" % number for number in range(5)]


@pytest.fixture(scope="module")
def last_3_node(tmp_path_factory):
    node = RabbitNode(tmp_path_factory.mktemp("last3"), version="3.13")
    try:
        node.start()
        yield node
    finally:
        node.kill()


@pytest.fixture(params=["last_3_node", "rabbit_node"])
def node(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def open_backend(node):
    opened = []

    def open_(queue_type="quorum"):
        opened.append(RabbitBackend(Settings(url=node.url, queue_type=queue_type)))
        return opened[-1]

    yield open_
    for backend in opened:
        backend.close()


def hold(url, topic, is_holding):
    """Reads without taking anything, until it is killed."""
    read(RabbitBackend(Settings(url=url, **QUORUM)), topic, take=lambda message: is_holding.set())()
    processes.Event().wait()


def assert_messages_outlast_a_killed_reader(url):
    topic, sender = new_topic(), RabbitBackend(Settings(url=url, **QUORUM))
    send(sender, topic, *MESSAGES)
    sender.close()
    reader = processes.Process(target=hold, args=(url, topic, is_holding := processes.Event()))
    reader.start()
    try:
        assert is_holding.wait(60)
    finally:
        reader.kill()
        reader.join()
    successor = RabbitBackend(Settings(url=url, **QUORUM))
    try:
        next_message = read(successor, topic)
        send(successor, topic, b"end")
        assert list(iter(next_message, b"end")) == MESSAGES
    finally:
        successor.close()


def test_messages_outlast_a_killed_reader(node):
    assert_messages_outlast_a_killed_reader(node.url)


def declare(node, queue, limit, waiting=None):
    arguments = {"x-queue-type": "quorum"} | ({"x-delivery-limit": limit} if limit else {})
    node.admin("PUT", f"queues/%2F/{queue}", {"durable": True, "arguments": arguments})
    if waiting:
        message = {"routing_key": queue, "payload": waiting, "payload_encoding": "string", "properties": {}}
        node.admin("POST", "exchanges/%2F/amq.default/publish", message)


@pytest.mark.parametrize("limit", [-1, 2**31 - 1, None])
def test_a_queue_that_any_release_or_shovel_made_is_used(node, open_backend, limit):
    declare(node, (topic := new_topic()).name, limit, "waiting")
    send(open_backend(), topic, b"new")
    next_message = read(open_backend(), topic)
    assert [next_message(), next_message()] == [b"waiting", b"new"]


def test_a_message_outlasts_more_than_20_deliveries(node, open_backend):
    topic, backend = new_topic(), open_backend()
    send(backend, topic, b"kept")
    for _ in range(25):
        assert read(backend, topic, take=lambda message: False)() == b"kept"
        backend.release(topic)


@pytest.mark.parametrize(("theirs", "ours"), [("classic", "quorum"), ("quorum", "classic"), ("limited", "quorum")])
def test_a_queue_of_another_kind_is_refused(node, open_backend, theirs, ours):
    topic = new_topic()
    if theirs == "limited":
        declare(node, topic.name, 5)
    else:
        send(open_backend(theirs), topic, b"theirs")
    with pytest.raises(RefusedError, match="same queue_type"):
        open_backend(ours).subscribe(topic, bool)
    with pytest.raises(RefusedError, match="same queue_type"):
        send(sender := open_backend(ours), topic, b"ours")
    with pytest.raises(RefusedError, match="same queue_type"):
        sender.check()


@pytest.mark.parametrize("step", [1, -1], ids=["to the newest", "from the newest"])
def test_a_new_link_joins_queues_with_the_old_limit(last_3_node, rabbit_node, step):
    (own, far), topic = [last_3_node, rabbit_node][::step], Topic(new_topic().name, "far")
    declare(far, topic.name, -1, "crossed")
    declare(own, f"{topic.name}.from.us", -1, "outbound")
    replication = Replication(site="own", owner="us", routes={"far": far.route}, far_topics=[topic])
    linked = Settings(url=own.url, admin_url=own.admin_url, replication=replication, **QUORUM)
    with closing(RabbitBackend(linked)) as sender, closing(RabbitBackend(Settings(url=far.url, **QUORUM))) as reader:
        send(sender, topic, b"new")
        next_message = read(reader, topic)
        assert [next_message() for _ in range(3)] == [b"crossed", b"outbound", b"new"]
        sender.remove([])


@on("rabbitmq_replicated")
def test_a_job_goes_on_with_the_links_of_the_first_release(job):
    run_old(job, HOST, "fed.remote('waiting', 'word', 0, GUEST); fed.close()", broker=QUORUM)
    assert wait_until(lambda: limits(job.deployment.servers[0], job), "the guest's queues") == {-1}
    guest = job.connect(GUEST, broker=QUORUM)
    assert guest.get("word", 0, HOST) == ["waiting"]
    exchange(guest, job.connect(HOST, broker=QUORUM, resume=True))


def limits(node, job):
    queues = node.admin("GET", "queues?disable_stats=true")
    return {each["arguments"]["x-delivery-limit"] for each in queues if job.session in each["name"]}


@on("rabbitmq")
def test_a_shovel_makes_queues_that_are_safe_on_an_older_broker(job, last_3_node, rabbit_node):
    job.deployment = Replicated([rabbit_node, last_3_node])
    job.connect(GUEST, broker=QUORUM)
    assert wait_until(lambda: limits(last_3_node, job), "the host's queues") == {2**31 - 1}
