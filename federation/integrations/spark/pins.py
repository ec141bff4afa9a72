"""Second names for staged files, which last as long as this process, for other processes to read them by."""

import os
import secrets
from functools import cache
from pathlib import Path

from federation.storage.folders import HeldFolder, hold_new_folder
from federation.storage.store import StagedFile


def new_pin(state_dir: Path) -> Path:
    path = Path(_folder(state_dir / "pins", os.getpid()).path, secrets.token_hex(16))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def pin(stream: StagedFile | memoryview, path: Path) -> StagedFile:
    """A small value has no file, so it gets one here."""
    file = StagedFile(str(path))
    if isinstance(stream, StagedFile):
        os.link(stream.path, path)
    else:
        file.write(0, stream)
    return file


@cache
def _folder(root: Path, pid: int) -> HeldFolder:
    root.mkdir(mode=0o700, exist_ok=True)
    return hold_new_folder(str(root), "process-")
