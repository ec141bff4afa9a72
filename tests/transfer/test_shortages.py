"""A receiver that is short of descriptors gives no value up for that."""

import resource

import numpy as np

from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB

pytestmark = on("local")


def serve_with_few_descriptors(fed):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    held = [value for *_, value in fed.incoming()]
    return [(array[0], array[-1], array.nbytes) for array in held]


def test_a_server_holds_more_large_arrays_than_it_has_descriptors(job):
    host = job.spawn(serve_with_few_descriptors, HOST)
    with job.connect(GUEST) as guest:
        for tag in range(60):
            guest.remote(np.full(9 * MIB, tag, np.uint8), "value", tag, HOST)
        guest.flush(120)
    assert sorted(host.result()) == [(tag, tag, 9 * MIB) for tag in range(60)]
