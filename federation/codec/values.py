"""A whole value as one stream: its pickle, its buffers, then each table in it. A bare table is no exception."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

from federation.codec.contents import EVERYTHING, Contents
from federation.codec.layout import Manifest, Sink, StreamWriter, TableEntry, read_manifest, section
from federation.codec.pickling import write_object
from federation.codec.policy import Policy
from federation.codec.survey import complete, survey
from federation.codec.unpickling import read_object
from federation.errors import FederationError, UnsafePayloadError


class Tabular(ABC):
    """What the codec needs of a table."""

    @abstractmethod
    def _write_to(self, stream: StreamWriter) -> TableEntry: ...

    @abstractmethod
    def _opener(self) -> "Opener[Tabular]":
        """The function that makes a table of what `_write_to` wrote."""


_Table = TypeVar("_Table", bound=Tabular)
Opener = Callable[[TableEntry, memoryview, Policy], _Table]


class Views(Protocol):
    @property
    def readable(self) -> memoryview: ...

    @property
    def writable(self) -> memoryview: ...


def encode(value: Any, sink: Sink, *, is_own: bool = False, contents: Contents | None = None) -> int:
    """Returns the number of rows in the value's tables. A stream that `is_own` is for `decode_own`.

    `contents` says what may go along, and is filled in as the value is written.
    """
    stream = StreamWriter(sink, contents=Contents(EVERYTHING) if is_own else contents)
    tables: list[Tabular] = []

    def set_table_aside(obj: Any) -> Any:
        if not isinstance(obj, Tabular):
            return NotImplemented
        tables.append(obj)
        return table_at, (len(tables) - 1, obj._opener()) if is_own else (len(tables) - 1,)

    root = write_object(value, stream, set_table_aside)
    entries = [table._write_to(stream) for table in tables]
    stream.finish(Manifest(root, entries))
    return sum(sum(entry.partition_rows) for entry in entries)


def decode(views: Views, policy: Policy, open_table: Opener[_Table]) -> tuple[Any, list[_Table]]:
    """Returns the value, and the tables in it."""
    with reported(policy):
        stream = views.readable
        manifest = read_manifest(stream)
    policy = Policy(policy.allow, policy.trust_code, partial(_explain, os.getpid(), stream, manifest, policy))
    with reported(policy):
        tables = [open_table(entry, stream, policy) for entry in manifest.tables]
        buffers = [section(views.writable, span) for span in manifest.root.buffers]
        provided = {(__name__, table_at.__name__): tables.__getitem__}
        return read_object(section(stream, manifest.root.pickle), buffers, policy, provided), tables


def _explain(pid: int, stream: memoryview, manifest: Manifest, policy: Policy, error: FederationError) -> None:
    if isinstance(error, UnsafePayloadError) and error._refused:
        complete(error, survey(stream, manifest, policy))
        error._refused = None
    if os.getpid() == pid:  # A forked process may read a table's rows, but the connection is not its own.
        policy.on_error(error)


def decode_own(stream: memoryview) -> Any:
    """For what our own processes wrote. It is trusted, and so can say itself how its tables are opened."""
    manifest, policy = read_manifest(stream), Policy(trust_code=True)
    provided = {(__name__, table_at.__name__): lambda index, opener: opener(manifest.tables[index], stream, policy)}
    buffers = [section(stream, span) for span in manifest.root.buffers]
    return read_object(section(stream, manifest.root.pickle), buffers, policy, provided)


def table_at(index: int, opener: object = None) -> Tabular:
    """Stands for a table in a pickle. `decode` binds this name to the tables of the value at hand."""
    raise LookupError(f"table {index} exists only within its value")


@contextmanager
def reported(policy: Policy) -> Iterator[None]:
    try:
        yield
    except FederationError as error:
        policy.on_error(error)
        raise
