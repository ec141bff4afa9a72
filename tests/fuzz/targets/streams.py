"""A whole value under the default policy: its manifest, its pickle and its tables."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from federation import CorruptDataError, LimitError, Table, UnsafePayloadError
from federation.codec.policy import Policy
from federation.codec.values import decode
from federation.tables.table import open_received
from tests.codec import samples
from tests.codec.helpers import Stream, encoded


def seeds() -> Iterator[bytes]:
    tables = [
        Table.from_pairs([(1, "a"), (2, [None])], 2),
        Table.from_pairs(enumerate(np.eye(3))),
        Table.from_arrow(samples.ARROW[0]),
        Table.from_arrow(pa.table({"a": ["x", None]})),
    ]
    for value in [*tables, {"both": tables[1:3]}, samples.PYTHON, *samples.ARROW]:
        yield bytes(encoded(value, as_is=True).data)


def check(data: bytes) -> None:
    with suppress(CorruptDataError, UnsafePayloadError, LimitError):
        _, tables = decode(Stream(data), Policy(), open_received)
        for table in tables:
            encoded(table, as_is=True)  # Passing a table on reads every batch.
