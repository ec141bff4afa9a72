"""One partition of serialized rows as an Arrow file. FATE's workers run `write_partition` and `read_partition`.

`Table.read` and `Table.write` would import every format that they know, which takes longer than moving a small table.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from federation import FederationError

Row = tuple[bytes, bytes]
RowCheck = Callable[[bytes, bytes], None]

SCHEMA = pa.schema({"key": pa.large_binary(), "value": pa.large_binary()})
_REFUSAL = ".refusal"
_BATCH_BYTES = 1 << 20
_OFFSET_BYTES_PER_ROW = 16


def write_partition(files: Sequence[Path], index: int, rows: Iterable[Row]) -> list[Row]:
    """Returns no rows, since FATE makes a table of whatever a task returns."""
    columns = (list(zip(*batch, strict=True)) for batch in _batches(rows))
    write_file(files[index], (pa.record_batch(each, schema=SCHEMA) for each in columns))
    return []


def read_partition(files: Sequence[Path], check: RowCheck | None, index: int, _no_rows: Iterable[Row]) -> Iterator[Row]:
    """Stops before a refused row, and leaves the error for `raise_refusal`. FATE would keep only its text."""
    try:
        for row in _rows(files[index]):
            if check:
                check(*row)
            yield row
    except FederationError as error:
        files[index].with_suffix(_REFUSAL).write_bytes(pickle.dumps(error))


def raise_refusal(files: Sequence[Path]) -> None:
    for file in files:
        if (refusal := file.with_suffix(_REFUSAL)).exists():
            raise pickle.loads(refusal.read_bytes())  # Our own worker wrote it, in a private folder.


def write_file(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(batch)


def map_file(path: Path) -> pa.Table:
    """The rows stay on disk, and the file is closed."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def _rows(path: Path) -> Iterator[Row]:
    """One at a time, since the peer chose the size of a batch."""
    for batch in map_file(path).to_batches():
        for key, value in zip(*batch.columns, strict=True):
            yield key.as_py(), value.as_py()


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for key, value in rows:
        batch.append((key, value))
        size += len(key) + len(value) + _OFFSET_BYTES_PER_ROW
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
