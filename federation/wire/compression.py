"""Compresses a slice only where a sample of it shrinks, so that weights and ciphertext cost no time."""

import zstandard

from federation.errors import CorruptDataError
from federation.wire.frames import Buffer

_SAMPLE_BYTES = 2048
_SAMPLES = 4
_WORTHWHILE_RATIO = 0.75  # Random floats reach about 0.9, for more time than a fast link saves.


def compress(data: Buffer) -> Buffer:
    """`data` itself, or something shorter."""
    if len(data) < _SAMPLE_BYTES:
        return data
    step = max(_SAMPLE_BYTES, len(data) // _SAMPLES)
    sample = b"".join(data[start : start + _SAMPLE_BYTES] for start in range(0, len(data), step))
    if len(zstandard.compress(sample, 1)) > _WORTHWHILE_RATIO * len(sample):
        return data
    packed = zstandard.compress(data, 1)
    # zstandard's result keeps the memory of the worst case, which no budget that goes by length would know of.
    return bytes(memoryview(packed)) if len(packed) < len(data) else data


def decompress(payload: memoryview, size: int) -> Buffer:
    if len(payload) == size:
        return payload
    try:
        # zstandard allocates whatever the payload claims, so the claim is checked first.
        if zstandard.frame_content_size(payload) == size:
            return zstandard.decompress(payload)
    except zstandard.ZstdError:
        pass
    raise CorruptDataError("a slice does not decompress to its stated size")
