"""How much of the journal and of the audit log is known to be on the disk.

A power cut may tear what lies beyond a mark in any way, so damage there is where the file ends. Before it, damage is an
error. A mark that is too low only costs some checking, so the file of marks seldom needs a sync itself. Without that
file, all counts as synced.
"""

import struct
import sys
from typing import NamedTuple

from federation.storage.disk import Disk
from federation.storage.records import masked_crc

_NAME, _LAYOUT = "synced", struct.Struct("<QQ")


class Marks(NamedTuple):
    journal: int
    audit: int


ALL_SYNCED = Marks(sys.maxsize, sys.maxsize)


def read_marks(disk: Disk, folder: str) -> Marks:
    try:
        with disk.open(f"{folder}/{_NAME}") as file:
            content, crc = file.read(0, _LAYOUT.size), file.read(_LAYOUT.size, 4)
    except FileNotFoundError:
        return ALL_SYNCED
    return Marks(*_LAYOUT.unpack(content)) if crc == masked_crc(content) else Marks(0, 0)


def write_marks(disk: Disk, folder: str, marks: Marks, *, sync: bool = False) -> None:
    with disk.open(f"{folder}/{_NAME}", write=True) as file:
        file.write(0, (content := _LAYOUT.pack(*marks)) + masked_crc(content))
        if sync:
            file.sync()


def remove_marks(disk: Disk, folder: str) -> None:
    disk.remove(f"{folder}/{_NAME}")
