"""What the first release's own code left in brokers, staging folders and logs still opens. tests/golden has samples."""

import numpy as np
import pytest

from federation import DuplicateTransferError, PeerAbortedError, Table
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.config.key_file import rotate_key_file
from tests.audit.test_audit_log import log_of
from tests.deployments import on
from tests.first_release import run_both_old, run_old
from tests.jobs import GUEST, HOST, KIB, MIB, noise

SIZES = [8, 100 * KIB, 6 * MIB]
SEND = f"""
for tag, size in enumerate({SIZES}):
    fed.remote(noise(size, tag), "array", tag, fed.parties())
for tag in range(300):
    fed.remote(tag, "small", tag, fed.parties())
fed.remote(Table.from_pairs(enumerate("abc"), 2), "table", 0, fed.parties())
"""


def send(fed):
    for tag, size in enumerate(SIZES):
        fed.remote(noise(size, tag), "array", tag, HOST)
    for tag in range(300):
        fed.remote(tag, "small", tag, HOST)
    fed.remote(Table.from_pairs(enumerate("abc"), 2), "table", 0, HOST)


def receive(fed, sender=HOST):
    for tag, size in enumerate(SIZES):
        assert np.array_equal(fed.get("array", tag, sender)[0], noise(size, tag))
    assert [fed.get("small", tag, sender)[0] for tag in range(300)] == list(range(300))
    assert list(fed.get("table", 0, sender)[0]) == list(enumerate("abc"))


def assert_logs_agree(job):
    assert reconcile([verify(log_of(job, party)) for party in (GUEST, HOST)]) == []


def test_values_that_the_first_release_left_in_the_broker_arrive(job):
    run_old(job, HOST, SEND)
    receive(job.connect(GUEST))


@on("local")
def test_an_abort_that_the_first_release_left_in_the_broker_is_heard(job):
    run_old(job, HOST, "fed.abort('no rows')")
    with pytest.raises(PeerAbortedError, match="no rows"):
        job.connect(GUEST).get("never", 0, HOST)


@on("local")
def test_a_job_that_was_killed_on_the_first_release_goes_on_with_this(job):
    run_both_old(
        job,
        SEND + "fed.flush(); fed.remote(None, 'go', 0, HOST)",
        "fed.get('small', 0, GUEST); fed.get('go', 0, GUEST)",
    )
    run_old(job, HOST, SEND, "os._exit(0)")
    job.deployment.servers[0].purge(job.session)
    guest, host = job.connect(GUEST), job.connect(HOST, resume=True)
    receive(host, GUEST)
    receive(guest)
    host.flush()
    host.close()
    with pytest.raises(DuplicateTransferError, match="earlier process"):
        job.connect(HOST).remote(1, "small", 0, GUEST)
    assert_logs_agree(job)


@on("local")
def test_the_first_release_refuses_a_folder_of_this_one_and_leaves_it_whole(job):
    with job.connect(GUEST) as guest, job.connect(HOST):
        send(guest)
        guest.flush()
    run_old(job, HOST, fails_with="is a version 2 ledger")
    receive(job.connect(HOST), GUEST)


@on("local")
def test_the_first_release_asks_for_an_upgrade_when_given_newer_files(job):
    run_old(job, HOST, version=2, egress=[], fails_with="reads party files up to version 1; upgrade it")
    rotate_key_file(job.key_file(HOST))
    run_old(job, HOST, fails_with="reads version 1 keys only; upgrade it")
