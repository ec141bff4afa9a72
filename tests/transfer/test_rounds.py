"""A real broker copies a model for several receivers, and a real line is found slow."""

import pytest

from tests.deployments import NETWORKED, SHARED, on
from tests.jobs import ARBITER, KIB, MIB, noise
from tests.rounds import CLIENTS, LINE, assert_only_changes_travel, share_sent


def join(job, **arbiter):
    job.shared["parties"] = [ARBITER, *CLIENTS]
    feds = [job.connect(ARBITER, **arbiter), *map(job.connect, CLIENTS)]
    feds[0].remote(None, "hello", 0, CLIENTS)
    job.wait_until_online(ARBITER, *CLIENTS)
    return feds


@on(*SHARED)
@pytest.mark.parametrize("size", [200 * KIB, 12 * MIB])
def test_a_value_for_several_is_uploaded_once(job, size):
    arbiter, *clients = join(job)
    assert 1 < share_sent(arbiter, clients, noise(size), 0) < 1.05
    assert all(each.bytes_sent > size and not each.resends for each in arbiter.stats().values())


@on(*NETWORKED)
def test_the_line_itself_carries_one_copy(job, proxy_to):
    line = proxy_to(job.deployment.url)
    arbiter, *clients = join(job, broker={"url": line.url})
    share_sent(arbiter, clients, noise(12 * MIB), 0)
    assert 12 * MIB < line.uploaded < 13 * MIB


@on(*NETWORKED)
def test_on_a_slow_line_only_what_changed_travels(job, proxy_to):
    arbiter, *clients = join(job, broker={"url": proxy_to(job.deployment.url, LINE).url})
    assert_only_changes_travel(job, arbiter, clients)
