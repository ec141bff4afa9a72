"""What is particular to Pulsar's geo-replication. The rest is in tests/transfer/test_replication.py."""

import re

import pytest

from federation import BrokerError
from mq_backends.admin import AdminApi
from tests.deployments import Replicated, on
from tests.jobs import ARBITER, GUEST, HOST, HOST2
from tests.testbed.pulsar import NEWEST, PulsarNode
from tests.testbed.servers import free_port, wait_until

pytestmark = on("pulsar_replicated")


def exchange(one, other):
    for sender, receiver in [(one, other), (other, one)]:
        sender.remote(str(sender.party), "greeting", 0, receiver.party)
        assert receiver.get("greeting", 0, sender.party) == [str(sender.party)]


def test_clusters_with_the_same_name_are_reported(job):
    own, far = job.deployment.servers
    with pytest.raises(BrokerError, match=f"10000 has the same name as ours, '{own.cluster}'"):
        job.connect(GUEST, broker={"routes": {"10000": f"{far.route}&cluster={own.cluster}"}})
    routes = {"10000": f"{far.route}&cluster=twin", "10001": f"pulsar://127.0.0.1:{free_port()}?cluster=twin"}
    job.shared["parties"] = [GUEST, HOST, HOST2]
    with pytest.raises(BrokerError, match="10001 has the same name as that of 10000"):
        job.connect(GUEST, broker={"routes": routes})


def test_clusters_that_share_a_name_work_when_the_routes_leave_it_out(job, tmp_path):
    own = job.deployment.servers[0]
    twin = PulsarNode(tmp_path / "twin", cluster=own.cluster, release=NEWEST)
    job.deployment = Replicated([own, twin])
    try:
        twin.start()
        exchange(job.connect(GUEST), job.connect(HOST))
        job.end()
    finally:
        twin.kill()


def test_a_named_cluster_is_used_but_never_pointed_elsewhere(job):
    far = job.deployment.servers[1]
    guest = job.connect(GUEST, broker={"routes": {"10000": f"{far.route}&cluster={far.cluster}"}})
    exchange(guest, job.connect(HOST))
    guest.close()
    elsewhere = f"pulsar://127.0.0.1:{free_port()}?cluster={far.cluster}"
    with pytest.raises(BrokerError, match="knows at another address"):
        job.connect(GUEST, broker={"routes": {"10000": elsewhere}})


def test_a_named_cluster_needs_no_login_if_our_broker_has_none_to_give_away(job):
    own, far = job.deployment.servers
    own.admin("PUT", "clusters/bare", {"brokerServiceUrl": far.url})
    exchange(job.connect(GUEST, broker={"routes": {"10000": f"{far.route}&cluster=bare"}}), job.connect(HOST))


@pytest.mark.parametrize(
    ("route", "complaint"),
    [
        ("{own}", "leads to our own broker"),
        ("http://127.0.0.1:1", "must start with pulsar://"),
        ("{far}?password=hunter2", "only the options"),
        ("{far}?cluster=../tenants", "cluster name"),
        ("{far}?admin_url=http://hunter2/path", "admin_url of the form http://host:port"),
        ("pulsar+ssl://localhost?admin_url=http://localhost", "admin_url of the form https://host:port"),
    ],
)
def test_a_route_that_cannot_work_is_refused(job, route, complaint):
    own, far = job.deployment.servers
    with pytest.raises(BrokerError, match=complaint) as raised:
        job.connect(GUEST, broker={"routes": {"10000": route.format(own=own.url, far=far.url)}})
    assert "hunter2" not in str(raised.value)


def test_an_unknown_cluster_setting_is_refused(job):
    with pytest.raises(BrokerError, match="knows no cluster named 'typo'"):
        job.connect(GUEST, broker={"cluster": "typo"})


def test_a_link_lasts_until_its_last_sender_has_left(job):
    job.shared["parties"] = [GUEST, HOST, ARBITER]
    guest, host, arbiter = job.connect(GUEST), job.connect(HOST), job.connect(ARBITER)
    exchange(guest, host)
    host.destroy()
    assert [name for name in job.deployment.servers[1].topics() if f"{job.session}-guest" in name]
    exchange(guest, arbiter)
    arbiter.destroy()
    guest.destroy()
    assert job.deployment.topics(job.session) == []


def test_a_late_receiver_does_not_wait_out_the_replicators_back_off(job):
    guest, log = job.connect(GUEST), job.deployment.servers[0].folder / "output.log"
    guest.remote("early", "value", 0, HOST)

    long_pause = re.compile(rf"{job.session}-host\S*-dtype \|.*retrying in [2-6]\d")
    wait_until(lambda: long_pause.search(log.read_text(errors="replace")), "a back-off of over 20 s", pause=0.2)
    assert job.connect(HOST).get("value", 0, GUEST, timeout=6) == ["early"]


def test_unmanaged_links_are_used_and_left_alone(job, monkeypatch):
    for party in (GUEST, HOST):
        job.connect(party).abort("only the links were wanted")
    methods, request = set(), AdminApi.request
    monkeypatch.setattr(AdminApi, "request", lambda *call: methods.add(call[1]) or request(*call))
    guest = job.connect(GUEST, broker={"manage_links": False})
    host = job.connect(HOST, broker={"manage_links": False, "admin_url": None, "routes": {}})
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert methods <= {"GET"}


def test_a_missing_unmanaged_namespace_is_named(job):
    with pytest.raises(BrokerError, match=f"public/default-fedbus-{job.session}-guest.*namespace is missing"):
        job.connect(GUEST, broker={"manage_links": False})
