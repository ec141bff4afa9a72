"""The one schema of several files."""

from collections.abc import Sequence
from functools import reduce

import pyarrow as pa

from federation.codec.arrow_metadata import RangeIndex, range_index, trimmed, with_range_index, without_mention_of
from federation.codec.visible import types_in
from federation.errors import ConfigError
from federation.tables.files.source import DataFile

_PLAIN = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def shared_schema(parts: Sequence[DataFile], columns: Sequence[str] | None) -> pa.Schema:
    """The first file's, with types that hold the others' too. Their columns may be in another order."""
    first = parts[0]
    schema = original = _chosen(first, columns)
    for part in parts[1:]:
        if (other := _chosen(part, columns)).equals(schema):
            continue
        if odd := sorted(set(schema.names) ^ set(other.names)):
            raise ConfigError(
                f"column {odd[0]!r} is in only one of {part.location} and {first.location}; "
                "name those they share in columns="
            )
        for position, (field, its) in enumerate(zip(schema, _chosen(part, schema.names), strict=True)):
            if (kind := _unified(field.type, its.type)) is None:
                raise ConfigError(
                    f"{part.location}: column {field.name!r} is {its.type}, but {field.type} in {first.location}; "
                    "leave it out with columns=, or read the files apart"
                )
            schema = schema.set(position, field.with_type(kind).with_nullable(field.nullable or its.nullable))
    retyped = [field.name for field, before in zip(schema, original, strict=True) if field.type != before.type]
    schema = without_mention_of(trimmed(schema, retyped=retyped), set(first.schema.names) - set(schema.names))
    if (index := range_index(schema)) and (joined := _joined_index(parts)) != index:
        return with_range_index(schema, joined)
    return schema


def without_views(field: pa.Field) -> pa.Field:
    """polars keeps its text and its categories as views, which much of Arrow cannot work on."""
    if pa.types.is_dictionary(kind := field.type):
        return field.with_type(
            pa.dictionary(kind.index_type, _PLAIN.get(kind.value_type, kind.value_type), kind.ordered)
        )
    return field.with_type(_PLAIN.get(kind, kind))


def _chosen(part: DataFile, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return part.schema
    for name in columns:
        if part.schema.get_field_index(name) < 0:
            raise ConfigError(f"{part.location} has no column {name!r}, or several; check columns=")
    return pa.schema([part.schema.field(name) for name in columns], part.schema.metadata)


def _unified(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """None if there is no such type, or it would turn text into bytes or decimals into floats."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_dictionary(one) != pa.types.is_dictionary(other):
        one, other = (each.value_type if pa.types.is_dictionary(each) else each for each in (one, other))
    if pa.types.is_decimal(one) or pa.types.is_decimal(other):  # Arrow leaves an integer too few digits.
        one, other = (pa.decimal128(20) if pa.types.is_integer(each) else each for each in (one, other))
    try:
        schemas = [pa.schema({"": _PLAIN.get(each, each)}) for each in (one, other)]
        kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return None
    for is_exact in pa.types.is_decimal, _is_text:
        if sum(map(is_exact, types_in(kind))) < max(sum(map(is_exact, types_in(each))) for each in (one, other)):
            return None
    return kind


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _joined_index(parts: Sequence[DataFile]) -> RangeIndex | None:
    """An unnamed one, if each file's goes on where the last one's ended."""
    return reduce(_joined, own_indexes(parts))


def _joined(one: RangeIndex | None, other: RangeIndex | None) -> RangeIndex | None:
    if one is None or other is None:
        return None
    start, step, count = one.labels.start, one.labels.step, len(one.labels) + len(other.labels)
    labels = range(start, start + step * count, step)
    return one._replace(labels=labels) if labels[len(one.labels) :] == other.labels else None


def own_indexes(parts: Sequence[DataFile]) -> list[RangeIndex | None]:
    """Each file's pandas `RangeIndex`, or None where it does not fit the rows."""
    indexes = [range_index(part.schema) for part in parts]
    if (whole := indexes[0]) and indexes.count(whole) == len(parts):
        labels, shares = whole.labels, list[RangeIndex | None]()
        if len(labels) == sum(part.rows for part in parts):  # As the first release wrote a folder.
            for part in parts:
                shares.append(whole._replace(labels=labels[: part.rows]))
                labels = labels[part.rows :]
            return shares
    return [each if each and len(each.labels) == part.rows else None for each, part in zip(indexes, parts, strict=True)]
