"""A task's share of a table, as pieces that can be handed to another process."""

import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import pyarrow as pa
from numpy.random import Generator

from federation.tables.batches.features import Features
from federation.tables.batches.packing import Chunk
from federation.tables.columnar import ColumnSource
from federation.tables.files.search import natural_order
from federation.tables.files.source import FileColumns
from federation.tables.held import DatasetColumns
from federation.tables.source import RowRange, overlap


class _Unread(NamedTuple):
    """Rows that are still in their files, for the worker to read."""

    pickled_source: bytes
    span: RowRange

    def chunks(self, features: Features) -> Iterator[Chunk]:
        for batch in pickle.loads(self.pickled_source).batches(self.span):
            yield from map(features.convert, features.select(batch))


class _Held(NamedTuple):
    batch: pa.RecordBatch

    def chunks(self, features: Features) -> Iterator[Chunk]:
        yield features.convert(self.batch)


Piece = _Unread | _Held


def pieces_of(
    source: ColumnSource,
    whole: RowRange,
    partitions: Sequence[RowRange],
    features: Features,
    task_index: int,
    task_num: int,
    chance: Generator | None,
) -> Iterator[Piece]:
    """Every `task_num`th file of a table that is whole files, and every such partition of any other.

    With `chance`, the pieces are as small as can be reached cheaply, and come in a random order.
    """
    # A lone task takes its partitions as one run, since finding each one's start can mean a scan.
    own = [whole] if task_num == 1 else partitions[task_index::task_num]
    pieces: Iterator[Piece]
    if isinstance(source, FileColumns):
        shares = [(source, span) for span in own]
        if whole == (0, None):
            # By name, since each task's own listing of a folder may be in another order.
            by_name = sorted(range(len(source.files)), key=lambda index: natural_order(source.files[index]))
            shares = [(source.only([index]), (0, None)) for index in sorted(by_name[task_index::task_num])]
        pieces = (piece for files, span in shares for piece in _unread(files, span, in_blocks=chance is not None))
    else:
        pieces = (_Held(part) for span in own for batch in source.batches(span) for part in features.select(batch))
    if chance is None or isinstance(source, DatasetColumns):  # A list of a dataset's pieces would hold all its rows.
        return pieces
    listed = list(pieces)
    return (listed[index] for index in chance.permutation(len(listed)))


def _unread(source: FileColumns, span: RowRange, *, in_blocks: bool) -> Iterator[_Unread]:
    pickled = pickle.dumps(source)
    for start, stop in pairwise(accumulate(source.block_rows() if in_blocks else [source.count()], initial=0)):
        if rows := overlap(span, start, stop - start):
            yield _Unread(pickled, (start + rows.start, start + rows.stop))
