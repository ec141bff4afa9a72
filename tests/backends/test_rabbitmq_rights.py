"""The rights that `fedbus permissions` prints are enough for a job, and for nothing else."""

import json
from contextlib import closing

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, UnroutableError

from federation import BrokerError, connect
from federation.party import as_party
from federation.runtime.addressing import Topics, exchange_of
from federation.wire.frames import Lane
from mq_backends.rabbitmq.connection import Connection
from tests.backends.test_rabbitmq import exchange
from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.cli.test_doctor import doctor
from tests.consortium.test_members import assert_talk
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2, MIB, noise

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BY_OPERATOR = {"manage_queues": False}


def url_of(node, user):
    return f"amqp://{user}:word@127.0.0.1:{node.port}"


def set_up(job, node, party, *options, tags="", **broker):
    """As the operator of that party's broker would."""
    run = fedbus("permissions", party_file(job, party, broker=BY_OPERATOR | broker), *options)
    assert run.returncode == 0, run.stderr
    definitions = json.loads(run.stdout)
    for user in [each["user"] for each in definitions["permissions"]]:
        node.admin("PUT", f"users/{user}", {"password": "word", "tags": "" if user.startswith("link") else tags})
    node.admin("POST", "definitions", definitions)


def queue_of(job, party):
    return Topics(job.session)[as_party(party), Lane.DATA].name


def assert_confined(url, queues, own_exchange):
    """The user can neither read, empty, delete nor reach these queues, nor make any."""

    def attempt(action, *arguments):
        with closing(pika.BlockingConnection(pika.URLParameters(url))) as connection:
            (channel := connection.channel()).confirm_delivery()
            getattr(channel, action)(*arguments)

    attempts = [("queue_declare", "fedbus-new", False, True), ("exchange_delete", own_exchange)]
    for queue in queues:
        attempts += [("basic_get", queue), ("queue_purge", queue), ("queue_delete", queue)]
        attempts += [("basic_publish", "", queue, b"?"), ("queue_unbind", queue, own_exchange, queue)]
    for each in attempts:
        with pytest.raises(ChannelClosedByBroker, match="ACCESS_REFUSED"):
            attempt(*each)
    with pytest.raises(UnroutableError):
        attempt("basic_publish", own_exchange, "unrelated", b"?", None, True)


@on("rabbitmq")
@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_parties_that_share_a_broker(job, rabbit_node, queue_type):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    set_up(job, rabbit_node, GUEST, "--user", f"{GUEST}=bank", queue_type=queue_type)
    rabbit_node.admin("PUT", "queues/%2F/unrelated", {"durable": True})
    users = {GUEST: "bank", HOST: "host-10000", HOST2: "host-10001"}
    brokers = {
        party: BY_OPERATOR | {"url": url_of(rabbit_node, user), "queue_type": queue_type}
        for party, user in users.items()
    }
    guest, *hosts = (job.connect(party, broker=brokers[party]) for party in users)
    assert_confined(url_of(rabbit_node, "bank"), [queue_of(job, HOST), "unrelated"], exchange_of(job.session))
    guest.remote(noise(3 * MIB), "for both", 0, [HOST, HOST2])
    assert all((host.get("for both", 0, GUEST)[0] == noise(3 * MIB)).all() for host in hosts)
    checks = doctor(job, wait=90, broker=brokers[GUEST])
    assert all(check.startswith(("ok", "skipped")) for check in checks.values()), checks
    for fed in (guest, *hosts):
        fed.destroy()


@on("rabbitmq")
def test_a_newcomer_joins_once_the_rights_are_imported_again(job, rabbit_node):
    def broker_of(party):
        return BY_OPERATOR | {"url": url_of(rabbit_node, party.replace(":", "-"))}

    set_up(job, rabbit_node, GUEST)
    with connect(party_file(job, GUEST, broker=broker_of(GUEST))) as guest:
        assert_talk(guest, host := job.connect(HOST, broker=broker_of(HOST)), "before")
        job.shared["parties"] = [GUEST, HOST, HOST2]
        set_up(job, rabbit_node, HOST2)
        party_file(job, GUEST, broker=broker_of(GUEST))
        guest.reload()
        assert_talk(guest, job.connect(HOST2, broker=broker_of(HOST2)), "after")
        assert_talk(guest, host, "after")


def connect_with_a_broker_each(job):
    near, far = job.deployment.servers
    routes = {"9999": url_of(near, "link-10000"), "10000": url_of(far, "link-9999")}
    for node, party in [(near, GUEST), (far, HOST)]:
        set_up(job, node, party, tags="policymaker,monitoring")
    guest = job.connect(GUEST, broker=BY_OPERATOR | {"url": url_of(near, "guest-9999"), "routes": routes})
    host = job.connect(HOST, broker=BY_OPERATOR | {"url": url_of(far, "host-10000"), "routes": routes})
    return guest, host


@on("rabbitmq_replicated")
def test_parties_with_a_broker_each(job):
    (far := job.deployment.servers[1]).admin("PUT", "queues/%2F/unrelated", {"durable": True})
    guest, host = connect_with_a_broker_each(job)
    exchange(guest, host)
    outbound = next(name for name in far.topics() if job.session in name and ".from." in name)
    queues = [queue_of(job, HOST), outbound, "unrelated"]
    assert_confined(url_of(far, "link-9999"), queues, f"{exchange_of(job.session)}.in")
    guest.destroy()
    host.destroy()


@on("rabbitmq_replicated")
def test_it_works_where_a_passive_declaration_needs_the_configure_right(job, monkeypatch):
    """As on RabbitMQ 4.2.6 and 4.3.0. Any version asks for that right once the declaration is no longer passive."""

    def tell(connection, method, *channel, tell=Connection.tell):
        if isinstance(method, pika.spec.Queue.Declare):
            method.passive = False
        tell(connection, method, *channel)

    monkeypatch.setattr(Connection, "tell", tell)
    guest, host = connect_with_a_broker_each(job)
    guest.remote("last words", "word", 0, HOST)
    guest.destroy()
    assert host.get("word", 0, GUEST) == ["last words"]


@on("rabbitmq")
def test_rights_for_another_session_are_reported(job, rabbit_node):
    set_up(job, rabbit_node, GUEST)
    with pytest.raises(BrokerError, match="ACCESS_REFUSED.* operator makes it for each session"):
        job.connect(GUEST, session="another", broker=BY_OPERATOR | {"url": url_of(rabbit_node, "guest-9999")})


@on("rabbitmq")
def test_queues_that_nobody_made_are_reported(job):
    with pytest.raises(BrokerError, match="with manage_queues off, the broker's operator makes it"):
        job.connect(GUEST, broker=BY_OPERATOR)
    assert_fails(fedbus("permissions", party_file(job, GUEST)), "manage_queues: false")
    assert_fails(fedbus("permissions", party_file(job, GUEST, broker=BY_OPERATOR), "--user", "x=y"), "WHO=NAME")
