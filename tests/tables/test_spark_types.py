"""How Arrow's columns are handed to Spark. None of this needs a JVM."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from federation import ConfigError, CorruptDataError
from federation.codec.columns import entry_points, read_batches_from
from federation.integrations.spark.types import convert, spark_schemas

NOON = datetime(2020, 1, 1, 12)


def converted(column):
    batch = pa.record_batch({"x": column})
    arrow_schema, spark_schema = spark_schemas(batch.schema)
    return convert(batch, arrow_schema)[0], spark_schema[0].dataType.simpleString()


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (255, pa.uint8(), "smallint"),
        (2**16 - 1, pa.uint16(), "int"),
        (2**32 - 1, pa.uint32(), "bigint"),
        (2**64 - 1, pa.uint64(), "decimal(20,0)"),
        (np.float16(1.5), pa.float16(), "float"),
        (Decimal("1.25"), pa.decimal256(38, 2), "decimal(38,2)"),
        (Decimal("1.25"), pa.decimal32(5, 2), "decimal(5,2)"),
        ("é", pa.large_string(), "string"),
        ("é" * 20, pa.string_view(), "string"),
        ("é", pa.dictionary(pa.int8(), pa.large_string()), "string"),
        (b"abc", pa.binary(3), "binary"),
        (b"abc", pa.binary_view(), "binary"),
        (date(2020, 2, 29), pa.date64(), "date"),
        (NOON, pa.timestamp("ns"), "timestamp_ntz"),
        (NOON.replace(tzinfo=UTC), pa.timestamp("s", "Asia/Tokyo"), "timestamp"),
        (timedelta(seconds=3), pa.duration("ms"), "interval day to second"),
        ([1, None], pa.large_list(pa.uint8()), "array<smallint>"),
        ([1, 2], pa.list_(pa.float32(), 2), "array<float>"),
        ([("a", 1)], pa.map_(pa.large_string(), pa.uint32()), "map<string,bigint>"),
        ({"a": ["b"]}, pa.struct({"a": pa.list_(pa.dictionary(pa.int8(), pa.string()))}), "struct<a:array<string>>"),
    ],
    ids=str,
)
def test_a_column_keeps_its_values_in_the_nearest_type(value, kind, expected):
    column, spark_type = converted(pa.array([None, value, None, value], kind).slice(1))
    assert (column.to_pylist(), spark_type) == ([value, None, value], expected)


def test_an_extension_type_becomes_its_storage():
    column, spark_type = converted(pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), np.uint8)))
    assert (column.to_pylist(), spark_type) == ([[1, 1, 1, 1]], "array<smallint>")


@pytest.mark.parametrize(
    "kind",
    [
        pa.time32("s"),
        pa.decimal256(39, 0),
        pa.decimal128(5, -2),
        pa.month_day_nano_interval(),
        pa.list_(pa.dense_union([pa.field("a", pa.int8())])),
        pa.run_end_encoded(pa.int32(), pa.int8()),
        pa.struct([("a", pa.int8()), ("a", pa.int8())]),
    ],
    ids=str,
)
def test_a_type_that_spark_lacks_is_refused_by_column(kind):
    with pytest.raises(ConfigError, match="column 'odd' has the type .* which Spark cannot hold"):
        spark_schemas(pa.schema({"id": pa.int64(), "odd": kind}))


@pytest.mark.parametrize("kind", [pa.timestamp("ns"), pa.duration("ns"), pa.timestamp("s")], ids=str)
def test_a_value_that_would_change_is_refused_and_not_quoted(kind):
    with pytest.raises(ConfigError, match="column 'x' holds a value that Spark's .* would change") as caught:
        converted(pa.array([1234567890123456789], kind))
    assert "12345" not in str(caught.value)


def test_malformed_metadata_is_refused_by_column():
    with pytest.raises(CorruptDataError, match="column 'x' has metadata"):
        spark_schemas(pa.schema([pa.field("x", pa.int8(), metadata={"SPARK::metadata::json": "{"})]))


def test_spark_is_never_promised_that_a_column_has_no_nulls():
    kind = pa.struct([pa.field("a", pa.list_(pa.field("item", pa.int64(), nullable=False)), nullable=False)])
    values = [None, {"a": None}, {"a": [None]}]
    _, spark_schema = spark_schemas(pa.schema([pa.field("x", kind, nullable=False)]))
    assert spark_schema == spark_schema.toNullable()
    assert converted(pa.array(values, kind))[0].to_pylist() == values


@pytest.mark.parametrize(("is_coded", "first_rows"), [(False, [0, 0, 2, 2]), (True, [0])])
def test_reading_can_begin_at_any_batch_unless_there_are_dictionaries(is_coded, first_rows):
    columns = [pa.array(texts, pa.string()) for texts in (["a", "b"], [], ["c"])]
    batches = [pa.record_batch({"x": column.dictionary_encode() if is_coded else column}) for column in columns]
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batches[0].schema) as writer:
        for batch in batches:
            writer.write(batch)
    data = memoryview(sink.getvalue())
    assert [row for row, _ in entry_points(data)] == first_rows
    for row, offset in entry_points(data):
        assert [text for batch in read_batches_from(data, offset) for text in batch["x"].to_pylist()] == [*"abc"][row:]
