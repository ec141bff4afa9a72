"""The oldest RabbitMQ that fedbus accepts."""

import pytest

from federation import BrokerError
from mq_backends.rabbitmq import connection
from tests.backends.test_rabbitmq import exchange
from tests.backends.test_rabbitmq_redelivery import assert_messages_outlast_a_killed_reader
from tests.cli.test_doctor import doctor
from tests.deployments import Deployment, Replicated
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.testbed.rabbitmq import RabbitNode


@pytest.fixture(scope="module")
def old_node(tmp_path_factory):
    node = RabbitNode(tmp_path_factory.mktemp("oldest"), version="{}.{}".format(*connection.OLDEST_VERSION))
    try:
        node.start()
        yield node
    finally:
        node.kill()


@pytest.fixture
def deployment(old_node):
    return Deployment(old_node.url, [old_node], {"admin_url": old_node.admin_url})


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_parties_that_share_it(job, queue_type):
    job.shared["parties"], broker = [GUEST, HOST, HOST2], {"queue_type": queue_type}
    guest, *hosts = (job.connect(party, broker=broker) for party in job.shared["parties"])
    guest.remote(noise(3 * MIB), "for both", 0, [HOST, HOST2])
    assert all((host.get("for both", 0, GUEST)[0] == noise(3 * MIB)).all() for host in hosts)
    checks = doctor(job, wait=90, broker=broker)
    assert all(check.startswith(("ok", "skipped")) for check in checks.values()), checks
    for fed in (guest, *hosts):
        fed.destroy()


def test_messages_outlast_a_killed_reader(old_node):
    assert_messages_outlast_a_killed_reader(old_node.url)


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_links_to_and_from_the_newest(job, old_node, rabbit_node, queue_type):
    job.deployment = Replicated([old_node, rabbit_node])
    guest, host = (job.connect(party, broker={"queue_type": queue_type}) for party in (GUEST, HOST))
    exchange(guest, host)
    guest.destroy()
    host.destroy()


def test_an_older_one_is_refused(job, monkeypatch):
    major, minor = connection.OLDEST_VERSION
    monkeypatch.setattr(connection, "OLDEST_VERSION", (major, minor + 1))
    with pytest.raises(BrokerError, match=f"runs RabbitMQ {major}.{minor}, and fedbus needs {major}.{minor + 1}"):
        job.connect(GUEST)
