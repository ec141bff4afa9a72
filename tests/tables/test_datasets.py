"""Partitioned folders, filters, and Arrow's datasets and readers."""

import os
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import dataset

from federation import ConfigError, CorruptDataError, Table
from tests.codec.helpers import round_trip
from tests.jobs import MIB, noise
from tests.testbed.memory import PeakGrowth

VISITS = pa.table(
    {
        "n": range(12),
        "note": [f"note {number}" for number in range(12)],
        "site": ["007"] * 4 + ["a/b c"] * 4 + [None] * 4,
        "year": [2025, 2025, 2026, 2026] * 3,
    }
)


@pytest.fixture(params=["parquet", "arrow", "csv"])
def root(request, tmp_path):
    folder = tmp_path / "owner=me" / "visits"
    options = {"partitioning": ["site", "year"], "partitioning_flavor": "hive", "use_threads": False}
    dataset.write_dataset(VISITS, folder, format=request.param, max_rows_per_group=1, **options)
    (folder / "_SUCCESS").touch()
    return folder


def rows(table):
    return sorted(table, key=lambda row: row["n"])


def numbers(table):
    return sorted(row["n"] for row in table)


@pytest.mark.parametrize("pattern", ["", "/", "/**", "/**/part-*", "/*/*/*", "/site=*"])
def test_folders_names_become_columns(root, pattern):
    table = round_trip(Table.read(f"{root}{pattern}"))
    assert (rows(table), table.partitions, table.schema) == (VISITS.to_pylist(), 6, VISITS.schema)


def test_only_folders_below_the_given_one_count(root):
    assert Table.read(root / "site=007").schema.names == ["n", "note", "year"]


def test_a_folders_column_can_be_chosen_alone_or_left_out(root):
    assert sorted(row["year"] for row in Table.read(root, columns=["year"])) == [2025] * 6 + [2026] * 6
    assert Table.read(root, columns=["note", "n"]).schema.names == ["note", "n"]


def test_a_folders_dates_are_dates_and_a_files_own_column_stands(tmp_path):
    (folder := tmp_path / "day=2026-01-02/x=9").mkdir(parents=True)
    pq.write_table(pa.table({"x": [1]}), folder / "a.parquet")
    assert list(Table.read(tmp_path)) == [{"x": 1, "day": date(2026, 1, 2)}]


def test_other_subfolders_need_a_deep_glob(tmp_path):
    for number, name in enumerate(["a.csv", "old/b.csv", "old/older/c.csv", ".git/d.csv"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"n\n{number}\n")
    with pytest.raises(ConfigError, match=r"subfolders.*/\*\*"):
        Table.read(tmp_path)
    assert numbers(Table.read(f"{tmp_path}/**/*.csv")) == numbers(Table.read(f"{tmp_path}/**")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("rule", "passing"),
    [
        (pc.field("n") >= 9, [9, 10, 11]),
        ((pc.field("year") == 2026) & (pc.field("note") != "note 3"), [2, 6, 7, 10, 11]),
        (pc.field("site") != "007", [4, 5, 6, 7]),
        (pc.field("site").is_null(), [8, 9, 10, 11]),
        ([("site", "=", "007"), ("n", "in", [1, 2, 5])], [1, 2]),
        ([[("n", "<", 1)], [("n", ">", 10)]], [0, 11]),
        (pc.field("year") == 1999, []),
        (pc.field("n") < 0, []),
    ],
    ids=str,
)
def test_a_filter_keeps_the_rows_that_pass_and_may_use_columns_that_are_left_out(root, rule, passing):
    table = Table.read(root, columns=["n"], filter=rule, partitions=3)
    assert (numbers(round_trip(table)), table.count(), table.schema.names) == (passing, len(passing), ["n"])
    assert [row for index in range(3) for row in table.partition(index)] == list(table)
    assert [n for batch in table.batches(2, workers=0) for n in batch.reserved["n"]] == [row["n"] for row in table]


def test_a_filter_on_folders_opens_no_other_file(root):
    for file in root.glob("*/year=2025/*"):
        file.write_bytes(b"\xff damaged")
    assert numbers(Table.read(root, filter=[("year", "=", 2026)])) == [2, 3, 6, 7, 10, 11]


@pytest.mark.parametrize(
    "rule", ["n > 1", [("nope", "=", 1)], pc.field("n") == "secret", pc.field("n"), pc.field(0) > 1, [], 5], ids=str
)
def test_a_filter_that_does_not_fit_is_named(root, rule):
    with pytest.raises(ConfigError, match="filter=") as caught:
        Table.read(root, filter=rule)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("form", ["dataset", "filtered", "scanner", "reader"])
def test_arrows_datasets_and_readers_can_be_used_many_times(tmp_path, form):
    pq.write_table(VISITS, tmp_path / "x.parquet", row_group_size=5)
    data = dataset.dataset(tmp_path)
    data = {
        "dataset": data,
        "filtered": data.filter(pc.field("n") >= 0),
        "scanner": data.scanner(),
        "reader": VISITS.to_reader(5),
    }[form]
    table = Table.from_arrow(data, 2)
    assert table.schema == VISITS.schema
    assert round_trip(table).to_arrow() == table.to_arrow() == VISITS
    assert table.partition(1).to_arrow() == VISITS[6:]


@pytest.mark.parametrize("form", ["dataset", "reader"])
def test_they_stream(tmp_path, form):
    schema = pa.schema({"x": pa.uint64()})
    data = pa.RecordBatchReader.from_batches(schema, (pa.record_batch([noise(4 * MIB, n)], schema) for n in range(150)))
    if form == "dataset":
        with pq.ParquetWriter(tmp_path / "x.parquet", schema, use_dictionary=False, compression=None) as writer:
            for batch in data:
                writer.write(batch)
        data = dataset.dataset(tmp_path / "x.parquet")
    with PeakGrowth() as growth:
        Table.from_arrow(data).write(tmp_path / "out.arrow")
    assert os.path.getsize(tmp_path / "out.arrow") > 600 * MIB
    assert growth.mib < 250


def test_what_is_no_table_is_refused_without_quoting_it():
    for data in 5, {"a": [1], "b": [1, 2]}, {"a": [object()]}:
        with pytest.raises(ConfigError, match="does not make an Arrow table"):
            Table.from_arrow(data)


def test_a_filter_goes_by_a_files_own_column_and_not_by_its_folder(tmp_path):
    for folder, ages in {"age=10": [11, 17], "age=20": [25]}.items():
        Table.from_arrow({"age": ages}).write(tmp_path / folder / "x.parquet")
    assert list(Table.read(tmp_path, filter=[("age", ">", 15)])) == [{"age": 17}, {"age": 25}]
    assert Table.read(tmp_path, filter=pc.scalar(True)).count() == 3


def test_a_filter_works_on_the_text_of_polars(tmp_path):
    codes, views = pa.array([0, 1]), pa.array(["x", "y"], pa.string_view())
    columns = {"s": pa.array(["a", "b"], pa.string_view()), "c": pa.DictionaryArray.from_arrays(codes, views)}
    Table.from_arrow(columns).write(tmp_path / "x.arrow")
    assert list(Table.read(tmp_path, filter=[("s", "=", "b"), ("c", "=", "y")])) == [{"s": "b", "c": "y"}]


def test_a_folders_column_can_be_given_a_type(root):
    assert {row["year"] for row in Table.read(root, column_types={"year": "string"})} == {"2025", "2026"}


def test_a_dataset_whose_file_has_gone_is_a_typed_error(tmp_path):
    pq.write_table(VISITS, file := tmp_path / "x.parquet")
    table = Table.from_arrow(dataset.dataset(tmp_path))
    file.unlink()
    with pytest.raises(CorruptDataError, match="dataset"):
        table.to_arrow()
