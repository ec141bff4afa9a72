import itertools
import re
import threading
import traceback
from contextlib import closing, suppress

import pytest

from federation import BrokerError, PeerLostError
from mq_backends import Settings, TopicBusyError
from mq_backends.admin import AdminApi
from mq_backends.rabbitmq import RabbitBackend
from mq_backends.rabbitmq.consuming import Consumer
from tests.backends.test_conformance import new_topic, read, send
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, in_background, noise
from tests.testbed.servers import free_port, wait_until

RIGHTS = {"configure": "^fedbus-", "write": r"^amq\.default$", "read": "^fedbus-"}


@on("rabbitmq")
@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("amqp://guest:s3cret@127.0.0.1:{port}", "login was refused"),
        ("amqp://guest:s3cret@127.0.0.1:{closed_port}", "refused"),
        ("amqp://guest:guest@127.0.0.1:{port}/elsewhere", "virtual host"),
    ],
)
def test_a_bad_address_or_login_is_named_without_the_password(job, rabbit_node, caplog, url, complaint):
    url = url.format(port=rabbit_node.port, closed_port=free_port())
    with pytest.raises(BrokerError, match=f"amqp://127.0.0.1.*{complaint}") as caught:
        job.connect(GUEST, broker={"url": url})
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@on("rabbitmq")
def test_a_party_that_makes_its_own_queues_needs_only_these_rights(job, rabbit_node):
    rabbit_node.admin("PUT", "users/plain", {"password": "word", "tags": ""})
    rabbit_node.admin("PUT", "permissions/%2F/plain", RIGHTS)
    broker = {"url": f"amqp://plain:word@127.0.0.1:{rabbit_node.port}"}
    guest, host = job.connect(GUEST, broker=broker), job.connect(HOST, broker=broker)
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert not [queue for queue in rabbit_node.topics() if job.session in queue]


def exchange(guest, host):
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    assert (host.get("value", 0, GUEST)[0] == noise(3 * MIB)).all()
    guest.flush(60)


@on("rabbitmq", "rabbitmq_replicated")
def test_quorum_queues(job, rabbit_node):
    guest, host = (job.connect(party, broker={"queue_type": "quorum"}) for party in (GUEST, HOST))
    exchange(guest, host)
    queues = [queue for queue in rabbit_node.admin("GET", "queues?disable_stats=true") if job.session in queue["name"]]
    assert {queue["type"] for queue in queues if not queue["exclusive"]} == {"quorum"}
    guest.close()
    with pytest.raises(BrokerError, match="same queue_type"):
        job.connect(GUEST)


@on("rabbitmq_replicated")
def test_a_refused_link_is_named_without_its_password(job, caplog):
    route = job.deployment.servers[1].url.replace("guest:guest", "guest:s3cret")
    guest = job.connect(GUEST, broker={"routes": {"10000": route}}, timeouts={"join": 2})
    with pytest.raises(
        PeerLostError, match=f"link to id 10000 at amqp://127.0.0.1.* is .*likely .*login.*{HOST}"
    ) as caught:
        guest.get("value", 0, HOST)
    assert "s3cret" not in str(caught.value) + caplog.text


@on("rabbitmq_replicated")
def test_those_rights_are_enough_for_replication(job):
    routes = {}
    for site, node in job.deployment.sites.items():
        node.admin("PUT", "vhosts/fed")
        node.admin("PUT", "permissions/fed/guest", dict.fromkeys(RIGHTS, ".*"))
        for user, tags, rights in [("own", "policymaker,monitoring", RIGHTS), ("far", "", RIGHTS | {"read": "^$"})]:
            node.admin("PUT", f"users/{user}", {"password": "word", "tags": tags})
            node.admin("PUT", f"permissions/fed/{user}", rights)
        routes[site] = f"amqp://far:word@127.0.0.1:{node.port}/fed"
    guest, host = (
        job.connect(party, broker={"url": routes[party.partition(":")[2]].replace("far", "own"), "routes": routes})
        for party in (GUEST, HOST)
    )
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


@on("rabbitmq_replicated")
def test_an_operator_can_set_up_the_links(job):
    by_operator = {"manage_links": False, "admin_url": None, "routes": {}}
    guest, host = job.connect(GUEST, broker=by_operator), job.connect(HOST, broker=by_operator)
    for here, there in itertools.permutations(job.deployment.servers):
        for queue in [name for name in here.topics() if job.session in name and ".from." in name]:
            ends = {"src-queue": queue, "dest-queue": queue.partition(".from.")[0]}
            shovel = {"src-uri": "amqp://", "dest-uri": there.url, "src-prefetch-count": 32, **ends}
            here.admin("PUT", f"parameters/shovel/%2F/{queue}", {"value": shovel})
    exchange(guest, host)


@on("rabbitmq_replicated")
def test_links_that_are_already_right_are_left_alone(job, monkeypatch):
    job.connect(GUEST).close()
    methods, request = [], AdminApi.request
    monkeypatch.setattr(AdminApi, "request", lambda *call: methods.append(call[1]) or request(*call))
    job.connect(GUEST)
    assert methods == ["GET"]


@on("rabbitmq")
def test_of_two_that_subscribe_to_a_quorum_queue_at_once_exactly_one_stays(job):
    def subscribe(backend, topic, together):
        together.wait()
        with suppress(TopicBusyError):
            backend.subscribe(topic, bool)
            return True
        return False

    backends = [RabbitBackend(Settings(url=job.deployment.url, queue_type="quorum")) for _ in range(2)]
    try:
        for _ in range(10):
            backends[0].subscribe(topic := new_topic(), bool)
            backends[0].release(topic)
            together = threading.Barrier(2)
            outcomes = [in_background(subscribe, backend, topic, together) for backend in backends]
            assert sum(outcome.result(60) for outcome in outcomes) == 1
    finally:
        for backend in backends:
            backend.close()


@on("rabbitmq_replicated")
@pytest.mark.parametrize("path", ["/", "/slashed/"])
def test_urls_may_end_in_a_slash(job, path):
    for node in job.deployment.servers:
        node.admin("PUT", "vhosts/slashed")
        node.admin("PUT", "permissions/slashed/guest", dict.fromkeys(RIGHTS, ".*"))
    routes = {site: node.url + path for site, node in job.deployment.sites.items()}
    guest, host = (
        job.connect(party, broker={"url": node.url + path, "admin_url": f"{node.admin_url}/", "routes": routes})
        for party, node in zip((GUEST, HOST), job.deployment.servers, strict=True)
    )
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


@on("rabbitmq_replicated")
@pytest.mark.parametrize("remade_by", ["its shovel", "an earlier release's shovel"])
def test_an_outbound_queue_that_was_deleted_does_not_stop_the_next_connect(job, rabbit_node, remade_by):
    def outbound_types():
        queues = rabbit_node.admin("GET", "queues?disable_stats=true")
        return {each["name"]: each["type"] for each in queues if re.search(f"{job.session}.*-data.from", each["name"])}

    quorum = {"queue_type": "quorum"}
    job.connect(GUEST, broker=quorum).close()
    (queue,) = outbound_types()
    if remade_by != "its shovel":
        shovel = rabbit_node.admin("GET", path := f"parameters/shovel/%2F/{queue}")["value"]
        del shovel["src-queue-args"]
        rabbit_node.admin("DELETE", path)
    rabbit_node.admin("DELETE", f"queues/%2F/{queue}")
    if remade_by != "its shovel":
        rabbit_node.admin("PUT", path, {"value": shovel})
    assert wait_until(outbound_types, "the queue") == {queue: "quorum" if remade_by == "its shovel" else "classic"}
    exchange(job.connect(GUEST, broker=quorum), job.connect(HOST, broker=quorum))


@on("rabbitmq")
def test_large_messages_do_not_wait_for_half_the_prefetch_to_be_acknowledged(job, monkeypatch):
    monkeypatch.setattr(Consumer, "keep_up", lambda self: None)  # Its timer would acknowledge them too.
    with closing(RabbitBackend(Settings(url=job.deployment.url))) as backend:
        next_message = read(backend, topic := new_topic())
        send(backend, topic, bytes(MIB), bytes(MIB), b"last")
        assert [len(next_message()) for _ in range(3)] == [MIB, MIB, 4]
        assert backend._consumers[topic]._acknowledged == 2
