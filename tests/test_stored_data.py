"""What earlier releases left in brokers, staging folders and logs still opens. tests/golden has samples."""

import numpy as np
import pytest

from federation import ConfigError, DuplicateTransferError, PeerAbortedError, Table
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.config.key_file import rotate_key_file
from tests.audit.test_audit_log import log_of
from tests.deployments import BROKERS, REPLICATED, on
from tests.jobs import GUEST, HOST, KIB, MIB, in_background, noise
from tests.releases import run_both_old, run_old
from tests.testbed.releases import COMMITS

each_release = pytest.mark.parametrize("release", COMMITS)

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


@each_release
@on("local", *BROKERS, *REPLICATED)
def test_values_that_an_earlier_release_left_in_the_broker_arrive(job, release):
    run_old(job, HOST, SEND, release=release)
    receive(job.connect(GUEST))


@on("local")
def test_an_abort_that_the_first_release_left_in_the_broker_is_heard(job):
    run_old(job, HOST, "fed.abort('no rows')")
    with pytest.raises(PeerAbortedError, match="no rows"):
        job.connect(GUEST).get("never", 0, HOST)


@each_release
@on("local")
def test_a_job_that_was_killed_on_an_earlier_release_goes_on_with_this(job, release):
    run_both_old(
        job,
        SEND + "fed.flush(); fed.remote(None, 'go', 0, HOST)",
        "fed.get('small', 0, GUEST); fed.get('go', 0, GUEST)",
        release,
    )
    run_old(job, HOST, SEND, "os._exit(0)", release=release)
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
    run_old(job, HOST, fails_with="is a version 3 ledger")
    receive(job.connect(HOST), GUEST)


@on("local")
def test_the_first_release_asks_for_an_upgrade_when_given_newer_files(job):
    run_old(job, HOST, version=2, egress=[], fails_with="reads party files up to version 1; upgrade it")
    rotate_key_file(job.key_file(HOST))
    run_old(job, HOST, fails_with="reads version 1 keys only; upgrade it")


@on("local")
def test_values_that_version_1_of_the_wire_signed_together_arrive_from_the_broker(job):
    """They share a signature only while the receiver answers, so it is stopped halfway."""
    stops = "fed.get('go', 0, HOST); fed.remote(0, 'gone', 0, HOST); fed.flush(); os._exit(0)"
    waits = "fed.remote(0, 'go', 0, GUEST); fed.get('gone', 0, GUEST); import time; time.sleep(1)"
    job.config(GUEST)
    guest = in_background(run_old, job, GUEST, stops, release="0.2")
    run_old(job, HOST, waits, SEND, "fed.abort('done')", release="0.2")
    guest.result()
    receive(job.connect(GUEST))
    assert any(entry.batch for entry in verify(log_of(job, GUEST)).entries)


@on("local")
def test_a_value_that_the_last_release_superseded_is_not_sent_again_by_a_resumed_job(job):
    send = "for tag in 1, 2: fed.remote(tag, 'model', tag, HOST, supersede=True)"
    run_old(job, GUEST, send, "os._exit(0)", release="0.2")
    job.deployment.servers[0].purge(job.session)
    guest, host = job.connect(GUEST, resume=True), job.connect(HOST)
    guest.remote(1, "model", 1, HOST, supersede=True)
    assert host.latest("model", GUEST) == ("2", 2)
    with pytest.raises(PeerAbortedError, match="superseded"):
        host.get("model", 1, GUEST)


@on("local")
def test_a_live_peer_on_the_last_release_is_told_apart_and_must_upgrade(job):
    job.shared["timeouts"] |= {"join": 20, "peer": 20}
    guest, waits = job.connect(GUEST), "fed.get('never', 0, GUEST)"
    old = in_background(run_old, job, HOST, waits, release="0.2", fails_with="its wire format is version 2")
    with pytest.raises(ConfigError, match="version 1, and ours is 2, so the peer must upgrade"):
        guest.get("never", 0, HOST)
    old.result()
