"""What the parties of a Flower app send and save. It is all plain data, so it needs no `serialization` setting."""

from typing import Any, Literal, TypeVar

import msgspec
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from federation.errors import CorruptDataError
from federation.integrations.flower.app import Settings
from federation.party import Party

JOIN, WELCOME, REQUEST, REPLY = "flower.join", "flower.welcome", "flower.request", "flower.reply"
"""The values' names. A reply has the tag of its request."""
LOST = "flower.lost"
"""A client's list of the requests that it acknowledged, and no longer has."""


class Record(msgspec.Struct):
    key: str
    kind: Literal["arrays", "config", "metrics"]
    scalars: bytes = b""
    """In Flower's own encoding."""
    arrays: list[tuple[str, str, tuple[int, ...], str, bytes]] = []
    """Each one's key, and the arguments of `Array`."""


class _Versioned(msgspec.Struct, kw_only=True):
    version: Literal[1, 2] = 2
    """Version 1 lacks `now`, `created_at`, `after` and a reply's `ttl`."""


class Welcome(_Versioned):
    """Answers a join, so that a client that comes back does not train for rounds that are over."""

    join_tag: str
    app: str
    awaited: list[str]
    """Of the requests before `next_serial`, the tags of those that still count."""
    next_serial: int
    delivered: list[str] = []
    """The awaited ones that the client has acknowledged."""
    now: float = 0
    """By the server's clock, which alone says when a request expires."""

    def wants(self, tag: str) -> bool:
        return tag in self.awaited or serial_of(tag) >= self.next_serial


class Request(_Versioned):
    app: str
    run_id: int
    run_config: Settings
    message_type: str
    group_id: str
    ttl: float
    content: list[Record]
    created_at: float = 0
    after: dict[int, str] = {}
    """By a receiver's node id, the tag of its last request that this one may overtake."""


class Reply(_Versioned):
    content: list[Record] = []
    error: tuple[int, str | None] | None = None
    ttl: float | None = None
    """If it is to expire before its request does."""


class Checkpoint(_Versioned):
    run_id: int = 0
    state: list[Record] = []
    next_serial: int = 0
    """The server's: no request has this tag or a later one."""
    is_over: bool = False
    """The server's: its app has returned."""
    replies: dict[str, Reply] = {}
    """A client's, by tag: the one that goes with this state, which may not have been sent."""
    pending: dict[str, Request] = {}
    """A client's, by tag: those that it has fetched and not yet answered, since saving releases them."""


_Kind = TypeVar("_Kind", bound=_Versioned)


def serial_of(tag: str) -> int:
    return int(tag) if tag.isdecimal() else -1


def message_id(party: Party, tag: str) -> str:
    return f"{tag}@{party}"


def size_of(records: list[Record]) -> int:
    return sum(len(record.scalars) + sum(len(array[-1]) for array in record.arrays) for record in records)


def as_value(message: _Versioned) -> Any:
    return msgspec.to_builtins(message, builtin_types=[bytes])


def from_value(value: Any, kind: type[_Kind]) -> _Kind:
    try:
        return msgspec.convert(value, kind, builtin_types=[bytes])
    except msgspec.ValidationError:
        raise CorruptDataError(f"a Flower {kind.__name__.lower()} is malformed, or from a newer fedbus") from None


def records_of(content: RecordDict) -> list[Record]:
    records = []
    for key, record in content.items():
        if isinstance(record, ArrayRecord):
            arrays = [(name, one.dtype, tuple(one.shape), one.stype, one.data) for name, one in record.items()]
            records.append(Record(key, "arrays", arrays=arrays))
        else:
            records.append(Record(key, "config" if isinstance(record, ConfigRecord) else "metrics", record.deflate()))
    return records


def content_of(records: list[Record]) -> RecordDict:
    content = RecordDict()
    try:
        for record in records:
            if record.kind == "arrays":
                content[record.key] = ArrayRecord({name: Array(*parts) for name, *parts in record.arrays})
            else:
                kind = ConfigRecord if record.kind == "config" else MetricRecord
                content[record.key] = kind.inflate(record.scalars)
    except Exception:  # Flower's and protobuf's errors share no base, and may quote the data.
        raise CorruptDataError("a Flower record is malformed") from None
    return content
