"""Where a queue keeps its items."""

import os
import tempfile
from collections.abc import Iterator

from federation.storage.folders import HeldFolder, hold_new_folder
from federation.storage.store import Store

_PREFIX = "fedbus-items-"
_SHARED_MEMORY = "/dev/shm"


def create_folders(directory: str | os.PathLike[str] | None) -> Iterator[HeldFolder]:
    """One for items, then one in the temporary directory for those that the first has no room for."""
    roots = [tempfile.gettempdir()]
    if directory is not None or os.access(_SHARED_MEMORY, os.W_OK):
        roots.insert(0, os.path.abspath(directory or _SHARED_MEMORY))
    usable = [root for root in roots if root == roots[-1] or Store(root).free_bytes() > 0]
    return (hold_new_folder(root, _PREFIX) for root in usable)
