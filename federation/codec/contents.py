"""What a value holds that an operator or an auditor asks about: its columns, its files and its code."""

import hashlib
import json
from collections.abc import Container
from contextvars import ContextVar
from typing import TypedDict, TypeVar

import msgspec

from federation.codec.tabular import Columns, describe

_Built = TypeVar("_Built")
_LISTED_TABLES, _LISTED_COLUMNS, _LISTED_FILES = 100, 2000, 10_000


class Consent(msgspec.Struct, frozen=True):
    """What the sender lets go along, besides what a value shows."""

    code: bool = False
    as_is: bool = False


EVERYTHING = Consent(code=True, as_is=True)
"""For what stays on this machine."""


class TableSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stands for all the tables and frames of a value that have these columns."""

    columns: Columns
    """Those that the operator has spelt out. Any other name may be data, such as a patient's id."""
    rows: int
    count: int = 1
    more_columns: int = 0
    columns_digest: str | None = None


class FileSummary(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class Summary(TypedDict, total=False):
    """What the audit log says of a value's contents."""

    tables: list[TableSummary] | None
    more_tables: int
    files: list[FileSummary] | None


class Contents(msgspec.Struct, eq=False):
    consent: Consent = Consent()
    has_asked: bool = False
    """Whether another consent might have made another encoding."""
    tables: dict[Columns, tuple[int, int]] = {}
    """The rows in all, and the number of tables."""
    labels: dict[str, None] = {}
    """Of pandas' series and indexes. Rules hold for them as for columns, but no log or error shows them."""
    code: dict[str, None] = {}
    globals: dict[str, None] = {}
    """The variables that go along with that code."""
    files: list[FileSummary] = []
    has_files: bool = False
    """Known before any of them is read."""

    def ask(self) -> Consent:
        self.has_asked = True
        return self.consent

    def add_table(self, columns: Columns, rows: int | None, count: int = 1) -> None:
        if rows is None:
            self.labels |= dict.fromkeys(columns)
            return
        rows_before, count_before = self.tables.get(columns, (0, 0))
        self.tables[columns] = rows_before + rows, count_before + count

    def add_object(self, obj: object) -> None:
        if shape := describe(obj):
            self.add_table(*shape)

    def add_all(self, other: "Contents") -> None:
        for columns, totals in other.tables.items():
            self.add_table(columns, *totals)
        self.code |= other.code
        self.globals |= other.globals
        self.labels |= other.labels

    def summary(self, public_columns: Container[str]) -> Summary:
        """Bounded, since a peer chooses some of it."""
        if not (self.tables or self.files):
            return {}
        tables = []
        for columns, totals in list(self.tables.items())[:_LISTED_TABLES]:
            named = tuple(name for name in columns if name in public_columns)[:_LISTED_COLUMNS]
            tables.append(TableSummary(named, *totals, len(columns) - len(named), digest_of_columns(columns)))
        more = len(self.tables) - len(tables)
        return Summary(tables=tables or None, more_tables=more, files=self.files[:_LISTED_FILES] or None)


decoded: ContextVar[Contents | None] = ContextVar("decoded", default=None)
"""Set while a fetched value is decoded."""


def noted(frame: _Built) -> _Built:
    """For the constructors of frames."""
    if contents := decoded.get():
        contents.add_object(frame)
    return frame


def digest_of_columns(columns: Columns) -> str:
    """The SHA-256 of the sorted names, as a JSON array in ASCII with no spaces."""
    return hashlib.sha256(json.dumps(sorted(columns), separators=(",", ":")).encode()).hexdigest()
