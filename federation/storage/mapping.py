"""Maps a file without keeping a descriptor, so that a process can hold on to any number of values."""

import ctypes
import mmap
import os
import weakref

import numpy as np

_MAX_MAPPINGS = 30_000
"""Linux gives a process about 65,000, and the allocator needs its share."""
_MAP_FIXED = 0x10

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def has_spare_mappings() -> bool:
    return len(_mappings) < _MAX_MAPPINGS


def private_view(descriptor: int, *, writable: bool) -> memoryview:
    """A file's bytes. They outlive the file, and writes never reach it."""
    size, protection = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE * writable
    # Before 3.13, Python keeps a descriptor for each mapped file. So it maps blank pages, which the file replaces.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=protection)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    if _mmap(address, size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _mappings.add(pages)
    return memoryview(pages)
