"""Deployments on Apache Pulsar."""

import os

import pytest

from tests.deployments import Deployment, Replicated
from tests.testbed.pulsar import PulsarNode


@pytest.fixture(scope="session")
def pulsar_node(start_server):
    return start_server(PulsarNode)


@pytest.fixture(scope="session")
def far_pulsar_node(start_server):
    return start_server(PulsarNode)


@pytest.fixture(scope="session")
def pulsar(request):
    if url := os.environ.get("FEDBUS_TEST_PULSAR_URL"):
        admin_url = os.environ.get("FEDBUS_TEST_PULSAR_ADMIN_URL")
        return Deployment(url, settings={"admin_url": admin_url} if admin_url else {})
    node = request.getfixturevalue("pulsar_node")
    return Deployment(node.url, [node], {"admin_url": node.admin_url})


@pytest.fixture(scope="session")
def pulsar_replicated(pulsar_node, far_pulsar_node):
    return Replicated([pulsar_node, far_pulsar_node])
