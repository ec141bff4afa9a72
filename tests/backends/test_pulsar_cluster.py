"""Two brokers behind a proxy, and namespaces whose policies are not the defaults."""

import uuid
from contextlib import closing, suppress
from functools import partial

import pulsar
import pytest

from federation import BrokerError
from mq_backends.admin import AdminApi
from tests.backends.test_pulsar_replication import exchange
from tests.cli.test_doctor import doctor
from tests.deployments import Deployment, Replicated
from tests.jobs import GUEST, HOST
from tests.testbed.pulsar import NEWEST, PulsarNode
from tests.testbed.pulsar_cluster import PulsarCluster
from tests.testbed.servers import free_port, wait_until


def serves(url):
    """On a busy machine, a new cluster's first subscription takes longer than fedbus waits."""
    with closing(pulsar.Client(url)) as client, suppress(pulsar.PulsarException):
        client.subscribe("first", uuid.uuid4().hex).close()
        return True
    return False


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    cluster = PulsarCluster(tmp_path_factory.mktemp("cluster"))
    far = PulsarNode(tmp_path_factory.mktemp("far"), release=NEWEST)
    try:
        far.start(wait=False)
        cluster.start()
        far.wait_until_ready()
        for url in cluster.proxy_url, cluster.second_url:
            wait_until(partial(serves, url), "the cluster's first subscription", 180)
        yield cluster, far
    finally:
        cluster.kill()
        far.kill()


@pytest.fixture
def cluster(servers):
    return servers[0]


@pytest.fixture
def deployment(cluster):
    return Deployment(cluster.url, [cluster], {"admin_url": cluster.admin_url})


@pytest.fixture
def namespace(job, cluster):
    """The admin path of a namespace that is the job's own."""
    cluster.admin("PUT", path := f"namespaces/public/{job.session}")
    job.deployment.settings["namespace"] = job.session
    return path


@pytest.fixture
def statuses(monkeypatch):
    seen, ask = [], AdminApi._ask
    monkeypatch.setattr(AdminApi, "_ask", lambda *call: seen.append(answer := ask(*call)) or answer)
    return lambda: {status for status, _, _ in seen}


def run_and_destroy(job, guest_broker, host_broker):
    guest, host = job.connect(GUEST, broker=guest_broker), job.connect(HOST, broker=host_broker)
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


def test_through_a_proxy(job, cluster):
    proxied = {"url": cluster.proxy_url, "admin_url": cluster.proxy_admin_url}
    run_and_destroy(job, proxied, proxied)


def test_admin_calls_reach_the_broker_that_owns_a_topic(job, cluster, statuses):
    cluster.admin("PUT", "namespaces/public/one-owner", {"bundles": {"numBundles": 1}})
    job.deployment.settings["namespace"] = "one-owner"
    run_and_destroy(job, {}, {"url": cluster.second_url, "admin_url": cluster.second_admin_url})
    assert 307 in statuses()


def test_a_node_that_is_down_is_passed_over(job, cluster):
    nodes = {"url": [f"pulsar://127.0.0.1:{free_port()}", cluster.second_url]}
    run_and_destroy(job, nodes, nodes)


@pytest.mark.parametrize("is_proxied", [False, True])
def test_replication_to_and_from_a_cluster(job, servers, is_proxied):
    job.deployment, cluster = Replicated(servers), servers[0]
    route = f"{cluster.proxy_url}?admin_url={cluster.proxy_admin_url}"
    if not is_proxied:
        admin_url = cluster.second_admin_url.replace("//", f"//127.0.0.1:{free_port()},")
        route = [f"pulsar://127.0.0.1:{free_port()}?admin_url={admin_url}", cluster.second_url]
    run_and_destroy(job, {"admin_url": cluster.second_admin_url}, {"routes": {"9999": route}})


def test_partitioned_topics_are_refused_at_once_with_the_remedy(job, cluster, namespace):
    partitioned = {"allowAutoTopicCreation": True, "topicType": "partitioned", "defaultNumPartitions": 2}
    cluster.admin("POST", f"{namespace}/autoTopicCreation", partitioned)
    with pytest.raises(BrokerError, match="creates partitioned topics.*set-auto-topic-creation"):
        job.connect(GUEST, timeouts={"connect": 600})
    cluster.admin("DELETE", f"{namespace}/autoTopicCreation")
    exchange(job.connect(GUEST), job.connect(HOST))


def test_a_refused_subscription_is_explained(job, cluster, namespace):
    cluster.admin("POST", f"{namespace}/autoSubscriptionCreation", {"allowAutoSubscriptionCreation": False})
    with pytest.raises(BrokerError, match=f"set-auto-subscription-creation public/{job.session}"):
        job.connect(GUEST)


def test_doctor_finds_policies_that_drop_messages(job, cluster, namespace):
    assert doctor(job)["policies"].startswith("ok")
    cluster.admin("POST", f"{namespace}/messageTTL", 600)
    cluster.admin("POST", f"{namespace}/subscriptionExpirationTime", 5)
    cluster.admin("POST", f"{namespace}/backlogQuota", {"limitSize": 1 << 30, "policy": "consumer_backlog_eviction"})
    found = doctor(job)["policies"]
    assert found.startswith("warning")
    assert all(loss in found for loss in ("waited 600 s", "read for 5 min", "oldest messages"))
