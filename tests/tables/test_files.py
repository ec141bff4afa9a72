"""Finding, reading and writing files, in any format."""

import subprocess
import sys
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from federation import ConfigError, CorruptDataError, Table
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, noise
from tests.testbed.memory import PeakGrowth

PEOPLE = pa.table(
    {
        "id": ["00123", "456", "12345678901234567890"],
        "age": [31, None, -7],
        "score": [0.5, 1e-9, None],
        "joined": [date(2024, 1, 2), date(2023, 11, 30), None],
        "note": ['says "hi", twice', "", None],
    }
)


@pytest.fixture
def parts(tmp_path):
    """Three files of 10, 0 and 5 rows, beside what Spark leaves."""
    folder = tmp_path / "parts"
    folder.mkdir()
    for name, rows in {"c": range(10, 15), "a": range(10), "b": []}.items():
        table = pa.table({"n": pa.array(rows, pa.int64()), "text": pa.array(map(str, rows), pa.string())})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=3)
    (folder / "_SUCCESS").touch()
    (folder / ".a.parquet.crc").touch()
    return folder


def numbers(table):
    return [row["n"] for row in table.collect()]


def sizes(table):
    return [table.partition(index).count() for index in range(table.partitions)]


def assert_same(actual, expected):
    # Through Arrow IPC, which calls the struct inside every map `entries`, whatever a file called it.
    ours, theirs = (pa.ipc.read_schema(table.schema.serialize()) for table in (actual, expected))
    assert ours.equals(theirs, check_metadata=True)
    assert (actual.schema, actual.schema.metadata or {}) == (expected.schema, expected.schema.metadata or {})
    # `equals` holds that NaN differs from itself.
    assert actual.equals(expected) or repr(actual.to_pylist()) == repr(expected.to_pylist())


def test_importing_federation_imports_no_pyarrow():
    script = "import sys, federation, federation.tables; print('pyarrow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize(
    "spell",
    [
        lambda folder: folder,
        lambda folder: folder.as_uri(),
        lambda folder: f"{folder.as_uri()}/*.parquet",
        lambda folder: f"{folder.parent}/pa*/?.parquet",
        lambda folder: f"{folder}/[ab].parquet, {folder}/c*",
        lambda folder: [str(folder / "a.parquet"), f"{folder}/*.parquet", folder / "a.parquet"],
        lambda folder: set(folder.glob("[abc]*")),
    ],
)
def test_every_way_to_name_files_gives_each_once_in_sorted_order(parts, spell):
    table = Table.read(spell(parts))
    assert (numbers(table), sizes(table)) == (list(range(15)), [10, 0, 5])


def test_files_come_in_the_order_of_their_numbers_or_as_the_caller_lists_them(tmp_path):
    for number in range(12):
        pq.write_table(pa.table({"n": [number]}), tmp_path / f"part.{number}.parquet")
    assert numbers(Table.read(tmp_path)) == numbers(Table.read(tmp_path / "part.*")) == list(range(12))
    listed = [tmp_path / f"part.{number}.parquet" for number in (10, 2, 7)]
    assert numbers(Table.read(listed)) == numbers(Table.read(",".join(map(str, listed)))) == [10, 2, 7]


def test_tasks_that_list_the_files_in_different_orders_still_share_them(parts):
    listings = [[parts / f"{name}.parquet" for name in order] for order in ("abc", "cab", "bca")]
    tasks = (
        Table.read(files).batches(9, task_index=index, task_num=3, workers=0) for index, files in enumerate(listings)
    )
    assert [n for batches in tasks for batch in batches for n in batch.reserved["n"]] == list(range(15))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_file_of_no_bytes_is_called_empty(tmp_path, suffix):
    (tmp_path / f"x.{suffix}").touch()
    with pytest.raises(CorruptDataError, match=f"x.{suffix} is empty"):
        Table.read(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("counts", [(100, 100), (100, 200), (200, 100), (100, 20_000, 20_000)])
@pytest.mark.parametrize("keep", [False, True])
def test_files_with_different_categories_are_written_as_one(tmp_path, suffix, counts, keep):
    for count, file in zip(counts, "abc", strict=False):
        codes = pa.array(range(count), pa.int8() if count < 128 else pa.int16())
        kinds = pa.DictionaryArray.from_arrays(codes, [f"{file}{number}" for number in range(count)])
        nested = pa.ListArray.from_arrays(range(count + 1), pa.StructArray.from_arrays([kinds], ["kind"]))
        pq.write_table(pa.table({"kind": kinds, "nested": nested}), tmp_path / f"{file}.parquet")
    table = Table.read(tmp_path, keep_categories=keep)
    table.write(file := tmp_path / f"all.{suffix}")
    assert (list(Table.read(file)), table.count()) == (list(table), sum(counts))


def test_a_name_may_hold_commas_and_brackets_and_any_suffix(parts):
    file = (parts / "c.parquet").rename(parts / "a,b [1].bin")
    assert numbers(Table.read(file, format="parquet")) == list(range(10, 15))
    with pytest.raises(ConfigError, match="set format="):
        Table.read(file)


def test_partitions_cut_across_files_and_row_groups(parts):
    table = Table.read(parts, partitions=4, columns=["text", "n"])
    assert [numbers(table.partition(index)) for index in (1, 2, -1)] == [[4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14]]
    assert table.to_arrow().column_names == ["text", "n"]


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("*.csv", {}, "no such file"),
        ("..", {}, "has subfolders"),
        (".", {"format": "xlsx"}, "format= must be one of"),
        (".", {"columns": ["m"]}, "a.parquet has no column 'm'"),
        (".", {"columns": "n"}, "columns= must be a list"),
        (".", {"partitions": 0}, "partitions must be"),
        (".", {"delimiter": ";"}, "delimiter= is not an option of format 'parquet'"),
    ],
)
def test_a_wrong_argument_is_named(parts, name, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Table.read(parts / name, **options)


def test_a_uri_that_cannot_be_opened_is_not_quoted():
    with pytest.raises(ConfigError, match="nosuch://") as caught:
        Table.read("nosuch://user:secret@/x.parquet")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ({"n": ["1"], "text": ["x"]}, r"d\.parquet: column 'n' is string, but int64 in .*a\.parquet"),
        ({"text": ["x"]}, r"column 'n' is in only one of .*d\.parquet"),
    ],
)
def test_schemas_that_disagree_name_the_file_and_column(parts, columns, complaint):
    pq.write_table(pa.table(columns), parts / "d.parquet")
    with pytest.raises(ConfigError, match=complaint):
        Table.read(parts)
    assert Table.read(parts, columns=["text"]).count() == 16


def test_files_may_order_their_columns_differently(parts):
    pq.write_table(pa.table({"text": ["15"], "n": [15]}), parts / "d.parquet")
    assert list(Table.read(parts).collect())[-1] == {"n": 15, "text": "15"}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_file_that_was_cut_short_is_named(tmp_path, suffix):
    Table.from_arrow(PEOPLE).write(file := tmp_path / f"x.{suffix}")
    table = Table.read(file)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(CorruptDataError, match=f"x.{suffix} has changed since"):
        table.to_arrow()
    with pytest.raises(CorruptDataError, match=f"x.{suffix} is unreadable"):
        Table.read(file)


def send_files(fed, files):
    for file in files:
        fed.remote(Table.read(file), "file", file.name, HOST)


def assert_files_arrive_and_are_written_unchanged(job, files):
    guest, host = job.spawn(send_files, GUEST, files), job.connect(HOST)
    for file in files:
        [table], expected = host.get("file", file.name, GUEST), pq.read_table(file)
        assert_same(table.to_arrow(), expected)
        table.write(copy := job.folder / "out" / file.name)
        pq.write_table(expected, reference := job.folder / "reference.parquet")  # Which renames lists' items.
        assert_same(pq.read_table(copy), pq.read_table(reference))
    guest.result()


@on("local")
def test_every_parquet_sample_arrives_as_pyarrow_reads_it(job, samples):
    files = sorted(samples.glob("parquet/*.parquet"))
    assert files
    assert_files_arrive_and_are_written_unchanged(job, files)


@on("local")
def test_nested_types_dictionaries_and_metadata_arrive(job):
    table = pa.table(
        {
            "kind": pa.array(["a", "b", None, "c"]).dictionary_encode(),
            "deep": [[{"x": 1.5}], [], None, [None, {"x": float("nan")}]],
            "map": pa.array([[("k", 1)], [], None, [("j", None)]], pa.map_(pa.string(), pa.int8())),
            "time": pa.array([0, 1, None, 3], pa.timestamp("ns", "Asia/Tokyo")),
        }
    )
    schema = table.schema.set(3, table.field("time").with_metadata({"unit": "ns"})).with_metadata({"owner": "bank"})
    pq.write_table(table.cast(schema), file := job.folder / "x.parquet", row_group_size=2)
    pq.write_table(schema.empty_table(), empty := job.folder / "empty.parquet")
    assert_files_arrive_and_are_written_unchanged(job, [file, empty])


def send_folder(fed, folder):
    with PeakGrowth() as growth:
        fed.remote(Table.read(folder), "table", 0, HOST)
        fed.flush()
    return growth.mib


def write_folder(fed, folder):
    with PeakGrowth() as growth:
        fed.get("table", 0, GUEST)[0].write(folder)
    return growth.mib


@on("local")
def test_a_table_streams_from_one_large_row_group_to_the_far_sides_files(job):
    values = noise(256 * MIB)
    pq.write_table(pa.table({"n": values}), file := job.folder / "x.parquet", len(values), use_dictionary=False)
    players = job.spawn(send_folder, GUEST, file), job.spawn(write_folder, HOST, job.folder / "out")
    assert max(player.result() for player in players) < 200
    assert np.array_equal(pq.read_table(job.folder / "out")["n"], values)


@pytest.mark.parametrize("name", ["x.parquet", "x.csv", "x.arrow", "x.feather", "new/folder/X.CSV"])
@pytest.mark.parametrize("as_uri", [False, True])
def test_the_suffix_chooses_the_format_and_values_come_back(tmp_path, name, as_uri):
    file = tmp_path / name
    Table.from_arrow(PEOPLE).write(file.as_uri() if as_uri else file)
    assert file.read_bytes()[:4] == {".parquet": b"PAR1", ".csv": b"id,a"}.get(file.suffix.lower(), b"ARRO")
    assert Table.read(file).to_arrow() == PEOPLE


@pytest.mark.parametrize("format", [None, "csv", "tsv", "arrow"])
def test_a_folder_gets_a_file_per_partition(parts, tmp_path, format):
    Table.read(parts).write(out := tmp_path / "out", format=format)
    assert len(list(out.glob(f"*.{format or 'parquet'}"))) == 3
    table = Table.read(out)
    assert sizes(table) == [10, 0, 5]
    assert table.to_arrow()[1].to_pylist() == list(map(str, range(15)))
    with pytest.raises(ConfigError, match="already holds data"):
        table.write(out)


def test_an_arrow_file_takes_batches_with_different_dictionaries(tmp_path):
    kinds = pa.chunked_array([pa.array(each).dictionary_encode() for each in (["a", "b"], ["c"], ["b", "d"])])
    Table.from_arrow({"kind": kinds}).write(tmp_path / "x.arrow")
    assert pa.ipc.open_file(tmp_path / "x.arrow").read_all()["kind"].to_pylist() == list("abcbd")


def test_an_arrow_stream_is_read_too(tmp_path):
    with pa.ipc.new_stream(tmp_path / "x.arrow", PEOPLE.schema) as writer:
        writer.write_table(PEOPLE, 1)
    assert Table.read(tmp_path / "x.arrow", partitions=3).partition(2).to_arrow() == PEOPLE[2:]


def test_pairs_are_written_as_two_columns_of_the_widest_type(tmp_path):
    pairs = [(key, key) for key in range(2000)] + [(2000, 0.5)]
    Table.from_pairs(pairs).write(tmp_path / "x.parquet")
    assert [(row["key"], row["value"]) for row in Table.read(tmp_path / "x.parquet")] == pairs
    with pytest.raises(ConfigError, match="share one Arrow type"):
        Table.from_pairs([(1, "a"), (2, object())]).write(tmp_path / "x.parquet")


@pytest.mark.parametrize("name", ["x.csv", "x.tsv"])
def test_a_column_that_text_cannot_hold_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match="column 'tags' .* cannot be written as text"):
        Table.from_arrow({"tags": [[1]]}).write(tmp_path / name)


@pytest.mark.parametrize("name", ["old.parquet", "old.csv", "old.tsv", "old.arrow", "folder"])
def test_a_write_that_fails_midway_leaves_what_was_there(parts, tmp_path, name):
    table, out = Table.read(parts), tmp_path / "out"
    Table.from_arrow({"n": [1]}).write(out / (name if "." in name else "other.csv"))
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    (parts / "c.parquet").unlink()
    with pytest.raises(CorruptDataError, match="c.parquet"):
        table.write(out / name)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before


def test_a_table_can_replace_the_file_that_it_reads(parts):
    Table.read(file := parts / "a.parquet", partitions=2).partition(1).write(file)
    assert numbers(Table.read(file)) == [5, 6, 7, 8, 9]
