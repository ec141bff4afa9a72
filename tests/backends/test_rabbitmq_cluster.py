"""Three nodes, any of which may be killed."""

import pytest

from federation import FederationError
from tests.cli.test_doctor import doctor
from tests.deployments import Deployment, Replicated
from tests.faults import assert_survives
from tests.jobs import GUEST, HOST
from tests.testbed.rabbitmq import RabbitCluster


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    cluster = RabbitCluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.kill()


@pytest.fixture
def cluster(running_cluster):
    running_cluster.restart_the_killed()
    return running_cluster


@pytest.fixture
def deployment(cluster):
    urls, admin_urls = [node.url for node in cluster.nodes], [node.admin_url for node in cluster.nodes]
    return Deployment(urls, [cluster], {"admin_url": admin_urls, "queue_type": "quorum"})


@pytest.mark.parametrize("victim", range(3))
def test_a_transfer_outlives_any_node(job, cluster, victim):
    """The sender is on the first node, the receiver and its queues' leaders are on the second."""
    urls = job.deployment.url
    assert_survives(job, cluster.nodes[victim].kill, host={"broker": {"url": urls[1:] + urls[:1], "admin_url": None}})


@pytest.mark.parametrize("victim", range(2))
def test_links_to_and_from_a_cluster_outlive_a_node(job, cluster, rabbit_node, victim):
    own = job.deployment.broker_for("10000") | {"routes": {"9999": rabbit_node.url}}
    other = {"queue_type": "quorum", "routes": {"10000": job.deployment.url}}
    job.deployment = Replicated([rabbit_node, cluster.nodes[0]])
    assert_survives(job, cluster.nodes[victim].kill, guest={"broker": other}, host={"broker": own})
    job.end()
    rabbit_node.delete_shovels()


def test_a_second_process_is_kept_out_before_and_after_a_node_returns(job, cluster):
    guest = job.connect(GUEST)
    cluster.nodes[0].kill()
    host = job.connect(HOST, timeouts={"connect": 60})
    guest.remote("after", "value", 0, HOST)
    assert host.get("value", 0, GUEST) == ["after"]
    guest.flush(60)
    for step in [lambda: None, cluster.restart_the_killed]:
        step()
        with pytest.raises(FederationError, match="another process|already"):
            job.connect(GUEST, state_dir=job.folder / "second")


def test_doctor_warns_of_classic_queues(job, cluster):
    assert "cluster" not in doctor(job)
    one_node = {"url": cluster.nodes[0].url, "admin_url": cluster.nodes[0].admin_url, "queue_type": "classic"}
    job.session += "-classic"
    assert doctor(job, broker=one_node)["cluster"].startswith("warning: the broker has 3 nodes")
