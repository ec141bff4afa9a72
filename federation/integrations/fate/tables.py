"""FATE's tables as fedbus values, and back.

Only FATE's workers can read or fill a given partition, and only the process that connected can send. They meet in
a temporary folder with a file per partition, so rows stream, stay serialized, and never change partition.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import gettempdir

import pyarrow as pa
from fate.arch.computing.api import KVTable, KVTableContext
from fate.arch.computing.partitioners import get_partitioner_by_type
from fate.arch.computing.serdes import get_serdes_by_type

from federation import ConfigError, CorruptDataError, LimitError, Table
from federation.integrations.fate.partition_files import (
    SCHEMA,
    map_file,
    raise_refusal,
    read_partition,
    write_file,
    write_partition,
)
from federation.integrations.fate.pickles import check_pickle
from federation.storage.folders import hold_new_folder
from federation.tables.held import HeldColumns
from mq_backends.forking import release_in_children

MAX_PARTITIONS = 10_000
"""Each costs the receiver a file, a database and a task, and the peer only a few bytes."""

_FOLDER_PREFIX = "fedbus-partitions-"
_INTEGER_SERDES, _INTEGER_BYTES = 1, 8
_MAX_BATCH_ROWS = 1 << 16
"""Arrow copies the offsets of a batch that it writes, and a peer's batch may be of any size."""
_TYPE_LOOKUPS = {
    "key_serdes_type": get_serdes_by_type,
    "value_serdes_type": get_serdes_by_type,
    "partitioner_type": get_partitioner_by_type,
}


def start_workers(computing: KVTableContext) -> None:
    """FATE's standalone engine forks all its workers for its first task."""
    computing.parallelize([], partition=1).copy()


@contextmanager
def export_table(table: KVTable) -> Iterator[dict[str, object]]:
    """A value that can be sent until the block ends."""
    _check_partitions(table.num_partitions)
    with _temporary_files(table.num_partitions) as files:
        types = {name: getattr(table, name) for name in _TYPE_LOOKUPS}
        _map_partitions(table, partial(write_partition, files), types)
        rows = _joined(files)
        try:
            yield {"types": types, "rows": rows}
        finally:
            rows.release()  # A mapped file keeps its room on the disk.


def import_table(value: object, computing: KVTableContext, allow: frozenset[str] | None) -> KVTable:
    """`allow` is the party file's, or None for a peer whose rows need no check."""
    types, rows = _checked(value)
    check = None if allow is None else partial(_check_row, types, allow)
    with _temporary_files(rows.partitions) as files:
        _split(rows, files)
        # FATE maps without a shuffle only between tables with the same partitioner.
        empty = computing.parallelize([], partition=rows.partitions, **types)
        table = _map_partitions(empty, partial(read_partition, files, check), types)
        raise_refusal(files)
        return table


@contextmanager
def _temporary_files(count: int) -> Iterator[list[Path]]:
    """If this process is killed, the next one to move a table removes their folder."""
    folder = hold_new_folder(gettempdir(), _FOLDER_PREFIX)
    # FATE may fork its workers now, and they would hold the folder for as long as they live.
    release_in_children(folder, lambda inherited: inherited.release())
    try:
        yield [Path(folder.path, f"{index:06}.arrow") for index in range(count)]
    finally:
        folder.release()


def _check_row(types: dict[str, int], allow: frozenset[str], key: bytes, value: bytes) -> None:
    for data, serdes in (key, types["key_serdes_type"]), (value, types["value_serdes_type"]):
        if serdes != _INTEGER_SERDES:
            check_pickle(data, allow)
        elif len(data) != _INTEGER_BYTES:  # FATE may read it with the serializer of a table that it is joined to.
            raise CorruptDataError("the table holds an integer that is malformed")


def _map_partitions(table: KVTable, task: object, types: dict[str, int]) -> KVTable:
    return table.mapPartitionsWithIndexNoSerdes(task, **{f"output_{name}": number for name, number in types.items()})


def _checked(value: object) -> tuple[dict[str, int], Table]:
    match value:
        case {"types": dict(types), "rows": Table() as rows} if types.keys() == _TYPE_LOOKUPS.keys():
            _check_partitions(rows.partitions)
            for name, number in types.items():
                if not _is_known(name, number):
                    raise CorruptDataError(f"the table's {name} is not one that this FATE has")
            return types, rows
    raise CorruptDataError("FATE expects a table, and the peer sent another kind of value")


def _is_known(name: str, number: object) -> bool:
    try:
        return type(number) is int and _TYPE_LOOKUPS[name](number) is not None
    except ValueError:
        return False


def _check_partitions(count: int) -> None:
    if count > MAX_PARTITIONS:
        raise LimitError(f"the table has {count:,} partitions, and one of FATE's may have {MAX_PARTITIONS:,}")


def _joined(files: list[Path]) -> Table:
    partitions = list(map(map_file, files))
    return Table(HeldColumns(pa.concat_tables(partitions)), list(map(len, partitions)))


def _split(rows: Table, files: list[Path]) -> None:
    rest = _byte_pairs(rows)
    for index, file in enumerate(files):
        count = rows.partition(index).count()
        write_file(file, rest.slice(0, count).to_batches(_MAX_BATCH_ROWS))
        rest = rest.slice(count)


def _byte_pairs(rows: Table) -> pa.Table:
    """The schema comes first: received columns stay where they lie, but other rows would be loaded."""
    with suppress(ConfigError):  # Arrow cannot hold them.
        if rows.schema == SCHEMA:
            pairs = rows.to_arrow()
            if not any(column.null_count for column in pairs.columns):
                return pairs
    raise CorruptDataError("the table's rows are not FATE's pairs of serialized keys and values")
