"""Writes CSV that reads back as it was, and that a spreadsheet does not run."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.csv as arrow_csv

from federation.tables.files import text
from federation.tables.files.csv import used_rows
from federation.tables.files.location import Location

_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^\s|\s$')


def write_csv(
    location: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch], escape_formulas: bool = True
) -> None:
    """Text is always quoted and names only where they must be, which is how the reader knows "123" for text."""

    def escaped(cells: pa.Array) -> pa.Array:
        return text.escape_formulas(cells) if escape_formulas else cells

    def prepared(name: str, cells: pa.Array) -> pa.Array:
        kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
        plain = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
        return cells.cast(kind) if plain else escaped(text.as_text(location, name, cells))

    header = ",".join(map(_header_cell, escaped(pa.array(schema.names, pa.string())).to_pylist()))
    with location.create() as file:
        file.write((header or '""').encode() + b"\n")
        texts = (pa.record_batch(list(map(prepared, schema.names, each.columns)), schema.names) for each in batches)
        following = next(texts, None)
        while (cells := following) is not None:
            following = next(texts, None)
            # The reader would drop a last row of bare delimiters.
            ends_in_nulls = following is None and used_rows(cells) < len(cells)
            arrow_csv.write_csv(cells[: len(cells) - ends_in_nulls], file, arrow_csv.WriteOptions(include_header=False))
            if ends_in_nulls:
                file.write(b'""' + b"," * (len(schema) - 1) + b"\n")


def _header_cell(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if _NEEDS_QUOTES.search(name) else name
