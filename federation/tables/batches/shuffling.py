"""Mixes the rows of chunks, in bounded memory."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from federation.codec.arrow_arrays import Positions, positions_in, rebuilt
from federation.tables.batches.packing import Chunk

POOL_BYTES = 128 << 20


def shuffled(chunks: Iterable[Chunk], chance: np.random.Generator) -> Iterator[Chunk]:
    """Whenever the pool is full, a random half of it leaves."""
    pool, size = list[Chunk](), 0
    for chunk in chunks:
        pool.append(chunk)
        if (size := size + _size_of(chunk)) >= POOL_BYTES:
            pool = [_joined(pool)]
            leaving, staying = np.array_split(chance.permutation(len(pool[0].dense)), 2)
            yield _taken(pool[0], leaving)
            pool, size = [_taken(pool[0], staying)], size // 2
    if pool:
        pool = [_joined(pool)]
        yield _taken(pool[0], chance.permutation(len(pool[0].dense)))


def _size_of(chunk: Chunk) -> int:
    """Counted on exact copies, so that it is the same whether or not a worker has passed the chunk on."""
    columns = map(rebuilt, [*chunk.labels.values(), *chunk.reserved.values()])
    ids = sum(offsets.nbytes + values.nbytes for offsets, values in chunk.sparse)
    return int(chunk.dense.nbytes + ids + sum(column.get_total_buffer_size() for column in columns))


def _joined(chunks: list[Chunk]) -> Chunk:
    sparse = []
    for parts in zip(*(chunk.sparse for chunk in chunks), strict=True):
        offsets = np.concatenate([[0], *(np.diff(offsets) for offsets, _ in parts)]).cumsum()
        sparse.append((offsets, np.concatenate([values for _, values in parts])))
    return Chunk(
        sparse,
        np.concatenate([chunk.dense for chunk in chunks]),
        {name: pa.concat_arrays([chunk.labels[name] for chunk in chunks]) for name in chunks[0].labels},
        {name: pa.concat_arrays([chunk.reserved[name] for chunk in chunks]) for name in chunks[0].reserved},
    )


def _taken(chunk: Chunk, rows: Positions) -> Chunk:
    sparse = []
    for offsets, values in chunk.sparse:
        sizes = offsets[rows + 1] - offsets[rows]
        sparse.append((np.concatenate([[0], sizes.cumsum()]), values[positions_in(offsets[rows], sizes)]))
    return Chunk(
        sparse,
        chunk.dense[rows],
        {name: rebuilt(column, rows) for name, column in chunk.labels.items()},
        {name: rebuilt(column, rows) for name, column in chunk.reserved.items()},
    )
