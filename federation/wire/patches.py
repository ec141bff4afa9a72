"""A slice as a patch: its blocks are copied from a base that the receiver holds, XORed with it, or given in full.

What is not copied is compressed by byte plane, since the bytes of a float differ greatly in how well they shrink.
Nothing here needs to know where a tensor starts or what type it has.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from crc32c import crc32c
from numpy.typing import NDArray

from federation.errors import CorruptDataError
from federation.wire.compression import compress, decompress
from federation.wire.frames import Buffer, Count
from federation.wire.matching import WIDTH, Base, Blocks, Match, Matcher, Misses, blocks_of

_PLANES_BYTES_PER_SECOND = 120e6
"""How fast one core makes planes and takes them apart again. They must save more time on the line than that."""
_SAMPLED_BLOCKS = 4
_LOOKING_SHARE, _FASTEST_BYTES_PER_SECOND = 0.05, 180e6
"""Looking at the bases in vain may take this share of the time that the line adds to what a transfer takes anyway."""


class _Kind(IntEnum):
    GIVEN = 0
    COPIED = 1
    XORED = 2


class _Planes(msgspec.Struct, array_like=True):
    turns: bytes
    """For each block, the byte of a word with which its planes start."""
    parts: list[bytes]
    """One for each plane, or a single one for blocks that were not split."""


class _Patch(msgspec.Struct, array_like=True):
    checksum: Count
    """Of the slice. It shows a base that is not what the sender took it for."""
    kinds: bytes
    sources: list[int]
    """For each block that is not given, where it starts in the base."""
    given: _Planes
    xored: _Planes


class Patched(NamedTuple):
    payload: bytes
    base: bytes | None


_decoder = msgspec.msgpack.Decoder(_Patch)


def make_patch(
    data: Buffer, offset: int, matchers: Sequence[Matcher], line_rate: float, misses: Misses
) -> Patched | None:
    """None if it would save no time on a line of that many bytes a second. `offset` is the slice's in its stream."""
    blocks = blocks_of(data)
    for matcher in matchers:
        matcher.earn(_LOOKING_SHARE * len(data) * max(0, 1 / line_rate - 1 / _FASTEST_BYTES_PER_SECOND) / len(matchers))
    look = partial(Matcher.match, blocks=blocks, offset=offset, size=len(data), may_search=misses.is_search_due())
    matches = {matcher: found for matcher in matchers if (found := look(matcher))}
    useful = [matcher for matcher, found in matches.items() if found.is_found.any()]
    if matches:
        misses.note(is_found=bool(useful))
    best = max(useful, key=lambda matcher: matches[matcher].likeness.sum(), default=None)
    if best is None and not _repays(blocks, line_rate):
        return None
    match = matches[best] if best else Match.of_nothing(blocks)
    kinds = np.where(match.is_found, np.where(match.xored.any(axis=1), _Kind.XORED, _Kind.COPIED), _Kind.GIVEN)
    if not _repays(match.xored[kinds == _Kind.XORED], line_rate):
        kinds[kinds == _Kind.XORED] = _Kind.GIVEN
    given = blocks[kinds == _Kind.GIVEN]
    if not (is_split := _repays(given, line_rate)) and not kinds.any():
        return None
    patch = _Patch(
        crc32c(data),
        kinds.astype(np.uint8).tobytes(),
        match.sources[kinds != _Kind.GIVEN].tolist(),
        _split(given) if is_split else _Planes(b"", [bytes(compress(given.reshape(-1).data))]),
        _split(match.xored[kinds == _Kind.XORED]),
    )
    payload = msgspec.msgpack.encode(patch)
    if best and patch.sources:
        best.earn(max(0, len(data) - len(payload)) / line_rate)
    return Patched(payload, match.base if patch.sources else None)


def apply_patch(payload: Buffer, size: int, base: Base | None) -> memoryview:
    """Raises `CorruptDataError` if the patch is malformed, or the base is not the one that it was made for."""
    blocks = blocks_of(bytes(size)).copy()
    try:
        patch = _decoder.decode(payload)
        kinds = np.frombuffer(patch.kinds, np.uint8).reshape(len(blocks))
        sources = np.zeros(len(blocks), np.int64)
        sources[kinds != _Kind.GIVEN] = patch.sources
        for kind, planes in (_Kind.GIVEN, patch.given), (_Kind.XORED, patch.xored):
            blocks[kinds == kind] = _joined(planes, int((kinds == kind).sum()), blocks.shape[1])
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        raise CorruptDataError("a patch is malformed") from None
    data, step = blocks.reshape(-1)[:size], blocks.shape[1]
    for first, count in _runs(kinds != _Kind.GIVEN, sources - step * np.arange(len(blocks))):
        part = data[first * step : (first + count) * step]
        if base:
            part ^= base.read(int(sources[first]), len(part))
    if crc32c(data.data) != patch.checksum:
        raise CorruptDataError("a patch does not fit its base")
    restored: memoryview = data.data
    return restored


def _runs(is_used: NDArray[np.bool_], shifts: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The first block and the number of blocks in each stretch that lies in one piece in the base."""
    runs: list[tuple[int, int]] = []
    for block in np.flatnonzero(is_used).tolist():
        if runs and sum(runs[-1]) == block and shifts[block] == shifts[block - 1]:
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((block, 1))
    return runs


def _repays(blocks: Blocks, line_rate: float) -> bool:
    needed = line_rate / _PLANES_BYTES_PER_SECOND
    if not len(blocks) or needed >= 1:
        return False
    sample = blocks[:: -(-len(blocks) // _SAMPLED_BLOCKS)]
    return bool(1 - sum(map(len, _split(sample).parts)) / sample.size > needed)


def _split(blocks: Blocks) -> _Planes:
    if not len(blocks):
        return _Planes(b"", [b""])
    planes = np.ascontiguousarray(blocks.reshape(len(blocks), -1, WIDTH).transpose(0, 2, 1))
    # A tensor can start at any byte. Each block is turned so that its steadiest plane comes first.
    turns = (planes[:, :, :256][:, :, 1:] == planes[:, :, :256][:, :, :-1]).sum(axis=2).argmax(axis=1)
    parts = []
    for plane in planes[_order(turns)].reshape(WIDTH, -1):
        packed = zstandard.compress(plane.data, 1)
        parts.append(packed if len(packed) < len(plane) else plane.tobytes())
    return _Planes(turns.astype(np.uint8).tobytes(), parts)


def _joined(planes: _Planes, count: int, step: int) -> Blocks:
    if len(planes.parts) not in (1, WIDTH):
        raise ValueError
    parts = [decompress(memoryview(part), count * step // len(planes.parts)) for part in planes.parts]
    if len(parts) == 1:
        return np.frombuffer(parts[0], np.uint8).reshape(count, step)
    turned = np.frombuffer(b"".join(parts), np.uint8).reshape(WIDTH, count, step // WIDTH)
    upright = np.empty((count, WIDTH, step // WIDTH), np.uint8)
    upright[_order(np.frombuffer(planes.turns, np.uint8).reshape(count))] = turned
    return upright.transpose(0, 2, 1).reshape(count, step)


def _order(turns: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """From planes by block, to blocks by turned plane."""
    return np.arange(len(turns))[None, :], (np.arange(WIDTH)[:, None] + turns[None, :]) % WIDTH
