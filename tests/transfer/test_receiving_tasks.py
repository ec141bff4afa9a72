"""Slices that other processes receive for a connection. tests/tables/test_spark.py has Spark do it."""

import os
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import federation
from federation import LimitError, TransferTimeoutError
from federation.config.key_file import rotate_key_file
from federation.integrations.spark import receiving
from federation.integrations.spark.receiving import ExecutorReceiving
from federation.integrations.spark.spool import CONTROL_BYTES, collect
from federation.storage.store import StagedFile
from federation.wire.frames import Slice
from tests.deployments import SHARED, on
from tests.faults import watch_opened_slices
from tests.jobs import GUEST, HOST, MIB, Workers, in_background, noise, processes
from tests.taps import Tap
from tests.testbed.servers import wait_until

VALUE = np.concatenate([noise(7 * MIB), np.zeros(MIB // 2, np.uint64)])


def run_apart(function, *arguments):
    process = processes.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(autouse=True)
def _workers_as_engine(monkeypatch):
    monkeypatch.setattr("federation.integrations.spark.receiving.executors_of", lambda engine: engine)


@pytest.fixture
def opened_here(job, monkeypatch):
    return watch_opened_slices(job, monkeypatch)


def exchange(job, workers, **options):
    guest, host = job.connect(GUEST, window=4 * MIB), job.connect(HOST, workers, **options)
    sending = in_background(guest.remote, VALUE, "value", 0, HOST)
    assert np.array_equal(host.get("value", 0, GUEST)[0], VALUE)
    sending.result(60)
    guest.flush()
    return guest, host


def test_workers_receive_the_slices_and_the_connection_opens_none(job, opened_here):
    for ended in [in_background(fed.destroy) for fed in exchange(job, Workers(run_apart))]:
        ended.result(120)
    assert opened_here == []
    assert job.deployment.topics(job.session) == []


@on("local")
def test_workers_receive_within_a_run(job, opened_here):
    with (
        federation.join(job.config(GUEST)) as guest,
        federation.join(job.config(HOST), engine=Workers(run_apart)) as host,
    ):
        guest.remote(VALUE, "value", 0, HOST)
        assert np.array_equal(host.get("value", 0, GUEST)[0], VALUE)
    assert opened_here == []


@on("local")
def test_the_connection_neither_reads_nor_writes_a_slice(job, monkeypatch):
    with job.connect(GUEST) as guest:
        guest.remote(VALUE, "value", 0, HOST)
    sizes, read, write = [], StagedFile.read, StagedFile.write
    monkeypatch.setattr(
        StagedFile, "write", lambda *place, **how: sizes.append(sum(map(len, place[2:]))) or write(*place, **how)
    )
    monkeypatch.setattr(StagedFile, "read", lambda *place: sizes.append(len(content := read(*place))) or content)
    assert np.array_equal(job.connect(HOST, Workers(run_apart)).get("value", 0, GUEST)[0], VALUE)
    assert 0 < max(sizes) < CONTROL_BYTES
    assert VALUE.nbytes < job.staged_bytes(HOST, "in") < VALUE.nbytes + MIB


@on("local")
def test_workers_learn_a_key_that_changes_among_the_slices(job, opened_here):
    listed = [job.member(GUEST), job.member(HOST)]
    for tag in range(2):
        with job.connect(GUEST) as guest:
            guest.remote(VALUE, "value", tag, HOST)
        rotate_key_file(job.key_file(GUEST))

    def run(function, task):
        if function is collect:  # As if the control topic had yet to be read.
            task = replace(task, successions={})
        return run_apart(function, task)

    host = job.connect(HOST, Workers(run), parties=listed)
    assert all(np.array_equal(host.get("value", tag, GUEST)[0], VALUE) for tag in range(2))
    assert opened_here == []


def die_at_second(method, marker, function, task):
    calls, original = [], getattr(StagedFile, method)

    def dying(*arguments):
        calls.append(original(*arguments))
        if len(calls) == 2 and not marker.exists():
            marker.touch()
            os._exit(1)

    setattr(StagedFile, method, dying)
    function(task)


@on(*SHARED)
@pytest.mark.parametrize("method", ["write", "move_to"], ids=["before its note", "before the acknowledgement"])
def test_a_killed_worker_loses_nothing(job, tmp_path, opened_here, method):
    exchange(job, Workers(partial(run_apart, die_at_second, method, tmp_path / "killed")))
    assert (tmp_path / "killed").exists()
    assert opened_here == []
    wait_until(lambda: job.staged_bytes(HOST, "spool") == 0, "an empty spool")


@on("local", "rabbitmq")
def test_tasks_that_run_twice_at_once_or_late_mix_nothing(job):
    tasks = []

    def speculate(function, task):
        tasks.append((function, task))
        return [run.result(60) for run in [in_background(run_apart, function, task) for _ in range(2)]]

    guest, host = exchange(job, Workers(speculate))
    assert [run_apart(*task) for task in tasks[:1] + tasks[-1:]] == [0, 0]
    guest.remote(VALUE[::-1], "value", 1, HOST)
    assert np.array_equal(host.get("value", 1, GUEST)[0], VALUE[::-1])


@on("local")
def test_the_connection_receives_what_workers_cannot(job, caplog, opened_here):
    def fail(function, task):
        raise RuntimeError("patient 1234")

    exchange(job, Workers(fail))
    assert sum(opened_here) > 7 * MIB
    assert "the executors receive nothing, so the driver does" in caplog.text
    assert "patient" not in caplog.text


@on("local")
def test_a_damaged_slice_is_dropped_and_repaired(job, monkeypatch, caplog):
    damaged = []

    def damage_one(tapped):
        message = tapped.raw
        if len(message) > MIB // 2 and not damaged:
            damaged.append(message := message[:-1] + bytes([message[-1] ^ 1]))
        return [message]

    Tap(job, damage_one).install(monkeypatch.setattr)
    exchange(job, Workers(run_apart))
    assert "it was forged or altered" in caplog.text


@on("local")
def test_workers_keep_to_the_staging_limit(job):
    with pytest.raises(LimitError, match="staging.limit"):
        exchange(job, Workers(run_apart), staging={"limit": 4 * MIB})
    wait_until(lambda: job.staged_bytes(HOST, "spool") == job.staged_bytes(HOST, "in") == 0, "empty staging")


@on("local")
def test_workers_leave_to_the_connection_what_would_overfill_the_spool(job, monkeypatch):
    spooled, deliver, zeros = [], ExecutorReceiving._deliver, np.zeros(40 * MIB, np.uint8)
    monkeypatch.setattr(
        ExecutorReceiving, "_deliver", lambda ferry: spooled.append(job.staged_bytes(HOST, "spool")) or deliver(ferry)
    )
    caller, is_queued = threading.current_thread(), threading.Event()

    def hold_until_queued(message):
        """So that the slices, which shrink to next to nothing, share a message."""
        assert threading.current_thread() is caller or is_queued.wait(60)
        return [message.raw]

    tap = Tap(job, hold_until_queued).install(monkeypatch.setattr)
    with job.connect(GUEST) as guest:
        guest.remote(zeros, "value", 0, HOST)
        is_queued.set()
    assert max(message.kinds.count(Slice) for message in tap.sent) > 4
    assert np.array_equal(job.connect(HOST, Workers(run_apart), window=4 * MIB).get("value", 0, GUEST)[0], zeros)
    assert 0 < max(spooled) < 4 * MIB


def spool_and_die(fed):
    receiving.executors_of = lambda engine: engine
    ExecutorReceiving._deliver = lambda _: os._exit(1) if threading.current_thread().name == "has collected" else 0

    def run(function, task):
        threading.current_thread().name = "has collected"
        while sum(task.spool.file(name).size() for name in task.spool.names()) <= MIB:
            collect(task)  # It ends whenever the sender pauses.

    with pytest.raises(TransferTimeoutError):  # From this call on, it has an engine.
        fed.get("never", 0, GUEST, timeout=0, engine=Workers(run))
    fed.remote(None, "ready", 0, GUEST)
    fed.get("never", 0, GUEST)


@on("local")
def test_a_restarted_connection_takes_in_what_the_workers_of_the_last_one_received(job):
    guest, host = job.connect(GUEST), job.spawn(spool_and_die, HOST)
    guest.get("ready", 0, HOST)
    guest.remote(VALUE, "value", 0, HOST)
    host.process.join(60)
    assert job.staged_bytes(HOST, "spool") > MIB
    guest.abort("nobody is left to repair it")
    assert np.array_equal(job.connect(HOST).get("value", 0, GUEST)[0], VALUE)
