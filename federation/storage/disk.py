"""All that staging and the audit log ask of a file system. Tests and the simulation put a faulty one in its place.

Writing goes through `pwrite`, never through a mapping, so a full disk is an `OSError` and not a SIGBUS.
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Self

from federation.errors import CorruptDataError, FederationError, LimitError
from federation.storage.mapping import private_view
from federation.wire.frames import Buffer
from mq_backends.locks import FileLock

_LIMITS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MISSING = (errno.ENOENT, errno.ENOTDIR)
_REWRITE_BYTES = 4 << 20


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def disk_error(error: OSError, doing: str) -> FederationError:
    kind = LimitError if error.errno in _LIMITS else CorruptDataError if error.errno in _MISSING else FederationError
    typed = kind(f"cannot {doing}: {error.strerror or error}")
    typed._may_pass = error.errno not in (*_MISSING, errno.EFBIG)
    return typed


@contextmanager
def typed_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(error, doing) from None


def _raise_unless_gone_or_open(function: object, path: str, raised: Any) -> None:
    if raised[1].errno not in (errno.ENOENT, errno.EBUSY, errno.ENOTEMPTY):
        raise raised[1]


class File:
    """Closes when the last thread lets go of it, if not before."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def write(self, offset: int, *chunks: Buffer) -> None:
        for chunk in chunks:
            written = os.pwrite(self._descriptor, chunk, offset)
            while written < len(chunk):
                written += os.pwrite(self._descriptor, memoryview(chunk)[written:], offset + written)
            offset += written

    def view(self, *, writable: bool) -> memoryview:
        """It outlasts the file, and writes to it never reach the file."""
        return private_view(self._descriptor, writable=writable)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def rewrite(self, offset: int, size: int) -> None:
        """After a sync has failed, the kernel counts the pages as clean, so another sync alone would skip them."""
        for start in range(offset, offset + size, _REWRITE_BYTES):
            self.write(start, self.read(start, min(_REWRITE_BYTES, offset + size - start)))

    def close(self, close: Callable[[int], None] = os.close) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            close(descriptor)  # Bound early, since `os` may be gone at the interpreter's exit.

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Disk:
    def open(self, path: str, *, write: bool = False) -> File:
        """For writing, it is created if need be."""
        return File(os.open(path, os.O_RDWR | os.O_CREAT if write else os.O_RDONLY, 0o600))

    def stream(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def exists(self, path: str) -> bool:
        return os.access(path, os.F_OK)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def move(self, path: str, target: str) -> None:
        """Atomic within a file system, and a copy between two."""
        try:
            os.rename(path, target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # `shutil` would copy, and leave our descriptors on the deleted file.
                raise
            shutil.move(path, target)

    def link(self, path: str, target: str) -> None:
        os.link(path, target)

    def lock(self, path: str, *, wait: bool = False) -> Callable[[], None]:
        """Returns what releases it. Unless it is to `wait`, raises `BlockingIOError` if another process has it."""
        return FileLock(path, wait=wait).release

    def make_folder(self, path: str) -> None:
        os.makedirs(path, 0o700, exist_ok=True)

    def names(self, folder: str) -> list[str]:
        """Hidden files are the file system's, such as NFS's stand-ins for deleted ones."""
        return [name for name in os.listdir(folder) if not name.startswith(".")]

    def remove_folder(self, path: str) -> None:
        """NFS keeps a stand-in for a file that is still open. That stays, with the folders around it."""
        shutil.rmtree(path, onerror=_raise_unless_gone_or_open)

    def remove_empty_folders(self, path: str) -> None:
        for folder, _, _ in os.walk(path, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)

    def sync_folder(self, path: str) -> None:
        with self.open(path) as folder:
            try:
                folder.sync()
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no such thing.
                    raise

    def free_bytes(self, folder: str) -> int:
        facts = os.statvfs(folder)
        return facts.f_bavail * facts.f_frsize


DISK = Disk()
