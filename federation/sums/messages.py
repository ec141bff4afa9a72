"""What the arbiter and a site say to each other, and under which names. Messages may wait in a broker, so the order of
their fields is a stored format.

The arbiter's `Ask`s have a name of their own for each sum, and a site heeds only the latest. It replies under the tag
that the `Ask` implies. A sum that must begin again does so as the next attempt, under new tags.
"""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from federation.captions import Caption, register
from federation.errors import ConfigError, CorruptDataError
from federation.sums.fixed_point import Bounds
from federation.wire.keyring import MOST_KEYS, Succession

VERSION = 1
SUM_PREFIX = "fedbus.sum"
ROLL_CALL, INVITATION, VERDICT = 0, 1, 20
"""The first steps of an attempt, and the last. A site answers the invitation to the very first without being asked."""

_STEP_TAG = re.compile(r"(.*)#([0-9]{1,9})\.([0-9]{1,9})(?:\.[0-9])?", re.DOTALL)

_Kind = TypeVar("_Kind")
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Incarnation = Annotated[bytes, msgspec.Meta(max_length=16)]
_PublicKey = Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]
Phase = Literal["bounds", "values", "check"]
"""The masked sums of one attempt. The last is made only if a site was lost: it is of the survivors' bounds."""


class Message(msgspec.Struct, array_like=True, frozen=True, tag=True):
    pass


# From a site


class Hello(Message, frozen=True):
    """In a plain sum, the value and its weight come with it."""

    incarnation: _Incarnation
    is_masked: bool
    layout: bytes
    """Only its digest, since the keys themselves may be private if no other site has the same."""
    min_parties: _Count


class Keys(Message, frozen=True):
    """Made for one masked sum, and signed with the party's own key."""

    party: str
    layout: bytes
    min_parties: _Count
    sealing: _PublicKey
    """It seals shares, and signs the list of survivors. It is never shared."""
    masking: _PublicKey
    signature: bytes = b""
    successions: Annotated[list[Succession], msgspec.Meta(max_length=MOST_KEYS)] = []


class Shares(Message, frozen=True):
    sealed: dict[str, bytes]
    """By their receivers."""
    layout: bytes = b""


class Upload(Message, frozen=True):
    """A masked vector comes with it."""


class Signature(Message, frozen=True):
    signature: bytes


class Revealed(Message, frozen=True):
    shares: dict[str, bytes]
    """Of each survivor's own seed, and of each other site's masking key."""


class Absent(Message, frozen=True):
    """In place of any reply."""

    incarnation: _Incarnation
    reason: str
    may_return: bool
    accused: list[str] = []
    """The sites whose keys or shares it could not accept."""
    has_left: bool = False
    """Whether its call has ended. It says so before it is asked."""


Reply = Hello | Keys | Shares | Upload | Signature | Revealed | Absent


# From the arbiter


class Invitation(Message, frozen=True):
    wants_value: bool
    """Of a site that contributes plainly."""


class Start(Message, frozen=True):
    phase: Phase


class Roster(Message, frozen=True):
    phase: Phase
    keys: list[Keys]


class Delivery(Message, frozen=True):
    phase: Phase
    sealed: dict[str, bytes]
    """By their senders."""
    bounds: Bounds | None = None


class Survivors(Message, frozen=True):
    phase: Phase
    parties: list[str]


class Certificate(Message, frozen=True):
    phase: Phase
    parties: list[str]
    signatures: dict[str, bytes]


class Verdict(Message, frozen=True):
    counted: list[str]
    """Nobody, if the sum has failed. It may then be tried again."""
    reason: str = ""
    """Why the receiver is not among them."""
    layout: bytes = b""
    incarnation: bytes = b""


Request = Invitation | Start | Roster | Delivery | Survivors | Certificate


class Position(msgspec.Struct, array_like=True, frozen=True):
    attempt: _Count
    step: _Count
    repeat: _Count = 0

    def next(self) -> "Position":
        return Position(self.attempt, self.step + 1)

    def again(self, repeat: int) -> "Position":
        return Position(self.attempt, self.step, repeat)

    def tag(self, of_sum: str) -> str:
        return f"{of_sum}#{self.attempt}.{self.step}" + (f".{self.repeat}" if self.repeat else "")

    @staticmethod
    def sum_of(tag: str) -> str:
        return tag.rpartition("#")[0]


class Ask(Message, frozen=True):
    position: Position
    body: Request | Verdict


def asks_name(name: str, tag: str) -> str:
    return f"{SUM_PREFIX} {json.dumps([name, tag], ensure_ascii=False)}"


def replies_name(name: str) -> str:
    return f"{SUM_PREFIX}: {name}"


def total_name(name: str) -> str:
    return f"{SUM_PREFIX} total: {name}"


@register
def _caption(name: str, tag: str | None) -> Caption | None:
    if not name.startswith(SUM_PREFIX):
        return None
    if name.startswith(lead := total_name("")):
        return Caption(name.removeprefix(lead), tag and Position.sum_of(tag), "a sum's total")
    of_sum, where = tag, "a sum"
    if found := _STEP_TAG.fullmatch(tag or ""):
        of_sum, attempt, step = found[1], int(found[2]), int(found[3])
        where = "the last step of a sum" if step == VERDICT else f"step {step} of a sum"
        where += f" in attempt {attempt + 1}" if attempt else ""
    if name.startswith(lead := replies_name("")):
        return Caption(name.removeprefix(lead), of_sum, f"a reply in {where}")
    try:
        name, of_sum = msgspec.json.decode(name.removeprefix(SUM_PREFIX), type=tuple[str, str])
    except (ValueError, msgspec.DecodeError):
        return None
    return Caption(name, of_sum, f"a request in {where}")


def encode(message: object) -> bytes:
    """Also for what a party stores."""
    return bytes([VERSION]) + msgspec.msgpack.encode(message)


def decode(data: object, kind: type[_Kind] | Any) -> _Kind:
    if isinstance(data, bytes) and data and data[0] > VERSION:
        raise ConfigError(f"its sums are of version {data[0]}, and this fedbus has {VERSION}; upgrade this one")
    try:
        if isinstance(data, bytes):
            return msgspec.msgpack.decode(data[1:], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    raise CorruptDataError("its message is malformed")
