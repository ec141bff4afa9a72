"""A broker that has no room for another connection."""

from contextlib import ExitStack, closing

import pytest
from pika import spec

from federation import BrokerError
from mq_backends import RefusedError, Settings
from mq_backends.rabbitmq import RabbitBackend
from mq_backends.rabbitmq.refusals import translated
from tests.backends.test_rabbitmq import exchange
from tests.cli.test_doctor import assert_only_failure, doctor
from tests.deployments import Deployment
from tests.jobs import GUEST, HOST, in_background
from tests.relay_deployments import through
from tests.testbed.relay import RelayNode
from tests.testbed.servers import wait_until

PATIENT = {"connect": 90}


class Room:
    """A virtual host and a user of the test's own, so that only its connections count."""

    def __init__(self, node, name):
        self._node, self._name, self.url = node, name, f"amqp://{name}:word@127.0.0.1:{node.port}/{name}"
        node.admin("PUT", f"vhosts/{name}")
        node.admin("PUT", f"users/{name}", {"password": "word", "tags": ""})
        node.admin("PUT", f"permissions/{name}/{name}", dict.fromkeys(["configure", "write", "read"], ".*"))

    def limit(self, most, of="vhost", what="connections"):
        self._node.admin("PUT", f"{of}-limits/{self._name}/max-{what}", {"value": most})

    def remove(self):
        self._node.admin("DELETE", f"vhosts/{self._name}")
        self._node.admin("DELETE", f"users/{self._name}")


@pytest.fixture
def room(rabbit_node, tmp_path):
    yield (room := Room(rabbit_node, tmp_path.name))
    room.remove()


@pytest.fixture
def deployment(room):
    return Deployment(room.url, [])


@pytest.mark.parametrize(
    ("of", "what", "complaint"),
    [
        ("vhost", "connections", "the virtual host is at its connection limit of 1"),
        ("user", "connections", "this user is at its connection limit of 1"),
        ("user", "channels", "this user is at its channel limit of 1"),
    ],
)
def test_the_limit_is_named_once_the_wait_is_over(job, room, of, what, complaint):
    room.limit(1, of, what)
    refused = pytest.raises(BrokerError, match=rf"timeouts.connect is 0.2 s\): {complaint}")
    with closing(RabbitBackend(Settings(url=room.url))), refused:
        job.connect(GUEST, timeouts={"connect": 0.2})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("connection refused: node connection limit (5) is reached", "the node is at its connection limit of 5"),
        ("number of channels opened on node 'a@b' has reached the maximum allowed limit of (5)", "channel limit of 5"),
        ("access to vhost '/' refused for user 'a': connection limit cannot be queried, timeout", "cannot be queried"),
    ],
)
def test_a_full_node_is_no_refusal(text, complaint):
    error = translated(spec.Connection.Close(spec.NOT_ALLOWED, f"NOT_ALLOWED - {text}"), "")
    assert not isinstance(error, RefusedError)
    assert complaint in str(error)


def test_parties_that_fit_only_one_at_a_time_all_get_their_turn(job, room):
    def visit(session):
        job.connect(GUEST, session=session, timeouts=PATIENT).destroy()

    room.limit(3)
    job.config(GUEST)  # It makes the keys.
    for outcome in [in_background(visit, f"{job.session}-{number}") for number in range(3)]:
        outcome.result(120)


def test_quorum_queues_need_no_further_connection(job, room):
    room.limit(6)
    guest, host = (job.connect(party, broker={"queue_type": "quorum"}) for party in (GUEST, HOST))
    exchange(guest, host)
    room.limit(0)
    guest.destroy()
    host.destroy()


def test_a_running_job_waits_for_room(job, room, proxy_to, caplog):
    line = proxy_to(room.url)
    guest, host = job.connect(GUEST, broker={"url": line.url}), job.connect(HOST)
    room.limit(0)
    line.go_down()
    line.come_back()
    wait_until(lambda: "connection limit of 0" in str(job.status(GUEST)), "the guest to meet the limit")
    room.limit(6)
    exchange(guest, host)


def test_doctor_names_the_limit_and_sees_that_a_job_would_not_fit(job, room):
    room.limit(0)
    assert_only_failure(doctor(job), "broker", "connection limit of 0 .* raise that limit")
    room.limit(2)
    assert doctor(job)["policies"].startswith("warning: the virtual host is at its connection limit of 2")


def test_parties_of_a_relay_wait_for_room_behind_it(job, room, tmp_path):
    with ExitStack() as stack:
        stack.callback((relay := RelayNode(tmp_path / "relay", "--broker", room.url)).kill)
        relay.start()
        job.deployment = through(relay)
        room.limit(2)
        guest = in_background(lambda: job.connect(GUEST, timeouts=PATIENT))
        wait_until(lambda: "connection limit of 2" in relay.log(), "the relay to meet the limit")
        room.limit(4)
        guest.result(90).destroy()
