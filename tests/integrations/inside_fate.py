"""The adapter's tests. They import FATE, so `test_fate` runs them in its environment."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fate.arch import Context
from fate.arch.computing.backends.standalone import CSession
from fate.arch.config import cfg

from federation import (
    ConfigError,
    CorruptDataError,
    LimitError,
    PeerAbortedError,
    PeerLostError,
    Table,
    UnsafePayloadError,
)
from federation.integrations.fate import open_federation
from federation.integrations.fate.partition_files import write_partition
from federation.integrations.fate.tables import export_table
from tests.deployments import on
from tests.jobs import ARBITER, GUEST, HOST, MIB, in_background, noise
from tests.testbed.memory import PeakGrowth
from tests.testbed.servers import wait_until

pytestmark = on("local")

TYPES = {"key_serdes_type": 0, "value_serdes_type": 0, "partitioner_type": 0}
FATE_GUEST, FATE_HOST = tuple(GUEST.split(":")), tuple(HOST.split(":"))


@pytest.fixture(scope="module")
def computing(tmp_path_factory):
    session = CSession(data_dir=str(tmp_path_factory.mktemp("tables")), options={"task_cores": 2})
    yield session
    session.destroy()


@pytest.fixture
def join(job, computing, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    opened = []

    def join(party, **overrides):
        opened.append(open_federation(job.config(party), computing, **overrides))
        return Context(computing=computing, federation=opened[-1])

    yield join
    for ended in [in_background(each.__exit__, RuntimeError, RuntimeError(), None) for each in opened]:
        ended.result(60)
    assert not list(scratch.iterdir())


def layout(table):
    """Its types, and each partition's serialized rows as FATE's workers see them."""
    listed = table.mapPartitionsWithIndexNoSerdes(
        lambda index, rows: [(pickle.dumps(index), pickle.dumps(list(rows)))], False, 0, 0, table.partitioner_type
    )
    return {name: getattr(table, name) for name in TYPES}, table.num_partitions, dict(listed.collect())


@pytest.mark.parametrize(
    ("rows", "partitions", "types"),
    [
        (100, 4, (0, 0, 0)),
        (100, 12, (1, 0, 1)),
        (100, 3, (0, 1, 3)),
        (9, 1, (1, 1, 2)),
        (2, 5, (0, 0, 0)),
        (0, 3, (1, 1, 1)),
        (0, 1, (0, 0, 0)),
    ],
)
def test_a_table_keeps_its_types_and_partitions(join, computing, rows, partitions, types):
    guest, host = join(GUEST), join(HOST)
    pairs, types = {key: key * key for key in range(rows)}, dict(zip(TYPES, types, strict=True))
    sent = computing.parallelize(pairs.items(), partition=partitions, **types)
    guest.hosts.put("table", sent)
    received = host.guest.get("table")
    assert layout(received) == layout(sent)
    assert layout(received)[:2] == (types, partitions)
    assert dict(received.collect()) == pairs


def test_a_row_stays_where_the_partitioner_would_not_put_it(join, computing):
    guest, host = join(GUEST), join(HOST)
    sent = computing.parallelize([], partition=3).map_reduce_partitions_with_index(
        lambda index, _: [("same key", index)], shuffle=False
    )
    guest.federation.push_table(sent, "table", "1", [FATE_HOST])
    (received,) = host.federation.pull_table("table", "1", [FATE_GUEST])
    assert layout(received) == layout(sent)
    assert received.count() == 3


def test_a_table_passes_through_neither_partys_memory(join, computing):
    guest, host = join(GUEST), join(HOST)
    sent = computing.parallelize([], partition=4).map_reduce_partitions_with_index(
        lambda index, _: (((index, row), os.urandom(64 << 10)) for row in range(1024)), shuffle=False
    )
    with PeakGrowth() as growth:
        guest.hosts.put("table", sent)
        received = host.guest.get("table")
    assert growth.mib < 96  # Of 256.
    assert all(ours == theirs for ours, theirs in zip(sent.collect(), received.collect(), strict=True))


def test_objects_come_from_each_party_in_order_whatever_their_size(job, join, computing):
    job.shared["parties"] = [GUEST, HOST, "host:998"]
    guest, large = join(GUEST), noise(3 * MIB).view(np.int64)
    join(HOST).guest.put("value", {"array": large, "table": computing.parallelize([("a", 1)])})
    join("host:998").guest.put("value", "small")
    first, second = guest.hosts.get("value")
    assert first == "small"
    assert np.array_equal(second["array"], large)
    assert list(second["table"].collect()) == [("a", 1)]


def test_every_party_sees_the_same_ranks(job, join):
    ranked = [GUEST, "host:998", HOST, ARBITER]
    job.shared["parties"] = ranked[::-1]
    for rank, party in enumerate(ranked):
        context = join(party)
        assert [":".join(each.party) for each in context.parties] == ranked
        assert (context.rank, context.federation.session_id) == (rank, job.session)


def byte_rows(keys=(b"k",), partitions=1, **more):
    columns = {"key": pa.array(keys, pa.large_binary()), "value": pa.array([b"v"], pa.large_binary())}
    return Table.from_arrow(pa.table(columns | more), partitions)


@pytest.mark.parametrize("sizes", [[7], [0, 3, 0, 4, 0], [0, 0]])
def test_a_table_that_an_earlier_release_read_from_its_files_is_imported(job, join, tmp_path, sizes):
    parts = [[(pickle.dumps((index, row)), pickle.dumps(row)) for row in range(n)] for index, n in enumerate(sizes)]
    files = [tmp_path / f"{index}.arrow" for index in range(len(parts))]
    for index, rows in enumerate(parts):
        write_partition(files, index, rows)
    rows = Table.read(files, partitions=1 if len(files) == 1 else None)
    job.connect(GUEST).remote({"types": TYPES, "rows": rows}, "table", "1", HOST)
    (received,) = join(HOST).federation.pull_table("table", "1", [FATE_GUEST])
    assert layout(received) == (TYPES, len(parts), dict(enumerate(parts)))


def test_a_batch_may_span_partitions(job, join):
    cells = [pickle.dumps(number) for number in range(7)]
    rows = byte_rows(cells, 3, value=pa.array(cells, pa.large_binary()))
    job.connect(GUEST).remote({"types": TYPES, "rows": rows}, "table", "1", HOST)
    (received,) = join(HOST).federation.pull_table("table", "1", [FATE_GUEST])
    pairs = list(zip(cells, cells, strict=True))
    assert layout(received)[2] == {0: pairs[:3], 1: pairs[3:5], 2: pairs[5:]}


def test_an_exported_table_holds_no_file_open_and_ends_its_mappings(join, computing, tmp_path):
    with export_table(computing.parallelize(enumerate("abcdef"), partition=3)) as value:
        assert (value["rows"].count(), value["rows"].partitions) == (6, 3)
        assert not [file for file in open_files(os.getpid()) if file.suffix == ".arrow"]
    assert str(tmp_path / "scratch") not in Path("/proc/self/maps").read_text()


MOVE_A_TABLE = """
import sys
from fate.arch.computing.backends.standalone import CSession
from federation.integrations.fate.tables import export_table, import_table

computing = CSession(data_dir=sys.argv[1], options={"task_cores": 1})
with export_table(computing.parallelize([("a", 1)])) as value:
    assert import_table(value, computing, frozenset()).count() == 1
computing.destroy()
print(*sys.modules)
"""


def test_moving_a_table_imports_no_file_formats(job):
    loaded = subprocess.check_output([sys.executable, "-c", MOVE_A_TABLE, job.folder], text=True).split()
    assert "federation.tables.files" not in loaded


def test_a_malformed_table_is_refused_by_name(job, join):
    guest, host = job.connect(GUEST), join(HOST).federation
    cases = [
        (b"secret", CorruptDataError, "expects a table"),
        ({"types": TYPES, "rows": ["secret"]}, CorruptDataError, "expects a table"),
        ({"types": TYPES | {"secret": 0}, "rows": byte_rows()}, CorruptDataError, "expects a table"),
        ({"types": TYPES | {"key_serdes_type": 7}, "rows": byte_rows()}, CorruptDataError, "key_serdes_type"),
        ({"types": TYPES | {"value_serdes_type": 1.0}, "rows": byte_rows()}, CorruptDataError, "value_serdes_type"),
        ({"types": TYPES | {"partitioner_type": "secret"}, "rows": byte_rows()}, CorruptDataError, "partitioner_type"),
        ({"types": TYPES, "rows": byte_rows(keys=[b"secret"])}, CorruptDataError, "pickle is malformed"),
        ({"types": TYPES | {"key_serdes_type": 1}, "rows": byte_rows(keys=[b"secret"])}, CorruptDataError, "integer"),
        ({"types": TYPES, "rows": byte_rows(partitions=10_001)}, LimitError, "10,001 partitions"),
        ({"types": TYPES, "rows": byte_rows(keys=[None])}, CorruptDataError, "not FATE's pairs"),
        ({"types": TYPES, "rows": byte_rows(secret=[1])}, CorruptDataError, "not FATE's pairs"),
        ({"types": TYPES, "rows": Table.from_pairs([(b"k", b"secret")])}, CorruptDataError, "not FATE's pairs"),
        ({"types": TYPES, "rows": Table.from_pairs([(1, "secret"), ("a", 2j)])}, CorruptDataError, "not FATE's pairs"),
    ]
    for tag, (value, kind, problem) in enumerate(cases):
        guest.remote(value, "table", tag, HOST)
        with pytest.raises(kind, match=problem) as caught:
            host.pull_table("table", str(tag), [FATE_GUEST])
        assert (str(caught.value.peer), caught.value.name, caught.value.tag) == (GUEST, "table", str(tag))
        assert "secret" not in str(caught.value)


def test_only_bytes_pass_as_bytes(job, join):
    job.connect(GUEST).remote("text", "value", "1", HOST)
    with pytest.raises(CorruptDataError, match="expects bytes.*guest:9999"):
        join(HOST).federation.pull_bytes("value", "1", [FATE_GUEST])


class Plant:
    """Makes a folder when it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("place", [0, 1], ids=["key", "value"])
def test_a_row_that_would_run_code_is_refused_by_name(job, join, tmp_path, place):
    marker, rows = tmp_path / "secret", [[pickle.dumps(number)] * 2 for number in range(9)]
    rows[7][place] = pickle.dumps(Plant(marker))
    keys, values = (pa.array(column, pa.large_binary()) for column in zip(*rows, strict=True))
    job.connect(GUEST).remote({"types": TYPES, "rows": byte_rows(keys, 3, value=values)}, "table", "1", HOST)
    with pytest.raises(UnsafePayloadError, match="posix.mkdir.*serialization.trust_code_from") as caught:
        list(join(HOST).federation.pull_table("table", "1", [FATE_GUEST])[0].collect())
    assert (str(caught.value.peer), caught.value.name, caught.value.tag) == (GUEST, "table", "1")
    assert "secret" not in str(caught.value)
    assert not marker.exists()


@pytest.mark.parametrize("serialization", [{"trust_code_from": [GUEST]}, {"allow": ["posix.mkdir"]}])
def test_the_party_file_lets_such_a_row_in(join, computing, tmp_path, serialization):
    join(GUEST).hosts.put("table", computing.parallelize([("row", Plant(tmp_path / "marker"))]))
    assert list(join(HOST, serialization=serialization).guest.get("table").collect()) == [("row", None)]
    assert (tmp_path / "marker").exists()


def test_trust_in_one_peer_is_not_trust_in_another(job, join, computing, tmp_path):
    job.shared["parties"] = [GUEST, HOST, ARBITER]
    join(GUEST).hosts.put("table", computing.parallelize([("row", Plant(tmp_path / "marker"))]))
    with pytest.raises(UnsafePayloadError, match="posix.mkdir"):
        join(HOST, serialization={"trust_code_from": [ARBITER]}).guest.get("table")


def test_an_object_that_would_run_code_is_refused_unless_its_peer_is_trusted(job, join, tmp_path):
    job.shared["parties"] = [GUEST, HOST, ARBITER]
    guest, host = join(GUEST), join(HOST)
    arbiter = join(ARBITER, serialization={"trust_code_from": [GUEST]})
    marker, parties = tmp_path / "marker", [FATE_HOST, tuple(ARBITER.split(":"))]
    # FATE's own rule takes this name, since it starts from one of FATE's modules.
    call = b"cfate.arch.config._config\nos.mkdir\n" + pickle.dumps((str(marker),), 2)[2:-1] + b"R."
    guest.federation.push_bytes(b"\0\x80\x04" + call, "object", host.namespace.federation_tag, parties)
    with pytest.raises(UnsafePayloadError, match="os.mkdir.*trust_code_from.*guest:9999, name 'object'"):
        host.guest.get("object")
    assert not marker.exists()
    arbiter.guest.get("object")
    assert marker.exists()


def test_an_object_cannot_avoid_the_check_by_coming_in_slices(join, monkeypatch):
    guest, host = join(GUEST), join(HOST)
    monkeypatch.setattr(guest.federation, "get_default_max_message_size", lambda: 8)
    guest.hosts.put("object", "long enough to be cut")
    with pytest.raises(CorruptDataError, match="whole object"):
        host.guest.get("object")


def test_turning_off_fates_rule_frees_objects_and_not_rows(join, computing):
    guest, host = join(GUEST), join(HOST)
    guest.hosts.put("object", os.getcwd)
    guest.hosts.put("table", computing.parallelize([("row", os.getcwd)]))
    with cfg.temp_override({"safety.serdes.federation.restricted_type": "unrestricted"}):
        assert host.guest.get("object") is os.getcwd
        with pytest.raises(UnsafePayloadError, match="posix.getcwd"):
            host.guest.get("table")


def test_plain_bytes_need_not_be_a_pickle(join):
    join(GUEST).federation.push_bytes(b"\0raw", "value", "1", [FATE_HOST])
    assert join(HOST).federation.pull_bytes("value", "1", [FATE_GUEST]) == [b"\0raw"]


def die_while_sending(folder):
    computing = CSession(data_dir=str(folder), options={"task_cores": 1})
    with export_table(computing.parallelize([("a", 1)], partition=1)):
        for worker in multiprocessing.active_children():
            worker.kill()
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_table_sweeps_the_rows_that_a_killed_party_left(join, computing, tmp_path):
    party = multiprocessing.get_context("fork").Process(target=die_while_sending, args=(tmp_path / "tables",))
    party.start()
    party.join(60)
    (left,) = (tmp_path / "scratch").glob("*/*.arrow")
    with export_table(computing.parallelize([("b", 2)], partition=1)):
        assert not left.parent.exists()
        (in_use,) = (tmp_path / "scratch").glob("*/*.arrow")
        with export_table(computing.parallelize([("c", 3)])):
            assert in_use.exists()


def test_workers_forked_for_a_table_do_not_keep_its_folder(join, tmp_path):
    computing = CSession(data_dir=str(tmp_path / "tables"), options={"task_cores": 2})
    try:
        with export_table(computing.parallelize([("a", 1)], partition=2)):
            assert list((tmp_path / "scratch").iterdir())
        wait_until(lambda: not list((tmp_path / "scratch").iterdir()), "the folder to go")
    finally:
        computing.destroy()


def test_a_wrong_computing_session_is_named(job):
    with pytest.raises(ConfigError, match="computing must be .* not NoneType"):
        open_federation(job.config(GUEST), None)


def test_destroy_leaves_a_slower_peer_its_values_and_then_nothing(job, join, computing):
    guest, host = join(GUEST), join(HOST)
    guest.hosts.put("table", computing.parallelize([("a", 1)]))
    guest.federation.destroy()
    received = host.guest.get("table")
    host.federation.destroy()
    host.federation.destroy()
    assert list(received.collect()) == [("a", 1)]
    assert not list(job.folder.glob("state/staging/*"))
    assert not job.deployment.topics(job.session)


def test_destroy_reports_a_value_that_nobody_took_and_lets_go(job, join):
    guest = join(GUEST, timeouts={"join": 1})
    guest.hosts.put("value", 1)
    with pytest.raises(PeerLostError, match="never joined"):
        guest.federation.destroy()
    assert job.connect(GUEST).session_id == job.session


def fail_in_a_with_block(federation):
    with federation:
        raise KeyError("secret")


def fail_before_a_finally(federation):
    try:
        raise KeyError("secret")
    finally:
        federation.destroy()


@pytest.mark.parametrize("fail", [fail_in_a_with_block, fail_before_a_finally])
def test_a_party_that_raises_fails_its_peers(join, fail):
    guest, host = join(GUEST), join(HOST)
    with pytest.raises(KeyError):
        fail(guest.federation)
    guest.federation.destroy()
    with pytest.raises(PeerAbortedError, match="KeyError") as caught:
        host.guest.get("value")
    assert "secret" not in str(caught.value)


def test_an_error_from_before_the_job_is_not_its_failure(job, join):
    try:
        raise KeyError
    except KeyError:
        join(GUEST).federation.destroy()
    assert not list(job.folder.glob("state/staging/*"))


def open_files(process_id):
    files = []
    for descriptor in Path(f"/proc/{process_id}/fd").iterdir():
        with suppress(FileNotFoundError):
            files.append(descriptor.readlink())
    return files


def test_fates_workers_inherit_nothing_of_the_connection(job, tmp_path):
    others = set(multiprocessing.active_children())
    computing = CSession(data_dir=str(tmp_path / "tables"), options={"task_cores": 2})
    try:
        with open_federation(job.config(GUEST), computing):
            assert computing.parallelize([(1, 2), (3, 4)], partition=2).reduce(max) == 4
            workers = set(multiprocessing.active_children()) - others
            holders = {
                process.pid
                for process in [multiprocessing.current_process(), *workers]
                if any(file.is_relative_to(tmp_path / "state") for file in open_files(process.pid))
            }
            assert (len(workers), holders) == (2, {os.getpid()})
    finally:
        computing.destroy()
