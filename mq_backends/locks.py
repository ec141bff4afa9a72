"""A lock between processes that ends with its holder."""

import fcntl
import os
from pathlib import Path


class FileLock:
    """Unless it is to `wait`, takes the lock at once or raises `BlockingIOError`."""

    def __init__(self, path: str | Path, *, wait: bool = False) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            self.release()
            raise

    def is_intact(self) -> bool:
        """False once the file was deleted, after which the lock excludes nobody."""
        return os.fstat(self._descriptor).st_nlink > 0

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def _release_in_child() -> None:
    # A forked worker that outlives its parent must not keep the restarted parent out.
    for lock in list(_held):
        lock.release()


_held: set[FileLock] = set()
os.register_at_fork(after_in_child=_release_in_child)
