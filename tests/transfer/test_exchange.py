"""The contract, on every deployment, while nothing goes wrong."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from federation import Party, Table
from tests.deployments import ALL
from tests.jobs import ARBITER, GUEST, HOST, KIB, MIB, Job, noise


def test_values_are_fetched_in_any_order(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    for tag in range(3):
        guest.remote(tag, "small", tag, HOST)
        guest.remote(noise(3 * MIB, tag), "large", tag, HOST)
        guest.remote(Table.from_pairs(enumerate(noise(2 * MIB, tag).reshape(1024, -1))), "table", tag, HOST)
    for tag in ["2", "0", "1"]:
        [table], [large], [small] = (host.get(name, tag, GUEST) for name in ["table", "large", "small"])
        assert small == int(tag)
        assert (large == noise(3 * MIB, small)).all()
        assert (np.concatenate([row for _, row in table]) == noise(2 * MIB, small)).all()


def test_one_value_reaches_several_parties_two_of_which_share_an_id(job):
    job.shared["parties"] = [HOST, GUEST, ARBITER]
    guest, host, arbiter = job.connect(GUEST), job.connect(HOST), job.connect(ARBITER)
    assert guest.parties() == guest.parties("arbiter", "host") == [Party("host", 10000), Party("arbiter", 10000)]
    assert guest.parties("guest") == []
    guest.remote(noise(3 * MIB), "model", 0, guest.parties())
    host.remote("next door", "note", 0, ARBITER)
    assert all((fed.get("model", 0, GUEST)[0] == noise(3 * MIB)).all() for fed in [host, arbiter])
    assert arbiter.get("note", 0, HOST) == ["next door"]
    guest.flush(60)
    assert job.staged_bytes(GUEST, "out") == 0


def send_and_leave(fed):
    fed.remote(noise(10 * MIB), "large", 0, HOST)
    fed.remote("small", "small", 0, HOST)


def test_a_sender_may_exit_before_its_receiver_starts(job):
    job.spawn(send_and_leave, GUEST).result()
    host = job.connect(HOST)
    assert host.get("small", 0, GUEST) == ["small"]
    assert (host.get("large", 0, GUEST)[0] == noise(10 * MIB)).all()


def test_two_sessions_share_a_broker_and_a_state_dir(job):
    other = Job(job.deployment, job.folder)
    try:
        for each in (job, other):
            each.connect(GUEST).remote(each.session, "which", 0, HOST)
        for each in (other, job):
            assert each.connect(HOST).get("which", 0, GUEST) == [each.session]
    finally:
        other.end()


def test_topics_do_not_grow_with_partitions(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    topics = []
    for partitions in (1, 600):
        guest.remote(Table.from_pairs(list(enumerate(range(1000))), partitions), "table", partitions, HOST)
        assert host.get("table", partitions, GUEST)[0].partitions == partitions
        guest.flush(60)
        topics.append(sorted(job.deployment.topics(job.session)))
    assert topics[0] == topics[1] != []


@pytest.mark.parametrize(
    ("deployment", "size"), [("local", KIB), *((name, 20 * MIB) for name in ALL)], indirect=["deployment"]
)
def test_arrays_are_the_senders_to_change_and_the_receivers_to_keep(job, size):
    guest, host, array = job.connect(GUEST), job.connect(HOST), noise(size)
    guest.remote(array, "array", 0, HOST)
    array[:] = 0
    [received] = host.get("array", 0, GUEST)
    guest.destroy()
    host.close()
    host.destroy()
    received += 1
    assert (received == noise(size) + 1).all()
    assert job.deployment.topics(job.session) == list(job.folder.glob("state/staging/*")) == []


def test_many_threads_share_a_connection(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    with ThreadPoolExecutor(16) as pool:
        fetched = [pool.submit(host.get, "value", tag, GUEST) for tag in range(8)]
        list(pool.map(lambda tag: guest.remote(noise(2 * MIB, tag), "value", tag, HOST), range(8)))
        assert all((each.result()[0] == noise(2 * MIB, tag)).all() for tag, each in enumerate(fetched))
