"""Opens files of any format as one source."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from federation.codec.arrow_metadata import range_index, with_range_index
from federation.codec.visible import rebuilt_batch
from federation.errors import ConfigError
from federation.tables.columnar import ColumnSource
from federation.tables.files.added_columns import folder_column, with_added_columns
from federation.tables.files.csv import open_csvs
from federation.tables.files.csv_options import CsvOptions
from federation.tables.files.filtering import RowFilter, filtered
from federation.tables.files.formats import READ_OPTIONS, format_of, given_options
from federation.tables.files.ipc import IpcFile
from federation.tables.files.location import AnyPath, Location
from federation.tables.files.parquet import check_summary, open_parquets
from federation.tables.files.schemas import shared_schema
from federation.tables.files.search import find_files, listed
from federation.tables.files.source import DataFile, FileColumns, readable
from federation.tables.files.table_formats import TableFormat, reading, table_format_of
from federation.tables.files.tsv import open_tsvs
from federation.tables.held import copied_to_disk


def open_files(
    paths: AnyPath | Iterable[AnyPath], format: str | None, columns: Sequence[str] | None, filter: Any, **options: Any
) -> ColumnSource:
    _check_names("columns", columns)
    _check_names("names", options["names"])
    rule, given = None if filter is None else RowFilter(filter), listed(paths)
    for path in given:
        if path and (table := table_format_of(Location.of(path))):
            if len(given) > 1:
                raise ConfigError(f"{Location.of(path)} is {table.name}; give that folder alone")
            for name, value in (options | {"format": None if format == "parquet" else format}).items():
                if value is not None:
                    raise ConfigError(f"{Location.of(path)} is {table.name}, to which {name}= does not apply")
            return _copy_of_table(path, table, columns, rule)
    found = find_files(given)
    locations, folder_names = [location for location, _ in found], (name for _, values in found for name in values)
    for path in given:
        check_summary(Location.of(path), locations)
    folders = {name: folder_column(name, found) for name in dict.fromkeys(folder_names)}
    if isinstance(types := options["column_types"], Mapping):
        folders |= {name: folder_column(name, found, types[name]) for name in folders if name in types}
        options["column_types"] = {name: kind for name, kind in types.items() if name not in folders} or None

    def is_wanted(name: str) -> bool:
        return columns is None or name in columns or bool(rule and rule.may_use(name))

    def opened(numbers: Sequence[int]) -> tuple[Sequence[DataFile], dict[str, pa.Array]]:
        files = _opened([locations[number] for number in numbers], format, is_wanted, options)
        return files, {name: values.take(list(numbers)) for name, values in folders.items()}

    every = range(len(locations))
    passing = rule.files_that_may_pass(folders) if rule else None
    files, values = opened(every if passing is None else passing.tolist() or [0])  # One is needed for its schema.
    if passing is not None and any(name in file.schema.names for file in files for name in folders):
        files, values = opened(every)  # A file's own column stands, so its folder's name says nothing.
    parts = with_added_columns(files, values)
    schema = shared_schema(parts, columns)
    if rule is None:
        return FileColumns(parts, schema)
    parts = filtered(parts, rule, shared_schema(parts, rule.columns_in(parts[0].schema)))
    return FileColumns(parts, with_range_index(schema, None) if range_index(schema) else schema)


def _copy_of_table(
    path: str, table: TableFormat, columns: Sequence[str] | None, rule: RowFilter | None
) -> ColumnSource:
    """The library's order of rows may differ from one scan to the next, so there is only one."""
    with reading(path, table) as reader:
        if unknown := sorted(set(columns or ()) - set(reader.schema.names)):
            raise ConfigError(f"{Location.of(path)} has no column {unknown[0]!r}; check columns=")
        schema = pa.schema(map(reader.schema.field, columns or reader.schema.names))
        batches = (rebuilt_batch(batch, rule.passing(batch)) if rule else batch for batch in reader)
        return copied_to_disk(schema, (batch.select(schema.names) for batch in batches))


def _opened(
    locations: list[Location], format: str | None, is_wanted: Callable[[str], bool], options: dict[str, Any]
) -> Sequence[DataFile]:
    formats = {format_of(location, format, reading=True): location for location in locations}
    if len(formats) > 1:
        raise ConfigError(f"{' and '.join(map(str, formats.values()))} differ in format; choose one with a glob")
    (found,) = formats
    options = given_options(found, options, READ_OPTIONS)
    if found == "csv":
        return open_csvs(locations, CsvOptions(**options), is_wanted)
    if found == "tsv":
        return open_tsvs(locations, format is not None, **options)
    return open_parquets(locations, is_wanted) if found == "parquet" else list(map(_open_ipc, locations))


def _open_ipc(location: Location) -> DataFile:
    with readable(location):
        return IpcFile(location)


def _check_names(option: str, names: Sequence[str] | None) -> None:
    if names is None:
        return
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_list or not names or len(set(names)) < len(names):
        raise ConfigError(f"{option}= must be a list of one or more column names, each once")
