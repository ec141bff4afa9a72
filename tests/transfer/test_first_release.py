"""A party on the first release, which runs that commit's own code, works with one on this."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np
import pytest

from federation import DuplicateTransferError, PeerAbortedError, Table
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.party import as_party
from testbed.first_release import first_release
from tests.audit.test_audit_log import log_of
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2, HOST3, KIB, MIB, measure_line, noise

PRELUDE = f"""
import json, os, sys, numpy as np, federation
from federation import Table
import federation.transfer  # Only the first release has it.
GUEST, HOST, MIB = {GUEST!r}, {HOST!r}, {MIB}
noise = lambda size, seed=0: np.random.default_rng(seed).integers(0, 1 << 64, size // 8, dtype=np.uint64)
fed = federation.connect(json.loads(sys.argv[1]))
"""
SIZES = [8, 100 * KIB, 6 * MIB]
SEND = f"""
for tag, size in enumerate({SIZES}):
    fed.remote(noise(size, tag), "array", tag, GUEST)
for tag in range(300):
    fed.remote(tag, "small", tag, GUEST)
fed.remote(Table.from_pairs(enumerate("abc"), 2), "table", 0, GUEST)
"""
RECEIVE = f"""
for tag, size in enumerate({SIZES}):
    assert np.array_equal(fed.get("array", tag, GUEST)[0], noise(size, tag))
assert [fed.get("small", tag, GUEST)[0] for tag in range(300)] == list(range(300))
assert list(fed.get("table", 0, GUEST)[0]) == list(enumerate("abc"))
"""


@contextmanager
def old_host(job, *parts, fails_with=None, **overrides):
    """Runs the program while the block does, and waits for its end."""
    program = "\n".join([PRELUDE, *map(textwrap.dedent, parts)])
    command = [sys.executable, "-c", program, json.dumps(job.config(HOST, **overrides), default=str)]
    environment = os.environ | {"PYTHONPATH": str(first_release())}
    with subprocess.Popen(command, cwd=job.folder, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield
            errors = process.communicate(timeout=200)[1]
        finally:
            process.kill()
    assert fails_with in errors if fails_with else process.returncode == 0, errors


def run_old_host(job, *parts, **options):
    with old_host(job, *parts, **options):
        pass


def send(fed, to=HOST):
    for tag, size in enumerate(SIZES):
        fed.remote(noise(size, tag), "array", tag, to)
    for tag in range(300):
        fed.remote(tag, "small", tag, to)
    fed.remote(Table.from_pairs(enumerate("abc"), 2), "table", 0, to)


def receive(fed, sender=HOST):
    for tag, size in enumerate(SIZES):
        assert np.array_equal(fed.get("array", tag, sender)[0], noise(size, tag))
    assert [fed.get("small", tag, sender)[0] for tag in range(300)] == list(range(300))
    assert list(fed.get("table", 0, sender)[0]) == list(enumerate("abc"))


def assert_logs_agree(job):
    assert reconcile([verify(log_of(job, party)) for party in (GUEST, HOST)]) == []


def test_they_run_a_job_in_both_directions(job):
    guest = job.connect(GUEST, window="2MiB")
    with old_host(job, "fed.barrier(0)", SEND, RECEIVE, "fed.destroy()", window="2MiB"):
        guest.barrier(0)
        send(guest)
        receive(guest)
        guest.destroy()
    assert_logs_agree(job)


def test_an_old_receiver_starts_after_the_sender_has_left(job):
    with job.connect(GUEST) as guest:
        send(guest)
    run_old_host(job, RECEIVE)


def test_a_new_receiver_starts_after_the_old_sender_has_left(job):
    run_old_host(job, SEND)
    receive(job.connect(GUEST))


@on("local")
def test_each_hears_of_the_others_abort_and_refusal(job):
    guest = job.connect(GUEST)
    with old_host(job, "fed.remote(0, 'ready', 0, GUEST); fed.get('never', 0, GUEST)", fails_with="aborted: no labels"):
        guest.get("ready", 0, HOST)
        guest.abort("no labels")
    run_old_host(job, "fed.abort('no rows')")
    with pytest.raises(PeerAbortedError, match="no rows"):
        job.connect(GUEST).get("never", 0, HOST)


@on("local")
def test_a_party_that_was_killed_on_the_first_release_goes_on_with_this(job):
    guest = job.connect(GUEST)
    send(guest)
    with old_host(job, "fed.get('small', 0, GUEST); fed.get('go', 0, GUEST); fed.flush()"):
        guest.flush()
        guest.remote(None, "go", 0, HOST)
        guest.close()
    run_old_host(job, SEND, "os._exit(0)")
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
    run_old_host(job, fails_with="is a version 2 ledger")
    receive(job.connect(HOST), GUEST)


@on("rabbitmq")
def test_it_gets_plain_values_while_the_others_get_shared_patches(job, proxy_to):
    job.shared["parties"] = [GUEST, HOST, HOST2, HOST3]
    guest = job.connect(GUEST, broker={"url": proxy_to(job.deployment.url, 12e6).url})
    others = [job.connect(HOST2), job.connect(HOST3)]
    measure_line(guest, others)
    program = """
        fed.remote(None, "hello", 0, GUEST)
        for tag in range(2):
            assert np.array_equal(fed.get("model", tag, GUEST)[0], noise(8 * MIB))
    """
    shared_before = sum(each.bytes_shared for each in guest.stats().values())
    with old_host(job, program):
        guest.get("hello", 0, HOST)
        for tag in range(2):
            guest.remote(noise(8 * MIB), "model", tag, guest.parties(), supersede=True)
            assert all(np.array_equal(fed.get("model", tag, GUEST)[0], noise(8 * MIB)) for fed in others)
            guest.flush()
    old, *new = (guest.stats()[as_party(party)] for party in (HOST, HOST2, HOST3))
    assert (old.bytes_saved, old.bytes_shared, old.resends) == (0, 0, 0)
    assert all(each.bytes_saved > 7 * MIB for each in new)
    assert sum(each.bytes_shared for each in new) - shared_before > 4 * MIB
