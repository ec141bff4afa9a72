"""Drops the spaces before each cell, which pyarrow cannot: it takes a quote that follows one for plain text."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

_BLOCK_CHARS = 1 << 16


class Unpadded(io.RawIOBase):
    """Gives UTF-8."""

    def __init__(self, text: IO[str], separator: str) -> None:
        self._text, self._rest = text, memoryview(b"")
        self._blocks = _blocks(text, separator)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._text.close()
        super().close()


def _blocks(text: IO[str], separator: str) -> Iterator[bytes]:
    start_of_cell = re.compile(rf'(^|[{re.escape(separator)}\r\n]) *((?:"[^"]*(?:"|\Z))*)')
    open_quote = ""
    while block := text.read(_BLOCK_CHARS) + text.readline():
        parts = start_of_cell.split(open_quote + block)
        yield "".join(parts)[len(open_quote) :].encode()
        open_quote = '"' * (parts[-2].count('"') % 2)
