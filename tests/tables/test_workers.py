"""Tables in the user's own worker processes. tests/codec/test_torch_loader.py has torch's `DataLoader`."""

import multiprocessing
import os
import pickle
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from federation import CorruptDataError, FederationError, Table, UnsafePayloadError
from federation.codec.layout import read_manifest, section
from federation.errors import EncodingError
from tests.codec.helpers import encoded, round_trip
from tests.codec.test_classes import Point, Update

COLUMNS = pa.table({"id": range(10), "name": list("abcdefghij")})
PAIRS = {key: [key] * 2 for key in range(10)}
ALLOW = frozenset({f"{Point.__module__}.Point"})


def answer(pipe, function, argument):
    pipe.send(function(argument))


@contextmanager
def worker(method, function, argument):
    """A daemon, as torch's are. Gives the function that waits for its result."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    (process := context.Process(target=answer, args=(theirs, function, argument), daemon=True)).start()
    theirs.close()
    try:
        yield ours.recv
    finally:
        process.kill()
        process.join()


def every_kind(folder):
    for name in "a.parquet", "a.csv", "a.tsv", "a.arrow":
        if not (folder / name).exists():
            Table.from_arrow(COLUMNS).write(folder / name)
    dataset = ds.dataset(folder / "a.parquet")
    held = COLUMNS, COLUMNS.to_reader(), dataset, dataset.filter(ds.field("id") > 2), ds.dataset(COLUMNS)
    tables = [*map(Table.from_arrow, held), Table.from_arrow(COLUMNS.to_pandas().rename_axis("row"))]
    tables += [*map(Table.read, sorted(folder.glob("a.*[tvw]"))), Table.read(folder / "a.csv", filter=[("id", ">", 2)])]
    tables += map(Table.from_pairs, [PAIRS, list(PAIRS.items()), (pair for pair in PAIRS.items()), iter(())])
    *received, _ = round_trip([*map(Table.from_pairs, [PAIRS, {}, PAIRS]), Table.from_arrow(COLUMNS), np.ones(9)])
    return [*tables, *received, *(each.partition(2) for each in [tables[0], tables[1], *received])]


def contents_of(tables):
    return [(table.partitions, list(table), list(table.partition(-1))) for table in tables]


def read_all(arguments):
    tables, columns, pairs = arguments
    allowed = list(pairs.partition(0))
    with pytest.raises(UnsafePayloadError, match="Update, which is not allowed"):
        list(pairs)
    return contents_of(tables), [batch.reserved["id"].tolist() for batch in columns.batches(6)], allowed


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_reads_every_kind_under_the_same_allow_list(method, tmp_path):
    def on_error(error):
        raise AssertionError("a worker has called the connection")

    pairs = round_trip(Table.from_pairs({1: Point(1), 2: Update(0.5)}, 2), allow=ALLOW, on_error=on_error)
    tables, expected = every_kind(tmp_path), contents_of(every_kind(tmp_path))
    for table in tables if method == "fork" else ():
        table.count()
    with worker(method, read_all, (tables, round_trip(Table.from_arrow(COLUMNS)), pairs)) as result:
        assert result() == (expected, [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]], [(1, Point(1))])
    assert contents_of(tables) == expected


def test_plain_pickle_takes_every_kind(tmp_path):
    tables = every_kind(tmp_path)
    assert contents_of(pickle.loads(pickle.dumps(tables))) == contents_of(tables)


def test_a_copy_still_checks_the_peers_columns():
    stream = encoded(Table.from_arrow({"name": ["abcd"]}))
    columns = section(stream.writable, read_manifest(stream.readable).tables[0].ipc_stream)
    columns[bytes(columns).index(b"abcd")] = 0xFF
    copy = pickle.loads(pickle.dumps(stream.decoded()))
    with pytest.raises(CorruptDataError):
        list(copy)


def test_a_copy_has_no_other_part_of_the_value_and_no_hold_on_the_engine():
    table, _ = round_trip([Table.from_pairs(PAIRS), "the rest"])
    table._attach(lambda *_: None, lambda: pytest.fail("the copy has let go of our rows"))
    pickled = pickle.dumps(table)
    assert b"the rest" not in pickled
    pickle.loads(pickled).release()


def sums_and_files(tables):
    with open("/proc/self/maps") as maps:
        files = {line.split()[4] for line in maps if line.endswith("(deleted)\n") and " r--s " in line}
    columns, pairs = tables[:2]
    return columns.to_arrow()["id"].to_numpy().sum(), sum(array.sum() for _, array in pairs), files


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it looks at Linux's list of mappings")
def test_spawned_workers_map_one_copy_of_a_large_table():
    ids = np.arange(200_000)
    tables = round_trip([Table.from_arrow({"id": ids}), Table.from_pairs({1: ids})])
    tables.append(tables[0].partition(1))
    with worker("spawn", sums_and_files, tables) as first, worker("forkserver", sums_and_files, tables) as second:
        *sums, files = first()
        assert (sums, len(files)) == ([ids.sum()] * 2, 2)
        assert second() == (*sums, files)


def read_and_sent(table):
    outcomes = []
    for use in list, lambda table: list(round_trip(table)):
        try:
            outcomes.append(use(table))
        except FederationError as error:
            outcomes.append(str(error).rpartition("; ")[2])
    return outcomes


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("is_begun", [False, True])
def test_a_fork_reads_an_iterators_rows_only_once_they_are_counted(tmp_path, is_begun):
    (path := tmp_path / "keys").write_text("".join(f"{key}\n" for key in range(9000)))
    with path.open() as lines:
        table = Table.from_pairs((int(line), 0) for line in lines)
        if is_begun:
            table._rows._batch_at(0)
        with worker("fork", read_and_sent, table) as result:
            assert result() == ["call count() before forking"] * 2
        assert table.count() == 9000
    with worker("fork", read_and_sent, table) as result:
        assert result() == [[(key, 0) for key in range(9000)]] * 2


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("wrap", [lambda reader: reader, ds.Scanner.from_batches])
def test_an_arrow_stream_is_read_before_any_fork(wrap):
    batches = iter(COLUMNS.to_batches(1))
    table = Table.from_arrow(wrap(pa.RecordBatchReader.from_batches(COLUMNS.schema, batches)))
    assert next(batches, None) is None
    with worker("fork", list, table) as result:
        assert result() == COLUMNS.to_pylist()


@pytest.mark.parametrize("table", [Table.from_pairs(PAIRS), Table.from_arrow(COLUMNS)])
def test_the_codec_does_not_take_a_received_table_within_code_or_a_row(table):
    part = round_trip(table).partition(0)
    pickle.dumps(part)
    for value in (lambda: part), Table.from_pairs({1: part}):
        with pytest.raises(EncodingError, match="a received table cannot go within"):
            encoded(value)


def test_a_copied_reader_within_code_takes_only_what_it_shows():
    names = pa.DictionaryArray.from_arrays([0], ["shown", "secret"])
    table = Table.from_arrow(pa.table({"name": names}).to_reader())
    assert b"secret" not in (stream := encoded(lambda: table)).data
    assert list(stream.decoded(trust_code=True)()) == [{"name": "shown"}]
