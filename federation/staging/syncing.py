"""Puts on the disk, in one go, what many commits have written.

Values go first, then the audit log, then the journal that names both, and last the `marks`. Under `staging.fsync:
true` only the marks are left to do, and under `false` nothing is.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from federation.protocol.rows import StoredSlice
from federation.staging.journal import Draft, Journal, Snapshot
from federation.staging.marks import Marks, write_marks
from federation.staging.values import Extent, Values, slice_file
from federation.storage.appending import AppendFile
from federation.storage.disk import Disk, typed_errors


class Point(NamedTuple):
    """How far the writing had gone, at a moment between two commits."""

    ends: Marks
    extents: int


class Syncs:
    """For one thread at a time."""

    def __init__(
        self, disk: Disk, folder: str, journal: Journal, values: Values, marks: Marks, *, fsync: bool | None
    ) -> None:
        self._disk, self._folder, self._journal, self._values = disk, folder, journal, values
        self.marks, self._fsync, self._has_failed = marks, fsync, False
        self.audit: AppendFile | None = None
        """Once it is open."""

    def take_over(self, doubted: Iterable[Extent], audit_path: str, audit_end: int) -> None:
        """A killed process may have left these bytes, and its last records, in the page cache alone."""
        if self._fsync is not False:
            logged = audit_path, (start := min(self.marks.audit, audit_end)), audit_end - start
            self._sync_files([*doubted, logged], again=True)
            self._journal.sync(self._journal.log.end)
            self._mark(Marks(self._journal.log.end, audit_end), sync=True)
            self._disk.sync_folder(self._folder)
        else:
            self._mark(self.marks._replace(journal=sys.maxsize))

    def point(self) -> Point:
        audit_end = self.audit.end if self.audit else self.marks.audit
        return Point(Marks(self._journal.log.end, audit_end), len(self._values.unsynced))

    def sync(self, point: Point, slices: Sequence[StoredSlice] = (), *, is_whole: bool = True) -> None:
        """Later commits may go on meanwhile. Unless it `is_whole`, the journal names other slices that are unsynced."""
        values = self._values
        with typed_errors(f"sync {self._folder}"):
            if self._fsync is None:
                sent = [(slice_file(values.outbox, each.frame).path, 0, each.length) for each in slices]
                again, self._has_failed = self._has_failed, True
                self._sync_files([*values.unsynced[: point.extents], *sent], again=again)
                self._has_failed = False
            if self._fsync is not False:
                if self.audit:
                    self.audit.sync(point.ends.audit)
                self._journal.sync(point.ends.journal)
                self._mark(point.ends if is_whole else point.ends._replace(journal=self.marks.journal))
            elif self.audit:
                self._mark(self.marks._replace(audit=sys.maxsize))
            del values.unsynced[: point.extents]

    def draft(self, snapshot: Snapshot) -> Draft:
        """Of a compacted journal, after a whole sync up to the snapshot. No other may follow until it is adopted."""
        if self._fsync is not False:  # Until the new journal has its name for good, the mark must suit both.
            self._mark(self.marks._replace(journal=0), sync=True)
        return self._journal.draft(snapshot)

    def _mark(self, marks: Marks, *, sync: bool = False) -> None:
        if sync or marks != self.marks:
            write_marks(self._disk, self._folder, marks, sync=sync)
            self.marks = marks

    def _sync_files(self, extents: Iterable[Extent], *, again: bool) -> None:
        """With `again`, an earlier sync may have failed."""
        by_path, folders = defaultdict(list), dict[str, None]()
        for path, offset, size in extents:
            by_path[path].append((offset, size))
        for path, parts in by_path.items():
            with suppress(FileNotFoundError), self._disk.open(path, write=again and self._disk.exists(path)) as file:
                for offset, size in parts if again else ():
                    file.rewrite(offset, size)
                file.sync()
                folders[os.path.dirname(path)] = None
        for folder in folders:
            self._disk.sync_folder(folder)
