"""A receiver that is short of descriptors or memory gives no value up for that."""

import errno

import numpy as np
import pytest

from federation import LimitError
from tests.faults import Failing
from tests.jobs import GUEST, HOST, HOST2, KIB

FETCHES = {
    "incoming": lambda fed, tag: next(fed.incoming())[3],
    "gather": lambda fed, tag: fed.gather("value", tag, [GUEST, HOST2], at_least=0, timeout=0).popitem()[1],
}


@pytest.mark.parametrize("call", FETCHES)
@pytest.mark.parametrize("error", [errno.EMFILE, errno.ENOMEM])
def test_a_value_that_cannot_be_opened_for_now_stays(job, call, error):
    job.shared["parties"], disk = [GUEST, HOST, HOST2], Failing("open", "/in/")
    guest, host = job.connect(GUEST), job.connect(HOST, disk=disk, staging={"keep_tags": 0})
    guest.remote(sent := np.random.default_rng(0).bytes(200 * KIB), "value", 0, HOST)
    guest.flush(60)
    disk.error = error
    with pytest.raises(LimitError, match=f"cannot read the staged value.*{GUEST}"):
        FETCHES[call](host, 0)
    disk.error = None
    assert FETCHES[call](host, 0) == sent


SHORTAGES = []


def build():
    if SHORTAGES:
        raise SHORTAGES.pop()
    return "built"


class Costly:
    def __reduce__(self):
        return build, ()


@pytest.mark.parametrize("call", FETCHES)
@pytest.mark.parametrize(
    "shortage",
    [
        MemoryError(),
        OSError(errno.EMFILE, ""),
        ImportError("cannot open x.so: Too many open files"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_so_does_one_that_cannot_be_decoded_for_now_and_its_sender_is_not_blamed(job, call, shortage):
    job.shared["parties"], allowed = [GUEST, HOST, HOST2], {"allow": [f"{__name__}.build"]}
    guest, host = job.connect(GUEST), job.connect(HOST, serialization=allowed, staging={"keep_tags": 0})
    guest.remote(Costly(), "value", 0, HOST)
    guest.flush(60)
    SHORTAGES.append(shortage)
    with pytest.raises(LimitError, match="cannot decode the value for now"):
        FETCHES[call](host, 0)
    assert FETCHES[call](host, 0) == "built"
    host.remote(None, "after any refusal", 0, GUEST)
    guest.get("after any refusal", 0, HOST)
    guest.flush(60)
