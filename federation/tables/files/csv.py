"""CSV. Opening reads every file through once, to count its rows and settle each column's type."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from federation.errors import ConfigError
from federation.tables.files import text
from federation.tables.files.csv_cells import LAYOUT_ADVICE, CsvCells, CsvOptions
from federation.tables.files.csv_layout import NUMBER, sniff
from federation.tables.files.csv_spellings import MisfitError
from federation.tables.files.csv_types import Column, ColumnSurvey, Conventions, named_type
from federation.tables.files.location import Location
from federation.tables.files.source import DataFile, readable, rows_of

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"\W*((grand|sub) ?)?(totals?|totale|sum|summe|gesamt(summe)?|somme|totaal|合计)\W*", re.IGNORECASE)


class CsvFile(DataFile):
    def __init__(self, location: Location, options: CsvOptions, is_wanted: Callable[[str], bool]) -> None:
        super().__init__(location)
        self.options, self._cells = options, CsvCells(location, options)
        first = next(self._cells.batches())
        self.header: list[str] = [cells[0].as_py() or "" for cells in first.columns]
        # pyarrow shows quotes only by not taking a quoted cell for null.
        self._is_quoted = [cells[0].is_valid for cells in next(self._cells.batches(self.header)).columns]
        self.names: list[str] = list(options.names or self._names_in_header(is_wanted))
        if len(self.names) != len(self.header):
            raise ConfigError(f"{location} has {len(self.header)} columns, but names= has {len(self.names)}")
        if any("\0" in cell for cell in self.header):
            raise ConfigError(f"{location} is not {options.encoding}; set encoding=, such as 'utf-16-le'")
        chosen = [(index, name) for index, name in enumerate(self.names) if is_wanted(name)]
        # Spreadsheets save unused columns too. pandas leaves its first column unnamed, and that one is kept.
        self._unnamed = [index for index, name in chosen if index and not name]
        self._chosen = {name: index for index, name in chosen if index not in self._unnamed}
        self._has_unnamed_data = any(first.column(index).null_count < len(first) for index in self._unnamed)
        self._edges: dict[str, pa.RecordBatch] = {}
        """The first and last rows, by the option that would skip them."""

    def is_plain(self) -> bool:
        """Whether its first row is surely a header that was cut rightly."""
        first, *others = self.header
        is_cut = (
            bool(others)
            and not re.search(r"[,|]|^sep=", first)
            and not re.search("[;\t]", "".join(self.header))
            and not others[0].startswith(" ")
        )
        return is_cut and any(self._chosen) and not self._has_unnamed_data

    def survey(self, surveys: Mapping[str, ColumnSurvey]) -> None:
        """Counts the rows, and shows each column to its survey, but for its first and last rows."""
        self._check_names()
        first_values: dict[str, tuple[int, str]] = {}
        batches, seen = self._body(self._cells.batches()), 0
        if self.options.skip_footer:
            kept = max(0, _count_used(self._body(self._cells.batches())) - self.options.skip_footer)
            batches = rows_of(batches, range(kept))
        self.rows = 0
        for batch in batches:
            for index in self._unnamed:
                if batch.column(index).null_count < batch.num_rows:
                    raise self._badly_named(index)
            for name, index in self._chosen.items():
                cells = batch.column(index)
                if name not in first_values and (row := pc.not_equal(cells, "").index(True).as_py()) >= 0:
                    first_values[name] = seen + row, cells[row].as_py()
            if used := used_rows(batch):
                self._see_middle(batch[:used], surveys)
                self.rows = seen + used
            seen += batch.num_rows
            last_cell = batch.columns[-1][-1].as_py() or ""
        if seen and ("\n" in last_cell or "\r" in last_cell):
            self._cells.check_quotes_closed()
        for name in self._quoted_as_text(first_values):
            surveys[name].settle_as_text()

    def warn_of_edges(self, surveys: Mapping[str, ColumnSurvey]) -> None:
        for option, edge in self._edges.items():
            is_last = option == "skip_footer"
            words = {name: edge.column(index) for name, index in self._chosen.items()}
            words = {name: cell for name, cell in words.items() if not NUMBER.match(cell[0].as_py() or "0")}
            is_odd = any(surveys[name].would_become_text(cell) for name, cell in words.items())
            if is_odd or (is_last and any(_TOTAL.fullmatch(cells[0].as_py() or "") for cells in edge.columns)):
                row = "last row may hold totals or a note" if is_last else "first row may hold units or more names"
                log.warning("%s: its %s, and is read as data; set %s=1 to leave it out", self.location, row, option)

    def survey_edges(self, surveys: Mapping[str, ColumnSurvey]) -> None:
        while self._edges:
            self._see(self._edges.popitem()[1], surveys)

    def settle(self, columns: Mapping[str, Column]) -> None:
        self._columns = {name: columns[name] for name in self._chosen}
        self.schema = pa.schema([(name, column.type) for name, column in self._columns.items()])

    def read(self, wanted: range, names: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in rows_of(self._body(self._cells.batches()), wanted):
            chosen = [name for name in self._chosen if name in names] or list(self._chosen)
            yield (
                pa.record_batch([self._converted(batch, name) for name in chosen], chosen)
                if chosen
                else batch.select([])
            )

    def _see_middle(self, batch: pa.RecordBatch, surveys: Mapping[str, ColumnSurvey]) -> None:
        if not self._edges:
            self._edges["skip_after_header"], batch = batch.take([0]), batch[1:]
        if len(batch):
            if (earlier := self._edges.get("skip_footer")) is not None:
                self._see(earlier, surveys)
            self._see(batch[: len(batch) - 1], surveys)
            self._edges["skip_footer"] = batch.take([len(batch) - 1])

    def _see(self, batch: pa.RecordBatch, surveys: Mapping[str, ColumnSurvey]) -> None:
        for name, index in self._chosen.items():
            surveys[name].see(batch.column(index))

    def _converted(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        column = self._columns[name]
        try:
            return column.convert(self._unescaped(batch.column(self._chosen[name])), self.options.decimal)
        except (pa.ArrowException, MisfitError):
            advice = f"it {column.doubt}" if column.doubt else "check column_types="
            raise ConfigError(
                f"{self.location}: column {name!r} has a cell that is not {column.type}; {advice}"
            ) from None

    def _body(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        first_row = (not self.options.names) + self.options.skip_after_header
        return rows_of(batches, range(first_row, 1 << 62))

    def _names_in_header(self, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        """Spaces around a name are dropped, unless it is quoted or asked for with them."""
        for name, is_quoted in zip(self._unescaped(pa.array(self.header)).to_pylist(), self._is_quoted, strict=True):
            is_asked_for = name in self.options.column_types or (is_wanted(name) and not is_wanted(name.strip()))
            yield name if is_quoted or is_asked_for else name.strip()

    def _unescaped(self, cells: pa.Array) -> pa.Array:
        return text.unescape_formulas(cells) if self.options.escape_formulas else cells

    def _quoted_as_text(self, first_values: Mapping[str, tuple[int, str]]) -> Iterator[str]:
        """Columns whose first value has quotes that it does not need, unless the file quotes its whole header too."""
        if all(self._is_quoted):
            return
        unseen = {name: row for name, (row, value) in first_values.items() if self.options.separator not in value}
        batches, rows = self._body(self._cells.batches([value for _, value in first_values.values()])), 0
        while unseen:
            batch = next(batches)
            for name in [name for name, row in unseen.items() if row < rows + batch.num_rows]:
                if batch.column(self._chosen[name])[unseen.pop(name) - rows].is_valid:
                    yield name
            rows += batch.num_rows

    def _check_names(self) -> None:
        if len(self.header) == 1 and "," in self.header[0] and not self._is_quoted[0]:
            raise ConfigError(f"{self.location} may be separated by ','; check delimiter=")
        for name, index in self._chosen.items():
            if name and self.names.count(name) > 1:
                raise self._badly_named(index)

    def _badly_named(self, index: int) -> ConfigError:
        return ConfigError(
            f"{self.location}: the name of column {index + 1} is blank or repeated; "
            f"{LAYOUT_ADVICE}, or choose others with columns="
        )


def used_rows(batch: pa.RecordBatch) -> int:
    """Up to the last row that is more than delimiters, since spreadsheets save unused rows too."""
    if batch.num_columns == 1 or any(cells[-1].is_valid for cells in batch.columns):
        return int(batch.num_rows)
    used = pc.indices_nonzero(reduce(pc.or_, map(pc.is_valid, batch.columns)))
    return int(used[-1].as_py()) + 1 if len(used) else 0


def _count_used(batches: Iterator[pa.RecordBatch]) -> int:
    count = seen = 0
    for batch in batches:
        count, seen = (seen + used if (used := used_rows(batch)) else count), seen + len(batch)
    return count


def open_csvs(locations: Sequence[Location], options: CsvOptions, is_wanted: Callable[[str], bool]) -> list[CsvFile]:
    types = {name: named_type(name, kind) for name, kind in options.column_types.items()}
    files = []
    for location in locations:
        with readable(location):
            files.append(file := _laid_out(location, options, is_wanted))
        if unknown := sorted(types.keys() - set(file.names)):
            raise ConfigError(f"{location} has no column {unknown[0]!r}; check column_types=, or {LAYOUT_ADVICE}")
    separator = ";" if any(file.options.separator == ";" for file in files) else ","
    conventions = Conventions(options.decimal, options.date_format, separator)
    surveys: dict[str, ColumnSurvey] = defaultdict(lambda: ColumnSurvey(conventions))
    for step in CsvFile.survey, CsvFile.warn_of_edges, CsvFile.survey_edges:
        for file in files:
            with readable(file.location):
                step(file, surveys)
    marks = {mark for name, survey in surveys.items() if name not in types and (mark := survey.decimal_mark())}
    columns: dict[str, Column] = defaultdict(lambda: Column(pa.string()))
    columns |= {name: survey.settle(marks) for name, survey in surveys.items()}
    for name, column in columns.items():
        if column.doubt and name not in types:
            log.warning("%s: column %r stays text, since it %s", locations[0], name, column.doubt)
    columns |= {name: columns[name]._replace(type=kind) for name, kind in types.items()}
    for file in files:
        file.settle(columns)
    return files


def _laid_out(location: Location, options: CsvOptions, is_wanted: Callable[[str], bool]) -> CsvFile:
    """As the options say, if that gives a table, and otherwise as it is sniffed."""
    with suppress(ConfigError):  # If the layout was not the cause, it is raised again below.
        file = CsvFile(location, options, is_wanted)
        if file.is_plain():
            return file
    return CsvFile(location, sniff(location, options), is_wanted)
