"""A slow line to a real broker, whose client has queues of its own, holds nobody back."""

import numpy as np
import pytest

from tests.deployments import NETWORKED, on
from tests.jobs import GUEST, HOST, KIB, MIB, in_background, noise
from tests.testbed.proxy import Proxy


@on(*NETWORKED)
@pytest.mark.parametrize("slow_end", [GUEST, HOST])
def test_a_shorter_value_overtakes_a_long_one_on_a_slow_line(job, slow_end):
    proxy = Proxy(job.deployment.url, 4 * MIB)
    try:
        guest, host = (
            job.connect(each, broker={"url": proxy.url} if each == slow_end else {}) for each in (GUEST, HOST)
        )
        guest.remote(noise(60 * MIB), "long", 0, HOST)
        guest.remote(noise(1100 * KIB), "short", 0, HOST)
        host.get("short", 0, GUEST)
        assert host.stats()[guest.party].bytes_received < 20 * MIB
    finally:
        job.end()
        proxy.close()


@on("rabbitmq")
def test_a_sender_on_a_thin_line_is_not_taken_for_lost_by_those_it_has_yet_to_serve(job):
    clients = [f"client:{number}" for number in range(12)]
    job.shared |= {"parties": [GUEST, *clients], "max_message_size": "64KiB"}
    proxy = Proxy(job.deployment.url, 200 * KIB)
    try:
        guest = job.connect(GUEST, broker={"url": proxy.url})
        # One message for each of them takes longer than they would wait.
        waits = [in_background(job.connect(each, timeouts={"peer": 3}).get, "model", 0, GUEST) for each in clients]
        job.wait_until_online(GUEST, *clients)
        guest.remote(noise(160 * KIB), "model", 0, clients)
        assert all(np.array_equal(wait.result(120)[0], noise(160 * KIB)) for wait in waits)
    finally:
        job.end()
        proxy.close()
