"""Where a table's rows come from. A source is one ordered run of rows; a partition is a range of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex

from federation.codec.layout import StreamWriter, TableEntry
from federation.codec.libraries import is_encoding
from federation.codec.tabular import Columns
from federation.errors import EncodingError

if TYPE_CHECKING:
    import pyarrow as pa

RowRange = tuple[int, int | None]
"""Start and stop. A stop of None is the end, which spares a source from counting first."""

Partitioner = Callable[[int], list[int]]
"""Gives the rows in each partition, once their total is known."""


class Source(ABC):
    is_encoded = False
    """Whether it holds the stream of a whole value, of which its rows are only a part."""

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if is_encoding() and self.is_encoded:
            raise EncodingError("a received table cannot go within code or a row; send it as a part of the value")
        return (None if is_encoding() else self._for_own_process()) or super().__reduce_ex__(protocol)

    def _for_own_process(self) -> tuple[Any, ...] | None:
        """What `__reduce__` would give, if pickle needs help. It holds rows beyond a partition, so no peer gets it."""
        return None


def overlap(span: RowRange, first_row: int, rows: int) -> range:
    """The rows of a batch that lie in `span`, counted from the batch's start."""
    start, stop = span
    return range(max(0, start - first_row), rows if stop is None else min(rows, stop - first_row))
