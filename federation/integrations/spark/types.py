"""Arrow has more types than Spark. A column takes the nearest one that holds all its values, or is refused."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from federation.errors import ConfigError, CorruptDataError

_MAX_DECIMAL_DIGITS = 38
_NATIVE = pa.null(), pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64()
_NEAREST = {kind.id: kind for kind in _NATIVE} | {
    kind.id: nearest
    for nearest, kinds in [
        (pa.int16(), [pa.uint8()]),
        (pa.int32(), [pa.uint16()]),
        (pa.int64(), [pa.uint32()]),
        (pa.decimal128(20, 0), [pa.uint64()]),
        (pa.float32(), [pa.float16()]),
        (pa.string(), [pa.string(), pa.large_string(), pa.string_view()]),
        (pa.binary(), [pa.binary(), pa.binary(1), pa.large_binary(), pa.binary_view()]),
        (pa.date32(), [pa.date32(), pa.date64()]),
        (pa.duration("us"), [pa.duration("us")]),
    ]
    for kind in kinds
}
"""By type id, which is the same for every width and unit."""


def positional_names(count: int) -> list[str]:
    """`mapInArrow` goes by names, and fails on one that has a dot or a namesake. So columns pass it under these."""
    return [f"c{index}" for index in range(count)]


def spark_schemas(schema: pa.Schema) -> tuple[pa.Schema, Any]:
    """What `convert` should make of these columns, in Arrow's terms and in Spark's."""
    if not schema.names:
        raise ConfigError("Spark cannot take a table that has no columns")
    fields = []
    for field in schema:
        try:
            fields.append(loosened(field, _nearest))
        except LookupError:
            raise ConfigError(
                f"column {field.name!r:.80} has the type {str(field.type)!r:.200}, which Spark cannot hold; "
                "the sender must cast it"
            ) from None
    return pa.schema(fields), StructType(list(map(_spark_field, fields, positional_names(len(fields)))))


def convert(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for column, field in zip(batch.columns, schema, strict=True):
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowException:  # Its text quotes the value.
            raise ConfigError(
                f"column {field.name!r:.80} holds a value that Spark's {str(field.type)!r:.200} would change; "
                "the sender must round or cast it"
            ) from None
    return pa.RecordBatch.from_arrays(columns, names=positional_names(len(columns)))


def loosened(field: pa.Field, change: Callable[[pa.DataType], pa.DataType] = lambda kind: kind) -> pa.Field:
    """Nullable at every depth, and with `change` applied to each type from the outside in.

    The two mean different things by "not null". Spark relies on it, while Arrow lets a table break it; and Spark
    puts nulls in the fields of a null struct, which Arrow then refuses to cast.
    """
    kind = change(field.type)
    if pa.types.is_map(kind):
        kind = pa.map_(loosened(kind.key_field, change).type, loosened(kind.item_field, change))
    elif pa.types.is_list(kind):
        kind = pa.list_(loosened(kind.value_field, change))
    elif pa.types.is_struct(kind):
        kind = pa.struct([loosened(inner, change) for inner in kind])
    return field.with_type(kind).with_nullable(True)


def _spark_field(field: pa.Field, name: str) -> Any:
    try:
        return from_arrow_schema(pa.schema([field.with_name(name)]), prefer_timestamp_ntz=True)[0]
    except Exception:  # Spark parses the metadata that the peer gave the field.
        raise CorruptDataError(f"column {field.name!r:.80} has metadata for Spark that is malformed") from None


def _nearest(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _nearest(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _nearest(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC" if kind.tz else None)
    if pa.types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _MAX_DECIMAL_DIGITS:
        return pa.decimal128(kind.precision, kind.scale)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(kind.value_field)
    if pa.types.is_map(kind) or (pa.types.is_struct(kind) and len({inner.name for inner in kind}) == kind.num_fields):
        return kind
    return _NEAREST[kind.id]
