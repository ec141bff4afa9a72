"""Settings of glibc's allocator, for the commands that own their process. Other C libraries ignore them."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_BLOCK_BYTES = 32 << 20


def keep_freed(size: int) -> None:
    """Keep up to this much for the next use, since a fresh page costs more than copying one."""
    _set(_M_TRIM_THRESHOLD, size)
    _set(_M_MMAP_THRESHOLD, min(size, _LARGEST_BLOCK_BYTES))


def limit_heaps(count: int) -> None:
    """Threads otherwise spread over eight for each core, and each stays as large as it ever was."""
    _set(_M_ARENA_MAX, count)


def release_freed() -> None:
    """By itself the allocator gives back only a heap's end, and none of the gaps between blocks that are in use."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _set(name: int, value: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(name, value)
