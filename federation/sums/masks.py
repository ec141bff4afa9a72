"""What a site uploads: whole numbers that wrap around, under masks that cancel in the sum."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from federation.errors import CorruptDataError

BLOCK = 1 << 15
"""Numbers. A block stays in the processor's cache while all its masks are added."""
WIDE_BYTES = 300
MOST_SITES = 1 << 16
_BIAS = (1 << 8 * WIDE_BYTES) // (2 * MOST_SITES)
"""Added to each wide number, so that none is negative and borrows from the next."""

Pause = Callable[[], None]


class Mask(NamedTuple):
    key: bytes
    is_added: bool


class Lengths(NamedTuple):
    short: int
    long: int
    wide: int


class Vector:
    """Numbers of 4 bytes, of 8 bytes and of `WIDE_BYTES`. The wide ones begin with a count of the sites."""

    def __init__(self, short: NDArray[np.uint32], long: NDArray[np.uint64], wide: bytes) -> None:
        self.short, self.long, self._wide, self._wide_bytes = short, long, int.from_bytes(wide), len(wide)

    @classmethod
    def zeros(cls, lengths: Lengths) -> "Vector":
        short, long, wide = lengths
        return cls(np.zeros(short, np.uint32), np.zeros(long, np.uint64), bytes(WIDE_BYTES * (1 + wide)))

    @classmethod
    def received(cls, parts: Any, lengths: Lengths) -> "Vector":
        match parts:
            case np.ndarray() as short, np.ndarray() as long, bytes(wide) if (
                (type(short), short.dtype, short.shape) == (np.ndarray, np.uint32, (lengths.short,))
                and (type(long), long.dtype, long.shape) == (np.ndarray, np.uint64, (lengths.long,))
                and len(wide) == WIDE_BYTES * (1 + lengths.wide)
            ):
                return cls(short, long, wide)
        raise CorruptDataError("its masked numbers are malformed")

    def parts(self) -> tuple[NDArray[np.uint32], NDArray[np.uint64], bytes]:
        return self.short, self.long, (self._wide % (1 << 8 * self._wide_bytes)).to_bytes(self._wide_bytes)

    def set_wide(self, numbers: Iterable[int]) -> None:
        """Those of one site."""
        self._wide = int.from_bytes(b"".join((each + _BIAS).to_bytes(WIDE_BYTES) for each in (1, *numbers)))

    def wide(self, sites: int) -> list[int]:
        """Of a sum that has no mask left. If it had one, the count would be wrong."""
        data, starts = self.parts()[2], range(0, self._wide_bytes, WIDE_BYTES)
        count, *numbers = (int.from_bytes(data[at : at + WIDE_BYTES]) - sites * _BIAS for at in starts)
        if count != sites:
            raise CorruptDataError("the masks do not cancel, so some site has not followed the protocol")
        return numbers

    def add(self, other: "Vector") -> None:
        self.short += other.short
        self.long += other.long
        self._wide += other._wide

    def apply(self, masks: Sequence[Mask], pause: Pause) -> None:
        """Each mask is the stream of AES-256 in counter mode, under a key that serves for nothing else."""
        streams = [Cipher(algorithms.AES(mask.key), modes.CTR(bytes(16))).encryptor() for mask in masks]
        zeros, noise = memoryview(bytes(8 * BLOCK)), np.empty(8 * BLOCK + 16, np.uint8)
        for words in self.short, self.long:
            for start in range(0, len(words), BLOCK):
                block = words[start : start + BLOCK]
                source, drawn = zeros[: block.nbytes], noise[: block.nbytes].view(words.dtype.newbyteorder("<"))
                for mask, stream in zip(masks, streams, strict=True):
                    stream.update_into(source, noise.data)
                    (np.add if mask.is_added else np.subtract)(block, drawn, out=block)
                pause()
        for mask, stream in zip(masks, streams, strict=True):
            self._wide += int.from_bytes(stream.update(bytes(self._wide_bytes))) * (1 if mask.is_added else -1)
