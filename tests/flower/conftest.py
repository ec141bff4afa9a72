import pytest

from tests.flower.sites import Sites


@pytest.fixture
def sites(job):
    yield (sites := Sites(job))
    sites.kill_all()
