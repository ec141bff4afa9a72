"""Whatever fails halfway lets go of all that it took, even while its error is still held."""

import asyncio
import builtins
import errno
import fcntl
import io
import itertools
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
import yaml
from click.testing import CliRunner
from pyarrow import fs

import federation
from federation import ConfigError, FederationError, PeerLostError, Table
from federation.audit.background import RecordFileWriter
from federation.cli.launching import Launch, run_together
from federation.cli.receive import receive
from federation.config import load_config
from federation.config.key_file import create_key_file, read_key_file
from federation.files import Files
from federation.runtime.addressing import Topics, nodes_of, open_any
from federation.runtime.system import System
from federation.staging import PlasmaQueue
from federation.staging.area import staging_folder
from federation.storage.store import StagedFile
from federation.tables.files.location import Location
from federation.tables.tsv.file import TsvFile
from federation.wire.frames import Lane
from mq_backends.local import LocalBackend
from tests.deployments import SHARED, on
from tests.faults import Failing
from tests.jobs import GUEST, HOST, HOST2, MIB, Workers, noise
from tests.testbed.servers import wait_until

_THREADS = [(threading.Thread, "start")]
_CALLS = [
    *((os, name) for name in ("open", "pwrite", "fsync", "mkfifo", "mkdir", "rename", "replace", "link", "statvfs")),
    (io, "open"),
    (builtins, "open"),
    (fcntl, "flock"),
    *_THREADS,
]


class Fault:
    """In its block, this thread's n-th request for a file or a thread fails. It keeps the error that ends the block."""

    def __init__(self, number, calls=_CALLS):
        self._left, self._calls, self._thread = number, calls, threading.current_thread()
        self.failed = self.error = None

    def __enter__(self):
        self._patch = pytest.MonkeyPatch()
        for owner, name in self._calls:
            self._patch.setattr(owner, name, self._failing(name, getattr(owner, name)))
        return self

    def __exit__(self, kind, error, traceback):
        self._patch.undo()
        self.error = error
        return self.failed is not None and isinstance(error, Exception)

    def _failing(self, name, real):
        def call(*arguments, **options):
            if threading.current_thread() is self._thread:
                self._left -= 1
                if self._left == -1:
                    self.failed = name, arguments[0]
                    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    raise RuntimeError("can't start new thread") if name == "start" else full
            return real(*arguments, **options)

        return call


def faults(calls=_CALLS):
    """One for each request, and a last one that never strikes."""
    for number in itertools.count():
        yield (fault := Fault(number, calls))
        if not fault.failed:
            assert number, "nothing was made to fail"
            return


def open_files(folder):
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return {path for path in found if path.startswith(str(folder))}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# Connections


@on("local")
def test_connect(job):
    threads = set(threading.enumerate())
    for number, fault in enumerate(faults()):
        config = job.config(GUEST, session=f"s{number}")
        with fault:
            fed = federation.connect(config)
        if not fault.error:
            fed.close()
        wait_until(lambda: set(threading.enumerate()) <= threads, f"the threads to end after {fault.failed}", 10)
        assert list(open_files(job.folder)) == [], fault.failed
        assert list(job.folder.rglob("*.draft")) == [], fault.failed
        federation.connect(config).close()


@on(*SHARED)
def test_a_backend_that_cannot_start_a_reader_leaves_the_topic_free(job):
    nodes = nodes_of(config := load_config(job.config(GUEST)))
    topic = Topics(job.session)[config.party, Lane.CONTROL]
    with closing(open_any(nodes)) as first, closing(open_any(nodes)) as second:
        with Fault(0, _THREADS) as fault:
            first.subscribe(topic, lambda message: True)
        assert fault.error
        second.subscribe(topic, lambda message: True)
        second.remove([topic])


@on("local")
def test_a_send_that_is_interrupted_as_it_writes_leaves_no_slice(job):
    guest = job.connect(GUEST, disk=Failing("write", "/out/", KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        guest.remote(noise(3 * MIB), "value", 0, HOST)
    assert list(job.folder.glob("state/staging/*/out/*")) == []


@on("local")
def test_a_journal_whose_compaction_cannot_rename_keeps_later_values(job, monkeypatch):
    rename, failed = os.rename, []

    def failing_once(path, target):
        if str(path).startswith(str(job.folder)) and str(path).endswith("journal.draft") and not failed:
            failed.append(path)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        rename(path, target)

    with job.connect(HOST, staging={"keep_for": 0}) as host:
        monkeypatch.setattr(os, "rename", failing_once)
        host.remote(0, "erased", 0, HOST)
        host.get("erased", 0, HOST)
        wait_until(lambda: failed, "the journal to be compacted")
        host.remote(1, "value", 0, HOST)
        host.flush()
    assert job.connect(HOST).get("value", 0, HOST, timeout=10) == [1]


@on("local")
def test_a_destroy_that_fails_leaves_a_closed_connection_closed(job):
    guest = job.connect(GUEST, timeouts={"join": 1})
    guest.remote(1, "value", 0, HOST)
    guest.close()
    with pytest.raises(PeerLostError):
        guest.destroy()
    assert open_files(job.folder) == set()
    assert job.connect(HOST).get("value", 0, GUEST) == [1]
    guest.destroy()
    assert not staging_folder(load_config(job.config(GUEST))).exists()


@on("local")
def test_a_reload_that_is_repeated_takes_up_the_new_links(job):
    def read():
        config = load_config(job.config(GUEST))
        return replace(config, broker=replace(config.broker, mode="replication"))

    def open_backend(settings):
        opened.append(backend := LocalBackend(settings))
        return backend

    def reads_with_the_new_links():
        return any(
            each._readers and "10001" in {far.site for far in each.settings.replication.far_topics} for each in opened
        )

    opened, system = [], System(disk := Failing("write", "audit"))
    system.open_backend = open_backend
    with federation.Federation(read(), None, system, read) as guest:
        job.shared["parties"], disk.error = [GUEST, HOST, HOST2], errno.EIO
        with pytest.raises(FederationError, match="audit"):
            guest.reload()
        disk.error = None
        guest.reload()
        wait_until(reads_with_the_new_links, "a connection with the new links", 10)


@on("local")
def test_a_command_that_received_nothing_leaves_no_mark(job):
    (file := job.folder / "host.yaml").write_text(
        yaml.safe_dump(job.config(HOST, state_dir=str(job.folder / "state"), timeouts={"join": 1}))
    )
    result = CliRunner().invoke(receive, [str(file), "--from", GUEST, "--name", "rows", "--out", f"{job.folder}/out"])
    assert isinstance(result.exception, PeerLostError)
    assert list(job.folder.rglob("unwritten-*")) == []


# asyncio


@on("local")
def test_a_call_that_got_no_thread_does_not_run_later(job):
    async def main():
        async with federation.connect_async(job.config(GUEST)) as guest:
            with Fault(0, _THREADS) as fault:
                await guest.remote("failed", "value", 0, HOST)
            assert fault.error
            await guest.remote("repeated", "value", 0, HOST)

    asyncio.run(main())
    assert job.connect(HOST).get("value", 0, GUEST) == ["repeated"]


@on("local")
def test_a_connect_that_got_no_thread_does_not_run_later(job):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        with Fault(0, _THREADS) as fault:
            await federation.connect_async(job.config(GUEST))
        assert fault.error
        await (await federation.connect_async(job.config(GUEST))).close()

    asyncio.run(main())


@on("local")
def test_a_connect_that_is_cancelled_twice_is_closed(job, monkeypatch):
    def subscribe(*arguments, real=LocalBackend.subscribe, **options):
        has_begun.set()
        go_on.wait(60)
        real(*arguments, **options)

    async def main():
        task = asyncio.ensure_future(federation.connect_async(job.config(GUEST)))
        await asyncio.to_thread(has_begun.wait, 60)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        go_on.set()

    has_begun, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(LocalBackend, "subscribe", subscribe)
    asyncio.run(main())
    wait_until(lambda: not open_files(job.folder), "the connection to close", 10)


# Engines and frameworks


@pytest.fixture
def pins(job, monkeypatch):
    """Two tables wait for the host. Returns what lists its pins."""
    monkeypatch.setattr("federation.integrations.spark.receiving.executors_of", lambda engine: None)
    monkeypatch.setitem(sys.modules, "federation.integrations.spark.reading", SimpleNamespace(distribute=print))
    with job.connect(GUEST) as guest:
        guest.remote([Table.from_pairs([(key, key)]) for key in range(2)], "tables", 0, HOST)
        with job.connect(HOST):
            guest.flush()
    return lambda: list(job.folder.glob("state/pins/*/[!.]*"))


@on("local")
def test_a_get_that_fails_keeps_no_pins(job, pins):
    def progress(news):
        if pins():
            raise ZeroDivisionError

    host = job.connect(HOST)
    with pytest.raises(ZeroDivisionError):
        host.get("tables", 0, GUEST, timeout=0, engine=Workers(), progress=progress)
    assert pins() == []
    for fault in faults([(os, "link"), (os, "pwrite")]):
        with fault:
            host.get("tables", 0, GUEST, engine=Workers(), progress=lambda news: None)
        if not fault.error:
            break
        assert pins() == [], fault.failed
    assert len(pins()) == 2


@on("local")
def test_a_get_that_is_cancelled_keeps_no_pins(job, pins):
    async def main():
        async with federation.connect_async(job.config(HOST)) as host:
            task = asyncio.ensure_future(host.get("tables", 0, GUEST, timeout=0, engine=Workers()))
            await asyncio.sleep(0)
            wait_until(lambda: len(pins()) == 2, "the pins", 10)  # The loop stands still, so the call cannot return.
            task.cancel()
            await asyncio.wait([task])
            assert pins() == []

    asyncio.run(main())


@on("local")
def test_an_engine_that_is_refused_is_not_kept(job, monkeypatch):
    def interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    guest, host = job.connect(GUEST), job.connect(HOST)
    with pytest.raises(ConfigError, match="engine"):
        host.get("value", 0, GUEST, engine="spark")
    monkeypatch.setattr("federation.protocol.core.Core.start_fetch", interrupt)
    with pytest.raises(KeyboardInterrupt):  # It reopens, with the engine that it has.
        host.get("value", 0, GUEST)
    guest.remote(1, "value", 0, HOST)
    assert host.get("value", 0, GUEST) == [1]


def test_a_party_whose_threads_cannot_start_is_stopped(monkeypatch, capfd):
    def start(*arguments, real=subprocess.Popen, **options):
        started.append(real(*arguments, **options))
        return started[-1]

    started = []
    monkeypatch.setattr(subprocess, "Popen", start)
    try:
        for number in range(3):
            with Fault(number, _THREADS) as fault:
                run_together([Launch(GUEST, [sys.executable, "-c", "import time; time.sleep(60)"], os.environ)])
            assert "new thread" in str(fault.error)
            assert started[number].poll() is not None
    finally:
        for process in started:
            process.kill()


# Queues


def test_making_a_queue(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for fault in faults():
        with fault:
            queue = PlasmaQueue(directory=tmp_path)
        if not fault.error:
            queue.close()
        assert (list(tmp_path.iterdir()), open_files(tmp_path)) == ([], set()), fault.failed


@pytest.mark.parametrize("call", ["put", "get"])
def test_a_call_on_a_queue_that_fails_has_no_effect(tmp_path, monkeypatch, call):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for fault in faults():
        with PlasmaQueue(directory=tmp_path) as queue:
            if call == "get":
                queue.put(noise(MIB))
            with fault:
                queue.put(noise(MIB)) if call == "put" else queue.get()
            assert queue.qsize() == (bool(fault.error) == (call == "get")), fault.failed
            queue.put(None)  # It takes the place of an item that was never counted.
            while not queue.empty():
                queue.get()
            assert [path for path in tmp_path.glob("*/*") if path.stat().st_size >= MIB] == [], fault.failed


# Files


def test_a_record_writer_without_its_thread_closes_its_file(tmp_path):
    with Fault(0, _THREADS) as fault:
        RecordFileWriter(tmp_path / "records")
    assert fault.error
    assert open_files(tmp_path) == set()


def test_a_staged_file_that_is_not_replaced_leaves_no_draft(tmp_path):
    with files_of_at_most(8), pytest.raises(OSError, match="too large"):
        StagedFile(f"{tmp_path}/file").replace_with(bytes(9))
    assert files_in(tmp_path) == []


def test_a_key_file_that_was_not_written_does_not_keep_the_next_out(tmp_path):
    with files_of_at_most(8), pytest.raises(ConfigError, match="too large"):
        create_key_file(tmp_path / "key")
    key = create_key_file(tmp_path / "key")
    with pytest.raises(ConfigError, match="exists"):
        create_key_file(tmp_path / "key")
    assert read_key_file(tmp_path / "key").public == key.public


def test_saving_a_folder(tmp_path):
    (source := tmp_path / "source").joinpath("inner").mkdir(parents=True)
    for name in (names := ["a", "inner/b", "z"]):
        (source / name).write_text(name)
    files = Files(source)
    for number, fault in enumerate(faults()):
        out = tmp_path / str(number)
        with fault:
            files.save(out)
        if fault.error:
            assert list(out.glob("*")) == [], fault.failed
        else:
            assert files_in(out) == names, fault.failed


def test_a_table_that_is_moved_into_a_folder_halfway_can_be_written_again(tmp_path, monkeypatch):
    class System(fs.LocalFileSystem):
        def move(self, path, target):
            if Path(target).parent == tmp_path and next(moves) == 1:
                raise OSError(errno.EIO, "Input/output error")
            super().move(path, target)

    moves, table = itertools.count(), Table.from_arrow(pa.table({"a": range(9)}), partitions=3)
    monkeypatch.setattr(Location, "of", lambda path: Location(System(), str(path)))
    with pytest.raises(OSError, match="Input/output"):
        table.write(tmp_path)
    assert files_in(tmp_path) == []
    table.write(tmp_path)
    assert len(files_in(tmp_path)) == 3


def test_a_tsv_whose_index_has_no_room_leaves_the_old_one(tmp_path):
    TsvFile.write(path := tmp_path / "rows.tsv", [["old"]])
    with files_of_at_most(100), pytest.raises(OSError, match="too large"):
        TsvFile.write(path, [["a"]] * 20)
    assert list(TsvFile(path)) == [["old"]]
