"""A CSV file's cells, all as text. pyarrow's own guess at types drops zeros, and sees only the first block."""

import codecs
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import pyarrow as pa
from pyarrow import csv

from federation.errors import ConfigError, CorruptDataError, LimitError
from federation.tables.files.csv_padding import Unpadded
from federation.tables.files.location import Location

LAYOUT_ADVICE = "set delimiter=, skip_rows= if titles come before the header, or encoding="


@dataclass(frozen=True)
class CsvOptions:
    names: Sequence[str] | None = None
    delimiter: str | None = None
    encoding: str = "utf8"
    skip_rows: int | None = None
    skip_after_header: int = 0
    skip_footer: int = 0
    decimal: str | None = None
    date_format: str | None = None
    column_types: Mapping[str, Any] = field(default_factory=dict)
    escape_formulas: bool = True
    max_row_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        if self.delimiter is not None and not re.fullmatch(r"[\t !#-~] ?", str(self.delimiter)):
            raise ConfigError("delimiter= must be one ASCII character, which a space may follow")
        if self.decimal not in (None, ".", ","):
            raise ConfigError("decimal= must be '.' or ','")
        if self.date_format is not None and not _is_date_format(self.date_format):
            raise ConfigError("date_format= must give a day, month and year as strptime does, such as '%d/%m/%Y'")
        for name, least in {"skip_rows": 0, "skip_after_header": 0, "skip_footer": 0, "max_row_bytes": 1}.items():
            number = getattr(self, name)
            if (type(number) is not int or not least <= number < 1 << 31) and (name, number) != ("skip_rows", None):
                raise ConfigError(f"{name}= must be a whole number from {least} to 2**31 - 1")
        try:
            codecs.lookup(self.encoding)
        except (LookupError, TypeError):
            raise ConfigError(f"encoding={self.encoding!r} is not one that Python knows") from None

    @property
    def separator(self) -> str:
        return (self.delimiter or ",")[0]

    @property
    def is_padded(self) -> bool:
        return len(self.delimiter or ",") > 1


def _is_date_format(text: object) -> bool:
    """One with a time of day is not."""
    moment = datetime(2001, 2, 3, 4, 5, 6)
    try:
        return datetime.strptime(moment.strftime(str(text)), str(text)) == datetime(2001, 2, 3)
    except (ValueError, re.error):
        return False


class CsvCells:
    def __init__(self, location: Location, options: CsvOptions) -> None:
        self._location, self._options = location, options
        with self._open(csv.ConvertOptions(), skip_blank_lines=True) as reader:
            self._positions: list[str] = reader.schema.names

    def batches(self, nulls: Sequence[str] = ("",)) -> Iterator[pa.RecordBatch]:
        """Every row, the header too. A cell in `nulls` is null unless it is quoted."""
        convert = csv.ConvertOptions(
            column_types=dict.fromkeys(self._positions, pa.string()),
            null_values=nulls,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        # With one column, a blank line is how a null is written.
        with self._open(convert, skip_blank_lines=len(self._positions) > 1) as reader:
            yield from filter(len, reader)

    def check_quotes_closed(self) -> None:
        """pyarrow takes all that follows an unclosed quote as one cell."""
        with io.TextIOWrapper(self._stream(), self._options.encoding) as text:
            if sum(block.count('"') for block in iter(lambda: text.read(1 << 20), "")) % 2:
                raise CorruptDataError(f"{self._location}: a quote in the last column is never closed")

    def _content(self) -> pa.NativeFile | io.BufferedReader:
        options, stream = self._options, self._stream()
        if options.is_padded:
            return io.BufferedReader(
                Unpadded(io.TextIOWrapper(stream, options.encoding, newline=""), options.separator)
            )
        # pyarrow cannot count the cells of a first row that has no line end.
        head = stream.read(options.max_row_bytes)
        if 0 < len(head) < options.max_row_bytes and not (text := head.decode(options.encoding)).endswith(("\n", "\r")):
            return pa.BufferReader(f"{text}\n".encode(options.encoding))
        return self._stream()

    def _stream(self) -> pa.NativeFile:
        return self._location.system.open_input_stream(self._location.path)

    @contextmanager
    def _open(self, convert: csv.ConvertOptions, *, skip_blank_lines: bool) -> Iterator[csv.CSVStreamingReader]:
        options = self._options
        read = csv.ReadOptions(
            use_threads=False,
            block_size=options.max_row_bytes,
            skip_rows=options.skip_rows or 0,
            autogenerate_column_names=True,
            encoding="utf8" if options.is_padded else options.encoding,
        )
        parse = csv.ParseOptions(
            delimiter=options.separator,
            newlines_in_values=True,
            ignore_empty_lines=skip_blank_lines,
            invalid_row_handler=_skip_if_blank,
        )
        try:
            # The reader closes the stream itself, once its read-ahead has stopped.
            with csv.open_csv(self._content(), read, parse, convert) as reader:
                yield reader
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> Exception:
        """pyarrow's message quotes the row, so only its numbers are kept."""
        where, message = self._location, str(error)
        if found := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", message):
            row, expected, got = found.groups()
            return ConfigError(f"{where}: row {row} has {got} cells and the first has {expected}; {LAYOUT_ADVICE}")
        if isinstance(error, UnicodeError) or "invalid UTF8" in message:
            return ConfigError(f"{where} is not {self._options.encoding}; set encoding=, such as 'cp1252' or 'utf-16'")
        if "straddl" in message:
            return LimitError(f"{where} has an unclosed quote, or a row longer than max_row_bytes=")
        return ConfigError(f"{where} has no complete first row; check skip_rows=, encoding= and max_row_bytes=")


def _skip_if_blank(row: csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"
