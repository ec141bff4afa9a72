"""Writes a user's own file of records, as the audit log and the journal are written."""

import os
from contextlib import suppress
from typing import Self

from federation.storage.appending import AppendFile
from federation.storage.disk import DISK, File
from federation.storage.records import FilePath, check_size


class RecordWriter:
    """Appends records to a file, for one thread at a time. Each is with the operating system on return."""

    def __init__(self, path: FilePath, *, checked: bool = True) -> None:
        file = File(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        self._log, self._checked = AppendFile(DISK, os.fspath(path), fsync=False, file=file), checked

    def write(self, *records: bytes) -> None:
        """If this raises, the file is left without any of the records."""
        for record in records:
            check_size(record)
        self._log.trust()
        try:
            self._log.append(records, checked=self._checked)
        except OSError:
            with suppress(OSError):
                self._log.append([])  # It cuts off what the failed one left.
            raise

    def sync(self) -> None:
        """Make what was written survive a power loss."""
        self._log.file.sync()

    def close(self) -> None:
        self._log.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
