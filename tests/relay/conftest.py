import itertools

import pytest

from federation.config import load_config
from federation.runtime.addressing import nodes_of, open_any
from tests.jobs import Job
from tests.relay_deployments import through
from tests.testbed.relay import RelayNode


class RelayedJob(Job):
    def __init__(self, node, folder):
        super().__init__(through(node), folder)
        self.node, self._backends = node, []

    def log_in(self, party, **overrides):
        self._backends.append(open_any(nodes_of(load_config(self.config(party, **overrides)))))
        return self._backends[-1]

    def end(self):
        for backend in self._backends:
            backend.close()
        super().end()


@pytest.fixture
def start_relay(tmp_path):
    """One of the test's own, with these arguments."""
    nodes, numbers = [], itertools.count()

    def start(*arguments, **options):
        nodes.append(RelayNode(tmp_path / f"relay{next(numbers)}", *arguments, **options))
        nodes[-1].start()
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()
        assert "Traceback" not in node.log()


@pytest.fixture
def job_at(tmp_path, start_relay):
    jobs = []
    yield lambda node: jobs.append(RelayedJob(node, tmp_path)) or jobs[-1]
    for job in jobs:
        job.end()
