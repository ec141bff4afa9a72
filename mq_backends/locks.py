"""A lock between processes that ends with its holder."""

import fcntl
import os
from pathlib import Path

from mq_backends.forking import release_in_children


class FileLock:
    """Unless it is to `wait`, takes the lock at once or raises `BlockingIOError`."""

    def __init__(self, path: str | Path, *, wait: bool = False) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        release_in_children(self, FileLock.release)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            self.release()
            raise

    def is_intact(self) -> bool:
        """False once the file was deleted, after which the lock excludes nobody."""
        return os.fstat(self._descriptor).st_nlink > 0

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
