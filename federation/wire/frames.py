"""What parties say to each other.

Each try at sending a value has a random `attempt` id, and its frames have positions: the `Header` is 0,
the `Slice`s count from 1, and the `Closing` comes last. Frames may arrive in any order, twice, or never.

A frame is `u32 fields length | u32 payload length | fields as a MessagePack array | payload`.
Readers ignore surplus fields at the end of the array, so a frame can gain some without a new version.

Version 1 is only read, since its messages may wait in a broker. It has no `Small`, and may sign each closing and
receipt by itself. `Shared` and `Patch` go only to a peer that is online, and has announced that `Feature`.
"""

import struct
from enum import IntEnum, IntFlag, StrEnum
from typing import Annotated

import msgspec

from federation.captions import SHOWN_CHARS
from federation.errors import CorruptDataError
from federation.wire.keyring import Succession

MAX_MESSAGE_BYTES = 4 << 20
"""Larger messages are no faster, cost memory on both sides, and exceed what brokers take by default."""
MAX_RANGES = 128
MAX_WANTS = 3
MAX_REASON_BYTES = 500
CANCEL_POSITION = (1 << 32) - 1

Buffer = bytes | bytearray | memoryview
Id = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Position = Annotated[int, msgspec.Meta(ge=1, le=(1 << 32) - 1)]
SliceSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_MESSAGE_BYTES)]
Reason = Annotated[str, msgspec.Meta(max_length=MAX_REASON_BYTES)]
RunId = Annotated[str, msgspec.Meta(max_length=32, pattern=r"\A[0-9a-f-]*\Z")]
Shown = Annotated[str, msgspec.Meta(max_length=SHOWN_CHARS)]
Likeness = Annotated[bytes, msgspec.Meta(max_length=8)]

_LENGTHS = struct.Struct("<II")


class Lane(IntEnum):
    """A party's topics. Its connection reads two, so that a small message never waits behind a large one."""

    CONTROL = 0
    DATA = 1
    PROBE = 2
    """For answers to `fedbus doctor`, which so takes nothing from the connection."""


class Feature(IntFlag):
    """The cheaper forms of a slice that a party takes for now. Its pings and pongs announce them."""

    SHARED = 4
    PATCH = 8


class Dtype(StrEnum):
    OBJECT = "object"
    SPLIT_OBJECT = "split_object"
    TABLE = "table"


class Status(IntEnum):
    """Where an attempt stands with its receiver. From `COMPLETE` on, it is settled for good."""

    PARTIAL = 0
    NO_ROOM = 1
    COMPLETE = 2
    CANCELLED = 3
    DUPLICATE = 4
    TOO_LARGE = 5
    CORRUPT = 6
    REPEAT = 7
    """An earlier value under its name and tag stands, and that is no failure."""

    @property
    def settled(self) -> bool:
        return self >= Status.COMPLETE


class IfRepeated(IntEnum):
    """What becomes of a value if its receiver has one under that name and tag, of which its sender has no record."""

    FAIL = 0
    COMPARE = 1
    YIELD = 2


class Need(IntEnum):
    VALUE = 0
    RECEIPTS = 1
    ROOM = 2


class Want(msgspec.Struct, array_like=True, frozen=True):
    """What one call waits for, as it is shown to people. Only a value is named, and None stands for any."""

    need: Need
    name: Shown | None = None
    tag: Shown | None = None
    step: Shown = ""


class _Frame(msgspec.Struct, array_like=True, frozen=True, gc=False, tag_field="kind"):
    pass


class Header(_Frame, frozen=True, tag=0):
    """Begins an attempt at sending a value."""

    attempt: Id
    name: str
    tag: str
    dtype: Dtype
    partitions: Count = 0
    """For information, if known. The manifest has the last word."""
    at_least: Count = 0
    """A lower bound on the stream's size, so that the receiver can make room or refuse early."""
    serial: Count = 0
    """Higher for a later send, since values can overtake each other. It is 0 in the oldest messages."""
    trace: Annotated[bytes, msgspec.Meta(max_length=64)] = b""
    """The trace id, span id and flags of the sender's OpenTelemetry span, if it has one."""
    origin: Count = 0
    """Names the sender's state, by when that began. It is 0 in the oldest messages."""
    if_repeated: IfRepeated = IfRepeated.FAIL


class Slice(_Frame, frozen=True, tag=1):
    """`size` bytes of the stream. The payload is compressed if it is shorter than that."""

    attempt: Id
    position: Position
    stride: SliceSize
    """The size of every slice but the last."""
    size: SliceSize

    @property
    def offset(self) -> int:
        return (self.position - 1) * self.stride


class Closing(_Frame, frozen=True, tag=2):
    """In version 1, its payload may be the sender's signature on the transfer."""

    attempt: Id
    position: Position
    size: Count
    rows: Count
    digest: Digest
    """BLAKE3 of the slices' BLAKE3 digests in a row, so that slices can be cut on different machines."""
    likeness: Likeness = b""
    """The same for equal values, however they were encoded. Only a sender that may resume works it out."""


class Cancel(_Frame, frozen=True, tag=3):
    """Ends an attempt in place of a `Closing`. With a reason the receiver's `get` fails; without, it waits on."""

    attempt: Id
    position: Position
    name: str
    tag: str
    reason: Reason = ""
    serial: Count = 0
    """The value's, if a later one has superseded it."""
    failed_serial: Count = 0
    """The value's, if not."""


class Query(_Frame, frozen=True, tag=4):
    """Asks for a `Receipt`. It queues behind the frames on its lane, so what the answer lacks was lost."""

    attempt: Id
    serial: Count
    lane: Lane
    is_blocked: bool = True
    """Whether the asker waits for our receipts. One that does not say may be."""


class Receipt(_Frame, frozen=True, tag=5):
    """Acknowledges what has been staged and synced of an attempt."""

    attempt: Id
    status: Status
    staged: Annotated[list[tuple[Count, Count]], msgspec.Meta(max_length=MAX_RANGES)] = []
    """Half-open ranges of positions."""
    reason: Reason = ""
    answers: Query | None = None
    signature: Annotated[bytes, msgspec.Meta(max_length=64)] = b""
    """In place of its message's: in version 1, and for a value that version 1 of staging holds."""


class Ping(_Frame, frozen=True, tag=6):
    """Asks a peer, or ourselves, for a sign of life."""

    asker: Id
    """The sender's incarnation. A `Pong` that repeats it was not left in the broker by an earlier process."""
    serial: Count
    features: Count = 0
    has_past: bool = False
    """Whether either party has restarted since the two began to deal, so that it may have lost what it once had."""


class Pong(_Frame, frozen=True, tag=7):
    """Answers a `Ping`."""

    asker: Id
    serial: Count
    lacks_receipts: bool = False
    """Whether the asker has yet to acknowledge something, and so should not take its links away."""
    features: Count = 0
    has_past: bool = False
    origin: Count = 0


class Goodbye(_Frame, frozen=True, tag=8):
    """The sender has closed its connection."""

    has_finished: bool = False
    """Whether its part in the run is over for good."""


class Abort(_Frame, frozen=True, tag=9):
    """The sender has failed, so waits for it should end."""

    reason: Reason
    addressee: Id | None
    """The receiver's incarnation, if known. A restarted job must not trip over its last run's abort."""


class Refusal(_Frame, frozen=True, tag=10):
    """The value arrived, and the receiver would not decode it."""

    attempt: Id
    name: str
    tag: str
    reason: Reason


class Probe(_Frame, frozen=True, tag=11):
    """Asks for a `Profile`, and is no sign that the asker has joined."""


class Profile(_Frame, frozen=True, tag=12):
    settings: dict[str, str]
    """Those that the parties should agree on."""


class Signature(_Frame, frozen=True, tag=13):
    """Ends a message, and signs for each value and `Receipt` in it. Its payload is the batch, if there are several."""

    signature: Annotated[bytes, msgspec.Meta(max_length=64)]


class Fragment(_Frame, frozen=True, tag=14):
    """Its payload is a part of some frames that were cut for a larger `max_message_size` than today's."""

    offset: Count
    total: SliceSize


class Shared(_Frame, frozen=True, tag=15):
    """Leads a message whose slice or patch has no payload. That follows, as `sharing` describes."""

    key: Digest
    digest: Digest


class Patch(_Frame, frozen=True, tag=16):
    """Stands for the `Slice` with these fields. `patches` describes its payload."""

    attempt: Id
    position: Position
    stride: SliceSize
    size: SliceSize
    base: Id | None
    """The attempt of an earlier value between the two parties, in either direction."""


class NoBase(_Frame, frozen=True, tag=17):
    """A patch against this value could not be applied."""

    attempt: Id


class NewKey(_Frame, frozen=True, tag=18):
    """A party's old and new keys, signed by both. It travels in `Envelopes.preamble`."""

    succession: Succession


class Small(_Frame, frozen=True, tag=19):
    """A value of one slice, in place of its three frames. Its payload is the slice's."""

    header: Header
    stride: SliceSize
    size: SliceSize
    rows: Count
    digest: Digest
    likeness: Likeness = b""


class Inquiry(_Frame, frozen=True, tag=20):
    """The asker waits for such a value, and asks whether it has acknowledged one. None stands for any."""

    name: str | None
    tag: str | None
    is_endless: bool
    """Whether its wait has no timeout."""


class Delivered(_Frame, frozen=True, tag=21):
    """Answers an `Inquiry` with a value that the asker has acknowledged."""

    header: Header
    is_standing: bool
    """Whether the sender still has it."""
    answers: Inquiry


class Again(_Frame, frozen=True, tag=22):
    """The asker has lost this value, and wants it again if the sender still has it."""

    attempt: Id


class Stalled(_Frame, frozen=True, tag=23):
    """Nothing of this unfinished attempt has come for a while."""

    attempt: Id


class Disowned(_Frame, frozen=True, tag=24):
    """Answers `Stalled`: the sender knows of no such attempt. It queues behind whatever slices are left."""

    attempt: Id


class InRun(_Frame, frozen=True, tag=25):
    """Leads each message of a connection that is in a run."""

    run: RunId


class Whereabouts(_Frame, frozen=True, tag=26):
    """Answers a `Ping` from outside our run. Since it repeats the asker's incarnation, it cannot be an old one."""

    asker: Id
    serial: Count
    leader: Reason
    admits: bool
    """Whether the asker may enter our run."""
    previous: RunId
    """The last run that we have finished, if we know it."""
    lingering: RunId | None
    """A run that goes on though the leader has finished it. None while a leader that has just begun cannot tell."""


class Wanting(_Frame, frozen=True, tag=27):
    """What the sender's oldest calls wait for from the receiver. It replaces the last one."""

    addressee: Id
    """The receiver's incarnation."""
    wants: Annotated[list[Want], msgspec.Meta(max_length=MAX_WANTS)]


LossFrame = Inquiry | Delivered | Again | Stalled | Disowned
ValueFrame = Header | Slice | Closing | Cancel
PresenceFrame = Ping | Pong | Goodbye | Abort
_Transport = InRun | Whereabouts | Signature | Fragment | Shared | Patch | NoBase | NewKey
_Diagnosis = Probe | Profile | Wanting
Frame = ValueFrame | Small | Query | Receipt | Refusal | PresenceFrame | LossFrame | _Diagnosis | _Transport


class Unpacked(msgspec.Struct, array_like=True, frozen=True):
    """Stands for a slice's payload, which another process of our party has decompressed into a file and hashed."""

    file: str
    size: int
    """Of the payload."""
    digest: bytes
    checksum: int | None = None

    def __len__(self) -> int:
        return self.size


Payload = memoryview | Unpacked

_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


def encode_frame(frame: Frame, payload_size: int = 0) -> bytes:
    """The frame up to its payload, which the caller appends without a copy."""
    fields = _encoder.encode(frame)
    return _LENGTHS.pack(len(fields), payload_size) + fields


def decode_frames(body: Buffer, frames: list[tuple[Frame, Payload]] | None = None) -> list[tuple[Frame, Payload]]:
    """Those that come before any damage are left in `frames`, if that is given."""
    view, start, frames = memoryview(body), 0, [] if frames is None else frames
    while start < len(view):
        try:
            fields_size, payload_size = _LENGTHS.unpack_from(view, start)
            payload_start = start + _LENGTHS.size + fields_size
            frame = _decoder.decode(view[start + _LENGTHS.size : payload_start])
        except (struct.error, ValueError, RecursionError, msgspec.DecodeError):
            raise CorruptDataError("a frame is malformed") from None
        start = payload_start + payload_size
        if start > len(view):
            raise CorruptDataError("a frame is cut short")
        frames.append((frame, view[payload_start:start]))
    return frames


def as_reason(text: str) -> str:
    """One printable line of bounded length, since it ends up in another party's logs."""
    line = "".join(char if char.isprintable() else " " for char in text[:MAX_REASON_BYTES])
    return line.encode()[:MAX_REASON_BYTES].decode(errors="ignore")
