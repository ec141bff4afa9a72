"""Folders that last while some process holds them. The hold is a lock, so the kernel ends a killed process's.

The lock is on a file that is open for writing, since NFS shares no other kind between machines.
"""

import fcntl
import glob
import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from federation.errors import FederationError
from federation.storage.disk import DISK
from federation.storage.store import Store

_LOCK = ".hold"


class HeldFolder:
    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self.release = weakref.finalize(self, _release, path, descriptor)
        self.store = Store(path)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None:
            return _hold_again, (self.path,)
        # A child that inherits the lock holds the folder even if its parent lets go before the child is up.
        return _inherit, (self.path, reduction.DupFd(self._descriptor))


def hold_new_folder(root: str, prefix: str) -> HeldFolder:
    """Also sweeps the abandoned folders with that prefix."""
    for path in glob.glob(f"{glob.escape(root)}/{prefix}*"):
        _remove_if_abandoned(path)
    while True:
        path = tempfile.mkdtemp(prefix=prefix, dir=root)
        try:
            return _hold(path, os.O_CREAT)
        except FileNotFoundError:  # Another process swept it before we held it.
            pass
        except BaseException:
            with suppress(OSError):  # Without a descriptor, which may be what we lack.
                DISK.remove(f"{path}/{_LOCK}")
                os.rmdir(path)
            raise


def _hold(path: str, flags: int = 0) -> HeldFolder:
    descriptor = os.open(f"{path}/{_LOCK}", os.O_RDWR | flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.fstat(descriptor).st_nlink or not os.path.exists(f"{path}/{_LOCK}"):
            raise FileNotFoundError(path)  # The lock has waited for a sweep.
    except BaseException:
        os.close(descriptor)
        raise
    return HeldFolder(path, descriptor)


def _hold_again(path: str) -> HeldFolder:
    try:
        return _hold(path)
    except FileNotFoundError:
        raise FederationError("this queue is gone: every process that had it has closed it or ended") from None


def _inherit(path: str, duplicate: Any) -> HeldFolder:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return HeldFolder(path, descriptor)


def _release(path: str, descriptor: int) -> None:
    os.close(descriptor)
    _remove_if_abandoned(path)


def _remove_if_abandoned(path: str) -> None:
    with suppress(OSError):  # It is held, gone, or another user's.
        if os.path.islink(path) or os.stat(path).st_uid != os.geteuid():
            return
        descriptor = os.open(f"{path}/{_LOCK}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            DISK.remove_folder(path)
        finally:
            os.close(descriptor)
        DISK.remove_empty_folders(path)
