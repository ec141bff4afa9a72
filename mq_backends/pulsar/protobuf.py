"""As much of Protocol Buffers as the first commands of Pulsar's protocol need."""

from io import BytesIO
from typing import NamedTuple

_VARINT, _BLOB = 0, 2


class Fields(NamedTuple):
    numbers: dict[int, int]
    blobs: dict[int, bytes]
    """Texts and nested messages."""


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def text(field: int, value: str) -> bytes:
    return nested(field, value.encode())


def nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | _BLOB) + _varint(len(content)) + content


def decode(message: bytes) -> Fields:
    """Raises `IndexError` if it ends within a number."""
    fields, stream = Fields({}, {}), BytesIO(message)
    while stream.tell() < len(message):
        key, value = _read_varint(stream), _read_varint(stream)
        if key & 7 == _BLOB:
            fields.blobs[key >> 3] = stream.read(min(value, len(message)))
        else:
            fields.numbers[key >> 3] = value
    return fields


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _read_varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        value |= ((byte := stream.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            break
    return value
