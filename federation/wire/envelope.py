"""Wraps frames into a broker message that says who sent it to whom, and shows any damage.

    "FB" | u8 version | u8 protection | session | sender | receiver | incarnation | u64 counter | body

Session and parties are 8-byte fingerprints. An incarnation is 16 random bytes that name one connection of
a party, and the counter numbers its messages to this receiver. `sealing` makes the body. The head keeps
this shape in every version, so that a newer peer can be named.

A counter of 2**63 or more marks a message as optional: a receiver that lacks its keys ignores it. Those are counted
apart, so they leave no gaps among the others, and share no nonce with them.
"""

import hashlib
import math
import re
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count

import msgspec

from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.wire.frames import (
    MAX_MESSAGE_BYTES,
    Buffer,
    Frame,
    InRun,
    Lane,
    NewKey,
    Payload,
    decode_frames,
    encode_frame,
)
from federation.wire.keyring import Keyring, Succession
from federation.wire.keys import PrivateKey
from federation.wire.notices import Notice, StrangerError, UnlistedError, read_notice, write_notice
from federation.wire.ranges import Ranges
from federation.wire.sealing import Checksums, Guard, Protection, Route, Seals, UnknownKeyError

VERSION = 2
"""Only this one is written. Version 1 is read too, since its messages may wait in a broker."""
OVERHEAD_BYTES = 256
"""Kept free in each message for the envelope and the broker's own headers."""

MAGIC = b"FB"
_ADDRESS, _COUNTER_BYTES = struct.Struct("<2sBB8s8s8s16s"), 8
_HEAD_BYTES = _ADDRESS.size + _COUNTER_BYTES
_FIRST_OPTIONAL = 1 << 63
_PREAMBLE_SECONDS = 1.0
_CACHED_ROUTES = 1024
_REMEMBERED_INCARNATIONS = 4096
_REMEMBERED_RANGES = 1024


def fingerprint(*texts: str) -> bytes:
    """Stands for a sequence of texts, whatever characters they hold."""
    return hashlib.sha256(msgspec.msgpack.encode(texts)).digest()


def message_capacity(max_message_size: int) -> int:
    """The bytes of frames that one message can carry."""
    return min(max_message_size, MAX_MESSAGE_BYTES) - OVERHEAD_BYTES


def version_mismatch(version: int) -> str:
    who = "we must upgrade fedbus" if version > VERSION else "the peer must upgrade fedbus"
    return f"the peer's wire format is version {version}, and ours is {VERSION}, so {who}"


def party_slug(session: str, party: Party) -> str:
    """Names a party's topics and folders. The words are for people; the fingerprint prevents collisions."""
    words = [re.sub(r"[^a-z0-9]+", "_", word.lower())[:16] for word in (session, party.role, party.party_id)]
    return "-".join([*words, fingerprint(session, party.role, party.party_id)[:10].hex()])


class Message(msgspec.Struct, frozen=True):
    sender: Party
    incarnation: bytes
    counter: int
    size: int
    frames: list[tuple[Frame, Payload]]
    version: int = VERSION
    run: str = ""

    @property
    def is_optional(self) -> bool:
        return self.counter >= _FIRST_OPTIONAL

    @property
    def successions(self) -> list[Succession]:
        return [frame.succession for frame, _ in self.frames if isinstance(frame, NewKey)]


class Envelopes:
    """Wraps for one thread at a time; unwraps for any number."""

    def __init__(
        self,
        session: str,
        me: Party,
        everyone: Iterable[Party],
        incarnation: bytes,
        keyring: Keyring | None = None,
        run: str = "",
    ) -> None:
        self._lead = encode_frame(InRun(run)) if run else None
        self._name, self._session, self._me, self._incarnation = session, fingerprint(session)[:8], me, incarnation
        self._own_mark = self._mark(me)
        self._parties: dict[bytes, Party] = {}
        """Those that were ever listed."""
        self._outgoing: dict[Party, tuple[bytes, Iterator[int], Route]] = {}
        """It outlasts every change of keys, so that no counter repeats."""
        self._optional_counters = count(_FIRST_OPTIONAL)
        self.update(everyone, keyring)

    def update(self, everyone: Iterable[Party], keyring: Keyring | None) -> None:
        """Call it while no thread wraps."""
        self._listed, self.keyring = frozenset(everyone), keyring
        self._parties = self._parties | {self._mark(party): party for party in self._listed}
        self._written_to: dict[Party, PrivateKey] = {}
        """The key of ours that each peer last used."""
        self._preambles_at: dict[Party, dict[Lane, float]] = {}
        """When we last left one that the broker keeps, unless the peer may have taken it since."""
        self._guards = Seals(self._name, keyring, self._on_opened) if keyring else Checksums()
        self._incoming = lru_cache(_CACHED_ROUTES)(self._route_from)

    def wrap(self, receiver: Party, chunks: Sequence[Buffer]) -> bytes:
        address, counters, route = self._outgoing.get(receiver) or self._route_to(receiver)
        counter = next(counters)
        head = address + counter.to_bytes(_COUNTER_BYTES, "little")
        return self._guards.outgoing(route).protect(counter, head, [self._lead, *chunks] if self._lead else chunks)

    def wrap_optional(self, receiver: Party, frame: Frame, own: PrivateKey) -> bytes:
        """Under any of our keys."""
        assert isinstance(self._guards, Seals)
        address, _, route = self._outgoing.get(receiver) or self._route_to(receiver)
        counter = next(self._optional_counters)
        head = address + counter.to_bytes(_COUNTER_BYTES, "little")
        return self._guards.outgoing_under(own, route).protect(counter, head, [encode_frame(frame)])

    def preamble(self, receiver: Party, lane: Lane, now: float, *, keep: bool) -> list[bytes]:
        """What must go ahead of a message, so that its receiver gets from whichever key it lists to our newest.

        It is one optional message for each older key, sealed with that key, whose `NewKey` names the next. It goes on
        the same topic and just as durably, and the receiver stores a new key before the broker may forget it.

        A message that the broker keeps gets one once a second for each receiver and lane, and again after a
        reconnection, a change of keys or any message from that receiver. Any other gets one unless the receiver last
        wrote to our newest key. An answer to `fedbus doctor` always gets one.
        """
        if not (keyring := self.keyring) or not keyring.own_successions or receiver == self._me:
            return []
        if keep:  # Whoever reads it may have forgotten all that the peer knows now.
            left_at = self._preambles_at.setdefault(receiver, {})
            if now - left_at.get(lane, -math.inf) < _PREAMBLE_SECONDS:
                return []
            left_at[lane] = now
        elif self._written_to.get(receiver) is keyring.own[-1] and lane is not Lane.PROBE:  # The doctor knows less.
            return []
        steps = zip(keyring.own_successions, keyring.own, strict=False)
        return [self.wrap_optional(receiver, NewKey(succession), old) for succession, old in steps]

    def forget_preambles(self) -> None:
        """They may have been lost with the connection."""
        self._preambles_at = {}

    def unwrap_and_learn(self, message: bytes) -> Message:
        """For a reader that stores nothing. It accepts a new key at once."""
        opened = self.unwrap(message)
        for succession in opened.successions:
            if self.keyring and self.keyring.would_extend(opened.sender, succession):
                self.keyring.extend(opened.sender, succession)
        return opened

    def unwrap(self, message: bytes) -> Message:
        """Raises `CorruptDataError`, or a `ConfigError` naming the peer if its settings seem to be the cause.

        An optional message whose keys we lack has no frames, and proves nothing.
        """
        if not (_HEAD_BYTES < len(message) <= MAX_MESSAGE_BYTES and message.startswith(MAGIC)):
            raise CorruptDataError("not a fedbus message")
        head, hints = message[:_HEAD_BYTES], message[_HEAD_BYTES : _HEAD_BYTES + self._guards.hints_bytes]
        address, counter = head[:-_COUNTER_BYTES], int.from_bytes(head[-_COUNTER_BYTES:], "little")
        try:
            sender, incarnation, version, guard = self._incoming(address, hints)
        except UnknownKeyError as error:
            if counter < _FIRST_OPTIONAL:
                raise
            return Message(error.peer, _ADDRESS.unpack(address)[-1], counter, len(message), [])
        frames = decode_frames(guard.open(counter, head, memoryview(message)[_HEAD_BYTES:]))
        if frames and type(lead := frames[0][0]) is InRun:
            return Message(sender, incarnation, counter, len(message), frames[1:], version, lead.run)
        return Message(sender, incarnation, counter, len(message), frames, version)

    def wrap_notice(self, receiver: Party, notice: Notice) -> bytes:
        return write_notice(notice, self._session + self._mark(receiver), self._me)

    def check_notice(self, message: bytes) -> None:
        """Raises what it has to tell."""
        notice, sender = read_notice(message, self._session + self._own_mark)
        if notice is Notice.INTRODUCTION:
            self._check_listed(sender)
        elif sender in self._listed and sender != self._me:
            advice = "its operator must add us to its party file, and its job must reload that"
            raise UnlistedError(f"the peer does not list {self._me} among its parties; {advice}", sender)

    def _on_opened(self, sender: Party, own: PrivateKey) -> None:
        self._written_to[sender] = own
        self._preambles_at.pop(sender, None)

    def _mark(self, party: Party) -> bytes:
        return fingerprint(self._name, party.role, party.party_id)[:8]

    def _check_listed(self, sender: Party) -> None:
        if sender not in self._listed:
            raise StrangerError("its sender is not among our parties", sender)

    def _route_to(self, receiver: Party) -> tuple[bytes, Iterator[int], Route]:
        marks = self._own_mark, self._mark(receiver)
        address = _ADDRESS.pack(MAGIC, VERSION, self._guards.protection, self._session, *marks, self._incarnation)
        return self._outgoing.setdefault(receiver, (address, count(), Route(self._me, receiver, self._incarnation)))

    def _route_from(self, address: bytes, hints: bytes) -> tuple[Party, bytes, int, Guard]:
        _, version, protection, session, sender_mark, receiver_mark, incarnation = _ADDRESS.unpack(address)
        sender = self._parties.get(sender_mark)
        if sender is None or (session, receiver_mark) != (self._session, self._own_mark):
            raise CorruptDataError("it is from an unknown party, or meant for another")
        self._check_listed(sender)
        if not 1 <= version <= VERSION:
            raise ConfigError(version_mismatch(version), sender)
        if protection != self._guards.protection:
            lacking = "it has" if self._guards.protection is Protection.SEAL else "we have"
            raise ConfigError(f"the keys do not match: {lacking} no public_key for the parties", sender)
        return sender, incarnation, version, self._guards.incoming(Route(sender, self._me, incarnation), hints)


@dataclass(slots=True)
class _Counters:
    seen: Ranges = field(default_factory=Ranges)
    forgotten_below: int = 0
    highest: int = -1


class SeenMessages:
    """Tells a repeated message from a new one, in bounded memory.

    A sender's two topics share its counter, so either may be read far ahead of the other. What is forgotten therefore
    counts as new. If it was a repeat after all, the journal knows its transfer.
    """

    def __init__(self) -> None:
        self._counters: OrderedDict[tuple[Party, bytes], _Counters] = OrderedDict()

    def __contains__(self, message: Message) -> bool:
        counters = self._counters.get((message.sender, message.incarnation))
        return counters is not None and message.counter in counters.seen

    def is_newest(self, message: Message) -> bool:
        """A quick way to tell, for most messages, that it is neither seen nor forgotten."""
        counters = self._counters.get((message.sender, message.incarnation))
        return counters is None or message.counter > counters.highest

    def may_have_forgotten(self, message: Message) -> bool:
        counters = self._counters.get((message.sender, message.incarnation))
        return counters is not None and message.counter < counters.forgotten_below

    def add(self, message: Message) -> None:
        source = message.sender, message.incarnation
        if (counters := self._counters.get(source)) is None:
            counters = self._counters[source] = _Counters()
        counters.seen.add(message.counter)
        if message.counter != counters.highest + 1:  # Otherwise it has only made a range longer.
            counters.forgotten_below = max(counters.forgotten_below, counters.seen.keep_highest(_REMEMBERED_RANGES))
        counters.highest = max(counters.highest, message.counter)
        self._counters.move_to_end(source)
        if len(self._counters) > _REMEMBERED_INCARNATIONS:
            self._counters.popitem(last=False)
