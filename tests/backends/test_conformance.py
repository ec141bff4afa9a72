"""What every backend must do. To add one, add its deployment to `SHARED` in tests/deployments.py."""

import queue
import secrets
import threading

import pytest

from federation.config import load_config
from federation.runtime.addressing import Topics, nodes_of, open_any
from federation.wire.frames import Lane
from mq_backends import BackendError, Topic, TopicBusyError
from tests.deployments import SHARED, on
from tests.jobs import GUEST
from tests.relay_deployments import BEHIND_PROXIES, IN_FRONT_OF_BROKERS
from tests.testbed.servers import wait_until

pytestmark = on(*SHARED, *IN_FRONT_OF_BROKERS, *BEHIND_PROXIES)


@pytest.fixture
def open_backend(job):
    opened, nodes = [], nodes_of(load_config(job.config(GUEST)))
    yield lambda: opened.append(open_any(nodes)) or opened[-1]
    for backend in opened:
        backend.close()


@pytest.fixture
def next_topic(job):
    """The first three are ours to read."""
    topics, everyone = Topics(job.session), load_config(job.config(GUEST)).everyone
    return (topics[party, lane] for party in everyone for lane in Lane).__next__


def new_topic():
    """For the tests of one broker. A relay serves only its parties' topics."""
    return Topic(f"fedbus-conformance-{secrets.token_hex(6)}")


def read(backend, topic, take=lambda message: True):
    """Subscribes, waiting out a broker that still counts the last reader, and returns a `next message`."""
    received = queue.Queue()

    def handler(message):
        taken = take(message)
        received.put(message)
        return taken

    def subscribe():
        try:
            backend.subscribe(topic, handler)
        except TopicBusyError:
            return False
        return True

    wait_until(subscribe, "the topic to be free")
    return lambda: received.get(timeout=60)


def send(backend, topic, *messages, keep=True):
    for message in messages:
        backend.publish(topic, message, keep=keep)
    assert backend.flush(60)


@pytest.mark.parametrize("keep", [True, False])
def test_messages_arrive_once_whole_and_in_order(open_backend, next_topic, keep):
    topic = next_topic()
    messages = [b"%d" % number for number in range(500)] + [secrets.token_bytes(4 << 20), b"last"]
    next_message = read(open_backend(), topic)
    send(open_backend(), topic, *messages, keep=keep)
    assert [next_message() for _ in messages] == messages


def test_kept_messages_outlast_their_sender(open_backend, next_topic):
    topic, sender = next_topic(), open_backend()
    send(sender, topic, b"early")
    sender.close()
    assert read(open_backend(), topic)() == b"early"


def test_only_messages_that_were_not_taken_go_to_the_next_reader(open_backend, next_topic):
    topic, first = next_topic(), open_backend()
    send(open_backend(), topic, b"taken", b"declined", b"later")
    next_message = read(first, topic, take=lambda message: message == b"taken")
    assert [next_message(), next_message()] == [b"taken", b"declined"]
    first.close()
    next_message = read(open_backend(), topic)
    assert [next_message(), next_message()] == [b"declined", b"later"]


def test_a_released_topic_passes_to_another_reader_and_back(open_backend, next_topic):
    topic, other, owner, helper = next_topic(), next_topic(), open_backend(), open_backend()
    send(sender := open_backend(), topic, b"taken", b"declined", b"later")
    next_other, next_message = read(owner, other), read(owner, topic, take=lambda message: message == b"taken")
    assert [next_message(), next_message()] == [b"taken", b"declined"]
    owner.release(topic)
    next_message = read(helper, topic, take=lambda message: message == b"declined")
    assert [next_message(), next_message()] == [b"declined", b"later"]
    helper.close()
    assert read(owner, topic)() == b"later"
    send(sender, other, b"undisturbed")
    assert next_other() == b"undisturbed"
    owner.check()


def test_a_slow_topic_does_not_hold_up_another(open_backend, next_topic):
    slow, quick, reader, release = next_topic(), next_topic(), open_backend(), threading.Event()
    next_slow, next_quick = read(reader, slow, take=lambda _: release.wait(60)), read(reader, quick)
    sender = open_backend()
    send(sender, slow, b"slow")
    send(sender, quick, b"quick")
    assert next_quick() == b"quick"
    release.set()
    assert next_slow() == b"slow"


def test_a_topic_has_one_reader(open_backend, next_topic):
    topic = next_topic()
    read(open_backend(), topic)
    with pytest.raises(TopicBusyError):
        open_backend().subscribe(topic, bool)


def test_removing_leaves_nothing_even_when_a_peer_speaks_afterwards(open_backend, next_topic, deployment):
    topic, owner, peer = next_topic(), open_backend(), open_backend()
    next_message = read(owner, topic)
    send(peer, topic, b"hello", keep=False)
    assert next_message() == b"hello"
    assert deployment.topics(topic.name)
    owner.remove([topic])
    owner.close()
    send(peer, topic, b"goodbye", keep=False)
    peer.remove([])
    peer.close()
    assert deployment.topics(topic.name) == []


def test_a_kept_message_is_never_confirmed_into_the_void(open_backend, next_topic):
    topic, owner, sender = next_topic(), open_backend(), open_backend()
    send(sender, topic, b"before")
    assert read(owner, topic)() == b"before"
    owner.remove([topic])
    owner.close()
    try:
        send(sender, topic, b"after")
    except BackendError:
        send(open_backend(), topic, b"after")
    assert read(open_backend(), topic)() == b"after"


def test_a_shared_message_reaches_each_topic_in_its_place(open_backend, next_topic):
    topics, absent, sender = [next_topic() for _ in range(3)], next_topic(), open_backend()
    readers, shared = (
        [read(open_backend(), topic) for topic in topics],
        [secrets.token_bytes(300_000) for _ in range(6)],
    )
    audiences = [topics, topics, topics[1:], [absent, *topics], topics[:1], topics]
    assert sender.can_share()
    for message, audience in zip(shared, audiences, strict=True):
        for topic in topics:
            sender.publish(topic, b"before", keep=False)
        sender.share(audience, message)
    assert sender.flush(60)
    for topic, next_message in zip(topics, readers, strict=True):
        for message, audience in zip(shared, audiences, strict=True):
            assert next_message() == b"before"
            assert topic not in audience or next_message() == message
