"""Here, `job` is joined in memory, and a test that uses it runs as one of its tasks."""

import atexit
from functools import partial
from inspect import signature

import pytest

from federation import Federation
from federation.protocol.receive import arrivals
from tests.jobs import GUEST, HOST, HOST2
from tests.protocol.pair import JobInMemory


@pytest.fixture
def job(tmp_path, monkeypatch):
    def register_unless_simulated(hook, *arguments, register=atexit.register, **options):
        """A connection in memory cannot close at exit, since its clock has stopped by then."""
        is_simulated = isinstance(getattr(hook, "__self__", None), Federation)
        return hook if is_simulated else register(hook, *arguments, **options)

    monkeypatch.setattr(atexit, "register", register_unless_simulated)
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
