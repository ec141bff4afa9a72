"""Protects a message's body, and binds its head to it.

A sealed body is `sender's key hint | receiver's key hint | AES-256-GCM(frames)`. Its key comes from the two
parties' static X25519 secret, so the receiver may be offline, through HKDF with the session, the direction and
the sender's incarnation. The nonce is the message's counter. An incarnation is fresh for every connection and
a counter never repeats within one, so no restart, repair or parallel sender can reuse a nonce.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

import msgspec
from crc32c import crc32c
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.wire.frames import Buffer
from federation.wire.keys import Keys

_CHECKSUM_BYTES = 4
_HINTS_BYTES = 8
_CACHED_CIPHERS = 1024


class Protection(IntEnum):
    CHECKSUM = 0
    SEAL = 1


class Route(NamedTuple):
    sender: Party
    receiver: Party
    incarnation: bytes


class Checksums:
    """For parties without keys: shows damage, and nothing more."""

    protection = Protection.CHECKSUM

    def protect(self, route: Route, counter: int, head: bytes, chunks: Sequence[Buffer]) -> bytes:
        checksum = crc32c(head)
        for chunk in chunks:
            checksum = crc32c(chunk, checksum)
        return b"".join([head, *chunks, checksum.to_bytes(_CHECKSUM_BYTES, "little")])

    def open(self, route: Route, counter: int, head: bytes, body: memoryview) -> Buffer:
        frames, checksum = body[:-_CHECKSUM_BYTES], body[-_CHECKSUM_BYTES:]
        if crc32c(frames, crc32c(head)).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
            raise CorruptDataError("its checksum is wrong")
        return frames


class Seals:
    protection = Protection.SEAL

    def __init__(self, session: str, me: Party, keys: Keys) -> None:
        self._session, self._me, self._public = session, me, keys.public
        self._secret = cache(lambda party: keys.mine.agree_with(keys.public[party]))
        self._cipher = lru_cache(_CACHED_CIPHERS)(self._derive)

    def protect(self, route: Route, counter: int, head: bytes, chunks: Sequence[Buffer]) -> bytes:
        clear = head + self._public[route.sender].hint + self._public[route.receiver].hint
        return clear + self._cipher(route).encrypt(counter.to_bytes(12), b"".join(chunks), clear)

    def open(self, route: Route, counter: int, head: bytes, body: memoryview) -> Buffer:
        hints, (sender, receiver, _) = bytes(body[:_HINTS_BYTES]), route
        for party, hint in [(sender, hints[:4]), (receiver, hints[4:])]:
            if hint != self._public[party].hint:
                raise ConfigError(f"the keys do not match: its public_key for {party} is not the one we have", sender)
        try:
            return self._cipher(route).decrypt(counter.to_bytes(12), body[_HINTS_BYTES:], head + hints)
        except InvalidTag:
            raise CorruptDataError("it was forged or altered") from None

    def _derive(self, route: Route) -> AESGCM:
        ends = [(str(party), self._public[party].raw) for party in (route.sender, route.receiver)]
        context = msgspec.msgpack.encode(["fedbus message key 1", self._session, *ends])
        secret = self._secret(route.receiver if route.sender == self._me else route.sender)
        return AESGCM(HKDF(SHA256(), 32, salt=route.incarnation, info=context).derive(secret))
