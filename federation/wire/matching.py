"""Finds where the blocks of a slice lie in a base, although they have moved and their floats have changed a little.

Most blocks have moved as far as the one before. For the others, the base has a fingerprint at regular places. It is
made of one bit from every eighth byte, so for some start it rests on floats' top bytes alone, which training seldom
changes.
"""

from collections import Counter
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from federation.wire.frames import Buffer

WIDTH = 8
"""The bytes of the widest float."""

Bytes = NDArray[np.uint8]
Blocks = NDArray[np.uint8]
"""A row for each."""

_BLOCK_BYTES = 16 << 10
_ALIKE = 0.4
"""Two blocks count as the same tensor if, at one place in their words, this share more are equal than by chance."""
_PRINT_BITS = 32
_PRINT_BYTES = WIDTH * _PRINT_BITS
_SEARCHED_BLOCKS, _SEARCHES, _GUESSES = 4, 3, 3
_COMPARING_BYTES_PER_SECOND, _SEARCHING_BYTES_PER_SECOND = 700e6, 25e6
"""On one core."""
_CREDIT_SECONDS = 0.03
_SAMPLED_WORDS = 64
_LONGEST_PAUSE_SLICES = 64
"""Between two searches, for a name whose values have long resembled no base."""
_MOST_PLACES = 4096
"""It bounds the time for which taking the fingerprints holds up other messages, and their memory."""
_PARITY = np.array([number.bit_count() % 2 for number in range(256)], np.uint32)


class Base(Protocol):
    @property
    def attempt(self) -> bytes: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> Bytes:
        """With zeros for whatever lies outside it or cannot be read."""


class Match(NamedTuple):
    base: bytes | None
    sources: NDArray[np.int64]
    xored: Blocks
    likeness: NDArray[np.float64]
    """For each block, its share of equal bytes. Zero if it was not found."""

    @classmethod
    def of_nothing(cls, blocks: Blocks, base: bytes | None = None) -> "Match":
        return cls(base, np.zeros(len(blocks), np.int64), np.zeros(blocks.shape, np.uint8), np.zeros(len(blocks)))

    @property
    def is_found(self) -> NDArray[np.bool_]:
        return self.likeness > 0


def blocks_of(data: Buffer) -> Blocks:
    """Zeros fill up the last."""
    step = min(_BLOCK_BYTES, -(-len(data) // WIDTH) * WIDTH)
    content = np.frombuffer(data, np.uint8)
    return (np.pad(content, (0, -len(data) % step)) if len(data) % step else content).reshape(-1, step)


class Misses:
    """The slices in a row, of the values of one name, that no base had anything in common with.

    Gradients are such, and bring new bases each round. Searching those would take longer than sending the values.
    """

    def __init__(self) -> None:
        self._count = 0

    def is_search_due(self) -> bool:
        return self._count.bit_count() <= 1 or not self._count % _LONGEST_PAUSE_SLICES

    def note(self, *, is_found: bool) -> None:
        self._count = 0 if is_found else self._count + 1


class Matcher:
    """For one base. It remembers how far things had moved.

    A base that has nothing to do with the value would slow every slice. So all its work is paid from a credit. It
    searches only while that lasts, and it compares until it is as deep in debt.
    """

    def __init__(self, base: Base) -> None:
        self._base, self._shift, self._credit = base, 0, _CREDIT_SECONDS
        self._spacing = _BLOCK_BYTES * max(1, -(-base.size // (_BLOCK_BYTES * _MOST_PLACES)))

    def earn(self, seconds: float) -> None:
        self._credit = min(_CREDIT_SECONDS, self._credit + seconds)

    def match(self, blocks: Blocks, offset: int, size: int, *, may_search: bool) -> Match | None:
        """`offset` and `size` are those of the slice. None if it has no credit to look."""
        if self._credit < -_CREDIT_SECONDS:
            return None
        match = Match.of_nothing(blocks, self._base.attempt)
        for shift in dict.fromkeys([self._shift, 0]):
            self._try(shift, blocks, offset, size, match)
        first = 0
        for _ in range(_SEARCHES if may_search else 0):
            if self._credit < 0 or not len(missing := first + np.flatnonzero(~match.is_found[first:])):
                break
            first = int(missing[0])
            window = blocks[first:].reshape(-1)[: _SEARCHED_BLOCKS * self._spacing]
            self._credit -= len(window) / _SEARCHING_BYTES_PER_SECOND
            guesses = self._guesses(window, offset + first * blocks.shape[1])
            is_placed = any(self._try(shift, blocks, offset, size, match) for shift in guesses)
            first += 1 if is_placed else max(_SEARCHED_BLOCKS, len(blocks) // _SEARCHES)
        return match

    def _try(self, shift: int, blocks: Blocks, offset: int, size: int, match: Match) -> bool:
        """Whether that places any more blocks."""
        if match.is_found.all():
            return False
        self._credit -= size / _COMPARING_BYTES_PER_SECOND
        theirs = blocks_of(self._base.read(offset + shift, size).data)
        step = -(-blocks.shape[1] // WIDTH // _SAMPLED_WORDS)
        ours, before = (each.reshape(len(blocks), -1, WIDTH)[:, ::step].copy() for each in (blocks, theirs))
        shares, by_chance = (ours == before).mean(axis=1), (ours == np.roll(ours, 1, axis=1)).mean(axis=1)
        is_alike = ((shares - by_chance).max(axis=1) >= _ALIKE) | (shares.min(axis=1) == 1)
        starts = offset + shift + blocks.shape[1] * np.arange(len(blocks))
        is_inside = (starts > -blocks.shape[1]) & (starts < self._base.size)
        is_new = is_alike & is_inside & ~match.is_found
        match.sources[is_new], match.xored[is_new] = starts[is_new], blocks[is_new] ^ theirs[is_new]
        match.likeness[is_new] = shares[is_new].mean(axis=1)
        if is_new.any():
            self._shift = shift
        return bool(is_new.any())

    def _guesses(self, window: Bytes, offset: int) -> list[int]:
        known, places = self._index
        if not len(known) or len(window) <= _PRINT_BYTES:
            return []
        order = (prints := _prints(window)).argsort()  # Looking them up in order is several times faster.
        found = np.searchsorted(known, prints[order]).clip(max=len(known) - 1)
        hits = known[found] == prints[order]
        votes = Counter((places[found[hits]] - offset - order[hits]).tolist())
        return [shift for shift, _ in votes.most_common(_GUESSES)]

    @cached_property
    def _index(self) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The sorted fingerprints that occur once, and their places."""
        starts = range(0, self._base.size, self._spacing)
        samples = np.array([self._base.read(start, _PRINT_BYTES) for start in starts]).reshape(-1, _PRINT_BYTES)
        places = (np.array(starts, np.int64)[:, None] + np.arange(WIDTH)).reshape(-1)
        known, first, counts = np.unique(_prints(samples), return_index=True, return_counts=True)
        return known[counts == 1], places[first[counts == 1]]


def _prints(content: Bytes) -> NDArray[np.uint32]:
    """One for each byte along the last axis that has enough after it."""
    prints, bits = _PARITY[content], 1
    while bits < _PRINT_BITS:
        prints = prints[..., : -WIDTH * bits] << np.uint32(bits) | prints[..., WIDTH * bits :]
        bits *= 2
    return prints
