"""What a value holds that an operator or an auditor asks about: its columns, its files and its code."""

from contextvars import ContextVar
from typing import TypeVar

import msgspec

from federation.codec.tabular import Columns, describe

_Built = TypeVar("_Built")
_LISTED_TABLES, _LISTED_COLUMNS, _LISTED_FILES, _NAME_CHARS = 100, 2000, 10_000, 200


class TableSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stands for all the tables and frames of a value that have these columns."""

    columns: Columns
    rows: int
    count: int = 1
    more_columns: int = 0


class FileSummary(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class Contents:
    __slots__ = ("code", "files", "has_files", "labels", "tables")

    def __init__(self) -> None:
        self.tables: dict[Columns, tuple[int, int]] = {}
        """The rows in all, and the number of tables."""
        self.labels: dict[str, None] = {}
        """Of pandas' series and indexes. Rules hold for them as for columns, but no log or error shows them."""
        self.code: dict[str, None] = {}
        self.files: list[FileSummary] = []
        self.has_files = False
        """Known before any of them is read."""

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
        self.labels |= other.labels

    def for_the_log(self) -> dict[str, object]:
        """Bounded, since a peer chooses some of it."""
        if not (self.tables or self.files):
            return {}
        tables = [
            TableSummary(
                tuple(_printable(name) for name in columns[:_LISTED_COLUMNS]),
                *totals,
                max(0, len(columns) - _LISTED_COLUMNS),
            )
            for columns, totals in list(self.tables.items())[:_LISTED_TABLES]
        ]
        more = len(self.tables) - len(tables)
        return {"tables": tables or None, "more_tables": more, "files": self.files[:_LISTED_FILES] or None}


decoded: ContextVar[Contents | None] = ContextVar("decoded", default=None)
"""Set while a fetched value is decoded."""


def noted(frame: _Built) -> _Built:
    """For the constructors of frames."""
    if contents := decoded.get():
        contents.add_object(frame)
    return frame


def _printable(name: str) -> str:
    return name[:_NAME_CHARS].encode(errors="backslashreplace").decode()
