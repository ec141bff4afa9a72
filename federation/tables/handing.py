"""Hands a table's bytes to another of the user's own processes, such as a worker of torch's `DataLoader`."""

import mmap
import os
import tempfile
import weakref
from functools import cached_property
from typing import Any

from federation.storage.disk import typed_errors

_MAP_FROM_BYTES = 1 << 20


class Handout:
    """Unpickles as a `memoryview`. Processes that multiprocessing starts all map one copy of a large one.

    The file that the bytes were mapped from would not do: it may be gone, and no descriptor of it is kept.
    """

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing import context, reduction

        if len(self._data) < _MAP_FROM_BYTES or context.get_spawning_popen() is None:
            return memoryview, (bytes(self._data),)
        return _mapped, (reduction.DupFd(self._descriptor),)

    @cached_property
    def _descriptor(self) -> int:
        with typed_errors("copy a table to the temporary folder"), tempfile.TemporaryFile() as file:
            file.write(self._data)
            file.flush()
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def _mapped(handle: Any) -> memoryview:
    with open(handle.detach(), "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
