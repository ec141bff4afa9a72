"""Slices that other processes publish for a connection. tests/tables/test_spark.py has Spark do it."""

import pickle

import pyarrow as pa
import pytest

import federation
from federation import PeerAbortedError, Table
from federation.audit.verification import verify
from federation.codec.layout import ColumnsEntry
from federation.config.key_file import rotate_key_file
from federation.integrations.spark import publishing
from federation.tables.held import HeldColumns
from federation.wire.frames import Lane, Slice
from federation.wire.keys import PrivateKey
from mq_backends import BackendError
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, Workers, noise
from tests.taps import Tap, dropping
from tests.testbed.servers import wait_until

COLUMNS = pa.table({"x": noise(7 * MIB)})


class Spliced(HeldColumns):
    def __init__(self, workers):
        super().__init__(COLUMNS)
        self._workers = workers

    def write_to(self, stream, span, partitioner):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), self.schema) as writer:
            writer.write(COLUMNS)
        content, folder = sink.getvalue().to_pybytes(), publishing.upload_of(stream).scratch_folder()
        files = [folder / name for name in "abcd"]
        for file, part in zip(files, [content[:100], b"", content[100 : 3 * MIB], content[3 * MIB :]], strict=True):
            file.write_bytes(part)
        return ColumnsEntry(partitioner(self.count()), publishing.splice(stream, files, self._workers))


def exchange(job, workers):
    guest, host = job.connect(GUEST, window=4 * MIB), job.connect(HOST)
    guest.remote({"before": 1, "table": Table(Spliced(workers), 3), "after": noise(100)}, "value", 0, HOST)
    assert host.get("value", 0, GUEST)[0]["table"].to_arrow() == COLUMNS
    guest.flush()
    assert job.staged_bytes(GUEST, "out") == job.staged_bytes(GUEST, "scratch") == 0
    return guest.stats()[host.party]


def test_workers_publish_the_bulk_and_the_connection_next_to_nothing(job, monkeypatch):
    tap = Tap(job).install(monkeypatch.setattr)
    assert exchange(job, Workers()).bytes_sent > 7 * MIB
    assert sum(tap.sizes) < MIB


@on("local")
def test_workers_publish_within_a_run(job, monkeypatch):
    tap = Tap(job).install(monkeypatch.setattr)
    with federation.join(job.config(GUEST)) as guest, federation.join(job.config(HOST)) as host:
        job.wait_until_online(GUEST, HOST)
        guest.remote(Table(Spliced(Workers()), 3), "value", 0, HOST)
        assert host.get("value", 0, GUEST)[0].to_arrow() == COLUMNS
    assert sum(tap.sizes) < MIB


@on("local")
def test_the_connection_sends_what_workers_could_not(job, monkeypatch):
    def refuse(settings):
        raise BackendError("away")

    monkeypatch.setattr(publishing, "open_task_backend", refuse)
    assert exchange(job, Workers()).resends == 0


@on("local")
def test_the_connection_repairs_what_workers_sent_and_the_broker_lost(job, monkeypatch):
    tap = Tap(job).install(monkeypatch.setattr)
    monkeypatch.setattr(publishing, "_publish", lambda *_: True)
    assert exchange(job, Workers()).resends == 8
    assert tap.kinds.count(Slice) == 10


@on("local")
def test_workers_that_fail_leave_an_error_and_no_slices(job):
    def fail_after(function, task):
        function(task)
        raise RuntimeError

    guest, host = job.connect(GUEST), job.connect(HOST)
    with pytest.raises(RuntimeError):
        guest.remote(Table(Spliced(Workers(fail_after)), 3), "value", 0, HOST)
    with pytest.raises(PeerAbortedError, match="RuntimeError"):
        host.get("value", 0, GUEST)
    assert job.staged_bytes(GUEST, "out") == 0


@on("local")
def test_an_absent_peer_that_lists_an_old_key_opens_what_workers_sent(job, monkeypatch):
    """It reads the data topic first, and only the workers' own preambles are left there."""

    def is_connections_preamble(message):
        return message.lane is Lane.DATA and message.opened.is_optional

    def hold_control(message):
        if message.receiver == HOST and message.lane is Lane.CONTROL:
            wait_until(lambda: "keys" in kinds(), "the key to come by the data topic")

    def kinds():
        return [entry.kind for entry in verify(job.log_of(HOST)).entries]

    listed = [job.member(GUEST), job.member(HOST)]
    rotate_key_file(job.key_file(GUEST))
    tap = Tap(job, dropping(is_connections_preamble)).install(monkeypatch.setattr)
    tap.before_reading = hold_control
    tap.envelopes_of(HOST)  # While the guest's file ends in the key that it uses.
    with job.connect(GUEST) as guest:
        rotate_key_file(job.key_file(GUEST))  # The connection could not open an answer to this one.
        guest.remote(Table(Spliced(Workers()), 3), "value", 0, HOST)
    assert job.connect(HOST, parties=listed).get("value", 0, GUEST)[0].to_arrow() == COLUMNS
    assert (kinds().count("keys"), kinds().count("refusal")) == (1, 0)


@on("local")
def test_the_connection_sends_what_workers_have_no_key_for(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    job.key_file(GUEST).write_text(PrivateKey.generate().reveal())
    guest.remote(Table(Spliced(Workers()), 3), "value", 0, HOST)
    assert host.get("value", 0, GUEST)[0].to_arrow() == COLUMNS
    assert guest.stats()[host.party].resends == 0


@on("rabbitmq")
def test_a_task_does_not_show_the_brokers_login(job):
    tasks = []
    exchange(job, Workers(lambda function, task: tasks.append(pickle.dumps(task)) or function(task)))
    assert tasks
    assert not any(job.deployment.url.encode() in task for task in tasks)
