"""A disk fails, fills up or changes what it holds. A call gives the exact value, or an error that names the cause."""

import errno
import os
import resource
import shutil
import signal
import stat

import numpy as np
import pytest

from federation import CorruptDataError, FederationError, LimitError, PeerAbortedError
from tests.audit.test_audit_log import entries_of
from tests.cli.helpers import fedbus, party_file
from tests.deployments import SHARED, on
from tests.faults import FaultyDisk
from tests.jobs import GUEST, HOST, KIB, MIB, in_background, noise
from tests.testbed.servers import wait_until

SIZES = pytest.mark.parametrize("size", [KIB, 200 * KIB, 9 * MIB], ids=["small", "one message", "large"])


def state_of(job, role):
    return next(job.folder.glob(f"state/staging/*-{role}-*"))


def flip(file, content=None):
    """A bit in the middle of the file, or of `content` where the file holds that."""
    data = file.read_bytes()
    at = len(data) // 2 if content is None else data.index(content) + len(content) // 2
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(bytes([data[at] ^ 1]))


@on("local")
@pytest.mark.parametrize("harm", [flip, os.unlink, lambda file: os.truncate(file, 1000)], ids=["flip", "delete", "cut"])
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("size", [200 * KIB, 9 * MIB])
def test_a_staged_file_that_was_changed_is_an_error_and_never_a_value(job, harm, restarts, size):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(size), "value", 0, HOST)
    guest.flush()
    if restarts:
        host.close()
    harm(next((state_of(job, "host") / "in").iterdir()))
    with pytest.raises(CorruptDataError, match=f"staged value was (damaged|deleted).*{GUEST}"):
        (job.connect(HOST) if restarts else host).get("value", 0, GUEST)


@on("local")
def test_a_small_value_that_was_changed_in_the_journal_is_an_error(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(KIB), "value", 0, HOST)
    guest.flush()
    for tag in range(70):  # The latest few megabytes are still in memory, where no damage reaches them.
        guest.remote(noise(62 * KIB, tag + 1), "later", tag, HOST)
    guest.flush()
    flip(state_of(job, "host") / "journal", noise(KIB).tobytes())
    with pytest.raises(CorruptDataError, match="staged value was damaged"):
        host.get("value", 0, GUEST)
    host.abort("it is damaged")  # A clean close would erase the record.
    with pytest.raises(CorruptDataError, match="journal: record .* fails its checksum"):
        job.connect(HOST)


@on("local")
def test_a_damaged_value_gives_up_its_room(job):
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "4MiB"})
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    guest.flush()
    flip(next((state_of(job, "host") / "in").iterdir()))
    guest.remote(noise(3 * MIB), "value", 1, HOST)
    for _ in range(2):
        with pytest.raises(CorruptDataError, match="damaged"):
            host.get("value", 0, GUEST)
        guest.flush(60)
    assert np.array_equal(host.get("value", 1, GUEST)[0], noise(3 * MIB))


@on("local")
@pytest.mark.parametrize("harm", [flip, os.unlink], ids=["flip", "delete"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_lost_outbox_file_is_blamed_on_the_sender_and_stops_nothing_else(job, harm, restarts):
    guest = job.connect(GUEST)
    guest.remote(noise(9 * MIB), "value", 0, HOST)
    guest.remote(noise(9 * MIB), "value", 1, HOST)
    if restarts:
        guest.close()
        job.deployment.servers[0].purge(job.session)
    harm(min((state_of(job, "guest") / "out").glob("*.8"), key=os.path.getmtime))
    guest, host = job.connect(GUEST) if restarts else guest, job.connect(HOST)
    with pytest.raises(PeerAbortedError, match="sender's own copy was lost"):
        host.get("value", 0, GUEST)
    with pytest.raises(CorruptDataError, match="sender's own copy was lost.*tag '0'"):
        guest.flush(60)
    guest.remote(noise(9 * MIB), "value", 0, HOST)
    assert all(np.array_equal(host.get("value", tag, GUEST)[0], noise(9 * MIB)) for tag in (0, 1))


@on("local")
@pytest.mark.parametrize("name", ["journal", "ledger.db"])
@pytest.mark.parametrize("harm", [lambda file: file.write_bytes(b"junk" * 100), os.unlink], ids=["junk", "delete"])
def test_damaged_state_is_named_and_can_be_cleaned(job, name, harm):
    job.connect(GUEST).close()
    harm(state_of(job, "guest") / name)
    if (name, harm) != ("ledger.db", os.unlink):  # That file only states the version.
        with pytest.raises(CorruptDataError, match=name.removesuffix(".db")):
            job.connect(GUEST)
        assert fedbus("clean", party_file(job, GUEST), "--yes").returncode == 0
    job.connect(GUEST).remote(1, "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == [1]


@on("local")
@SIZES
def test_a_removed_state_dir_is_named(job, size):
    guest, tags = job.connect(GUEST, state_dir=job.folder / "doomed"), iter(range(10_000))
    wait_until(lambda: list(job.folder.glob("doomed/staging/*/status.json")), "the connection to settle")
    shutil.rmtree(job.folder / "doomed")
    with pytest.raises(CorruptDataError, match="cannot write.*doomed"):
        wait_until(lambda: guest.remote(noise(size), "value", next(tags), HOST), "the loss to be noticed")


def under_limit(fed, limit, value, call):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(limit)
    fed.remote(noise(8), "ready", 0, GUEST)
    fed.get("ready", 0, GUEST)
    resource.setrlimit(limit, (value, before[1]))
    try:
        fed.remote(noise(3 * MIB), "value", 0, GUEST) if call == "remote" else fed.get("value", 0, GUEST)
    except FederationError as error:
        return error
    finally:
        resource.setrlimit(limit, before)


@on("rabbitmq")  # The embedded bus would be under the same limits.
@pytest.mark.parametrize("call", ["remote", "get"])
@pytest.mark.parametrize(
    ("limit", "value", "complaint"),
    [(resource.RLIMIT_FSIZE, 500 * KIB, "File too large"), (resource.RLIMIT_NOFILE, 3, "Too many open files")],
)
def test_a_limit_of_the_process_is_a_limit_error(job, call, limit, value, complaint):
    guest, host = job.connect(GUEST), job.spawn(under_limit, HOST, limit, value, call, timeouts={"peer": 4})
    guest.get("ready", 0, HOST)
    guest.remote(None, "ready", 0, HOST)
    if call == "get":
        wait_until(lambda: resource.prlimit(host.process.pid, limit)[0] == value, "the limit")
        guest.remote(noise(3 * MIB), "value", 0, HOST)
    error = host.result()
    assert (type(error), complaint in str(error)) == (LimitError, True)


class KillAt(FaultyDisk):
    def __init__(self, operations):
        super().__init__(self._count)
        self._left = operations

    def _count(self, operation, path):
        if operation in ("write", "remove") and "status" not in path:
            self._left -= 1
            if not self._left:
                os.kill(os.getpid(), signal.SIGKILL)


def exchange(fed):
    (peer,) = fed.parties()
    for tag, size in enumerate([KIB, 3 * MIB]):
        fed.remote(noise(size, tag), "value", tag, peer)
    intact = [
        np.array_equal(fed.get("value", tag, peer)[0], noise(size, tag)) for tag, size in enumerate([KIB, 3 * MIB])
    ]
    fed.flush()
    return intact


@on(*SHARED)
def test_a_party_that_is_killed_at_each_write_in_turn_loses_nothing(job):
    job.shared |= {"resume": True, "staging": {"fsync": True}}
    guest = in_background(exchange, job.connect(GUEST))
    for writes in range(3, 200):
        host = job.spawn(exchange, HOST, disk=KillAt(writes))
        host.process.join(120)
        if host.process.exitcode == 0:
            break
    assert writes > 6
    assert host.result() == guest.result(60) == [True, True]
    assert {entry.transfer.tag for entry in entries_of(job, HOST) if entry.kind == "receipt"} == {"0", "1"}


@on("local")
def test_a_file_system_that_cannot_sync_a_folder(job, monkeypatch):
    def sync_only_files(descriptor, sync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_only_files)
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    guest.flush(60)
    assert host.get("value", 0, GUEST)[0].nbytes == 3 * MIB
