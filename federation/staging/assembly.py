"""The file of a received value. Slices that other processes stored wait beside it, as pieces, until it is fetched.

A piece becomes part of the value by a hard link, so its bytes never pass through the connection's process.
"""

from collections.abc import Iterable
from contextlib import suppress

from federation.storage.store import StagedFile, Store
from federation.wire.frames import Buffer

_PIECES = ".pieces"


class Assembly:
    def __init__(self, file: StagedFile) -> None:
        self.file, self._folder = file, file.path + _PIECES
        self._has_folder = file.disk.exists(self._folder)

    def write(self, offset: int, *chunks: Buffer, may_sync: bool = True) -> None:
        if self._has_folder:  # A killed process may have linked a piece, and never counted it.
            self._piece(offset).remove()
            self._piece(offset).sync_name()
        self.file.write(offset, *chunks, may_sync=may_sync)

    def adopt(self, offset: int, piece: StagedFile) -> None:
        if not self._has_folder:
            self.file.disk.make_folder(self._folder)
            self.file.at(self._folder).sync_name()
            self._has_folder = True
        self._piece(offset).remove()
        piece.link_as(self._piece(offset))

    def read(self, offset: int, size: int) -> bytes:
        """One whole slice."""
        try:
            return self._piece(offset).read()
        except FileNotFoundError:
            return self.file.read(offset, size)

    def pieces(self) -> list[int]:
        """Their offsets."""
        names = self.file.disk.names(self._folder) if self._has_folder else []
        return sorted(int(name) for name in names if name.isdigit())

    def place(self, offsets: Iterable[int]) -> None:
        """Move pieces into the file. Any number of processes may do so, any number of times."""
        for offset in offsets:
            with suppress(FileNotFoundError):
                self.file.write(offset, self._piece(offset).read())
                self._piece(offset).remove()

    def remove(self) -> None:
        self.file.remove()
        if self._has_folder:
            self.file.disk.remove_folder(self._folder)

    def _piece(self, offset: int) -> StagedFile:
        return self.file.at(f"{self._folder}/{offset}")


def assemblies_in(store: Store) -> set[str]:
    return {name.removesuffix(_PIECES) for name in store.names()}
