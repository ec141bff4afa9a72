import gc
import os
import re
from pathlib import Path

import pytest
from hypothesis import settings

from tests.jobs import Job
from tests.testbed.proxy import Proxy

pytest_plugins = ["tests.deployments", "tests.pulsar_deployments", "tests.relay_deployments"]

GROUPS = {
    r"test_pulsar\.py": "own-pulsar",
    r"test_pulsar_tls\.py": "pulsar-tls",
    r"test_pulsar_cluster\.py": "pulsar-cluster",
    r"test_rabbitmq_(cluster|tls|oldest|redelivery)\.py": "own-rabbitmq",
    "pulsar": "pulsar",
    "spark": "spark",
    "rabbit": "rabbitmq",
}
"""By a test's id and fixtures. The files start brokers of their own, so they need not wait in the longest queues."""

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs several workers. Tests that need the same server go to one, so that it is started once."""
    for item in items:
        needs = " ".join([item.nodeid, *item.fixturenames])
        group = next((group for pattern, group in GROUPS.items() if re.search(pattern, needs)), None)
        if group and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """Otherwise every full collection would walk through all the libraries that the tests import."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))


@pytest.fixture(autouse=True)
def _no_proxy_for_our_servers(monkeypatch):
    """The machine's own proxy may be needed to install programs."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    monkeypatch.setenv("no_proxy", ",".join(filter(None, [listed, "localhost,127.0.0.1"])))


@pytest.fixture
def job(deployment, tmp_path):
    job = Job(deployment, tmp_path)
    yield job
    job.end()


@pytest.fixture
def samples():
    """The folder of public sample files."""
    if not (folder := os.environ.get("FEDBUS_TEST_DATA")):
        pytest.skip("FEDBUS_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def proxy_to():
    proxies = []
    yield lambda *arguments: proxies.append(Proxy(*arguments)) or proxies[-1]
    for proxy in proxies:
        proxy.close()
