"""Where a table's rows come from. A source is one ordered run of rows; a partition is a range of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from federation.codec.layout import StreamWriter, TableEntry
from federation.codec.tabular import Columns

if TYPE_CHECKING:
    import pyarrow as pa

RowRange = tuple[int, int | None]
"""Start and stop. A stop of None is the end, which spares a source from counting first."""

Partitioner = Callable[[int], list[int]]
"""Gives the rows in each partition, once their total is known."""


class Source(ABC):
    @abstractmethod
    def columns(self) -> Columns | None:
        """None if its rows are the chunks of files."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def rows(self, span: RowRange) -> Iterator[Any]: ...

    @abstractmethod
    def to_arrow(self, span: RowRange) -> pa.Table: ...

    @abstractmethod
    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> TableEntry: ...


def overlap(span: RowRange, first_row: int, rows: int) -> range:
    """The rows of a batch that lie in `span`, counted from the batch's start."""
    start, stop = span
    return range(max(0, start - first_row), rows if stop is None else min(rows, stop - first_row))
