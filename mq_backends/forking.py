"""Keeps a forked child from holding on to its parent's files and sockets.

A worker that outlives its parent would otherwise keep the restarted parent out, or keep deleted files on the disk.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_Holder = TypeVar("_Holder")
_releases: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def release_in_children(holder: _Holder, release: Callable[[_Holder], object]) -> None:
    """`release` runs in the child, where other threads' locks are never let go, and must not affect the parent."""
    _releases[holder] = release


def _release_all() -> None:
    for holder, release in list(_releases.items()):
        release(holder)


os.register_at_fork(after_in_child=_release_all)
