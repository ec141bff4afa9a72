"""Here, `job` is joined in memory, and a test that uses it runs as one of its tasks."""

from functools import partial
from inspect import signature

import pytest

from federation.protocol.receive import arrivals
from tests.jobs import GUEST, HOST, HOST2
from tests.protocol.pair import JobInMemory


@pytest.fixture
def job(tmp_path):
    job = JobInMemory(tmp_path)
    yield job
    job.end()


@pytest.fixture
def three(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    return job


@pytest.fixture
def limit_arrivals(monkeypatch):
    return partial(monkeypatch.setattr, arrivals, "MOST_ARRIVALS")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (job := pyfuncitem.funcargs.get("job")) is None:
        return None
    test = pyfuncitem.obj
    job.run(partial(test, **{name: pyfuncitem.funcargs[name] for name in signature(test).parameters}))
    return True
