"""Protects a message's body, and binds its head to it.

A sealed body is `sender's key hint | receiver's key hint | AES-256-GCM(frames)`. Its key comes from the two
parties' static X25519 secret, so the receiver may be offline, through HKDF with the session, the direction and
the sender's incarnation. The nonce is the message's counter. An incarnation is fresh for every connection and
a counter never repeats within one, so no restart, repair or parallel sender can reuse a nonce.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, partial
from io import BytesIO
from typing import NamedTuple, Protocol

import msgspec
from crc32c import crc32c
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.ciphers.modes import GCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.wire.frames import Buffer
from federation.wire.keyring import Keyring
from federation.wire.keys import PrivateKey, PublicKey

_CHECKSUM_BYTES = 4
_HINTS_BYTES, _TAG_BYTES = 8, 16
_STREAMED_BYTES = 256 << 10
"""From here on, encrypting straight into the message saves more in copies than it costs to set up."""


class Protection(IntEnum):
    CHECKSUM = 0
    SEAL = 1


class UnknownKeyError(ConfigError):
    """A message is sealed under a key that we do not accept, or to one that we do not hold."""


class Route(NamedTuple):
    sender: Party
    receiver: Party
    incarnation: bytes


class Guard(Protocol):
    """For the messages of one route."""

    def protect(self, counter: int, head: bytes, chunks: Sequence[Buffer]) -> bytes: ...

    def open(self, counter: int, head: bytes, body: memoryview) -> Buffer: ...


class Checksums:
    """For parties without keys: shows damage, and nothing more."""

    protection, hints_bytes = Protection.CHECKSUM, 0

    def outgoing(self, route: Route) -> Guard:
        return self

    def incoming(self, route: Route, hints: bytes) -> Guard:
        return self

    def protect(self, counter: int, head: bytes, chunks: Sequence[Buffer]) -> bytes:
        checksum = crc32c(head)
        for chunk in chunks:
            checksum = crc32c(chunk, checksum)
        return b"".join([head, *chunks, checksum.to_bytes(_CHECKSUM_BYTES, "little")])

    def open(self, counter: int, head: bytes, body: memoryview) -> Buffer:
        frames, checksum = body[:-_CHECKSUM_BYTES], body[-_CHECKSUM_BYTES:]
        if crc32c(frames, crc32c(head)).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
            raise CorruptDataError("its checksum is wrong")
        return frames


class Seals:
    protection, hints_bytes = Protection.SEAL, _HINTS_BYTES

    def __init__(self, session: str, keyring: Keyring, on_opened: Callable[[Party, PrivateKey], None]) -> None:
        """`on_opened` gets the sender of each authentic message, and the key of ours to which it wrote."""
        self._session, self._keyring, self._on_opened = session, keyring, on_opened
        self._buffer = BytesIO()
        """Using it again spares clearing one. It copies itself if the last message is still in use."""
        self._secret = cache(PrivateKey.agree_with)
        self._latest: dict[Party, tuple[PublicKey, Guard]] = {}

    def outgoing(self, route: Route) -> Guard:
        theirs, latest = self._keyring.accepted(route.receiver)[-1], self._latest.get(route.receiver)
        if latest is None or latest[0] is not theirs:
            latest = self._latest[route.receiver] = theirs, self.outgoing_under(self._keyring.own[-1], route)
        return latest[1]

    def outgoing_under(self, own: PrivateKey, route: Route) -> Guard:
        return self._seal(route, own, own.public, self._keyring.accepted(route.receiver)[-1])

    def incoming(self, route: Route, hints: bytes) -> Guard:
        theirs = next((key for key in self._keyring.accepted(route.sender) if key.hint == hints[:4]), None)
        own = next((key for key in self._keyring.own if key.public.hint == hints[4:]), None)
        if theirs is None or own is None:
            party = route.receiver if theirs else route.sender
            problem = f"the keys do not match: its public_key for {party} is not the one we have"
            raise UnknownKeyError(problem, route.sender)
        return self._seal(route, own, theirs, own.public)

    def _seal(self, route: Route, own: PrivateKey, sender: PublicKey, receiver: PublicKey) -> Guard:
        ends = [(str(route.sender), sender.raw), (str(route.receiver), receiver.raw)]
        context = msgspec.msgpack.encode(["fedbus message key 1", self._session, *ends])
        secret = self._secret(own, receiver if sender is own.public else sender)
        key = HKDF(SHA256(), 32, salt=route.incarnation, info=context).derive(secret)
        on_opened = partial(self._on_opened, route.sender, own)
        return _Seal(on_opened, sender.hint + receiver.hint, key, AESGCM(key), self._buffer)


class _Seal(NamedTuple):
    on_opened: Callable[[], None]
    hints: bytes
    key: bytes
    cipher: AESGCM
    buffer: BytesIO

    def protect(self, counter: int, head: bytes, chunks: Sequence[Buffer]) -> bytes:
        clear, nonce, size = head + self.hints, counter.to_bytes(12), sum(map(len, chunks))
        if size < _STREAMED_BYTES:
            return clear + self.cipher.encrypt(nonce, b"".join(chunks), clear)
        encryptor, message = Cipher(AES(self.key), GCM(nonce)).encryptor(), self.buffer
        message.seek(len(clear) + size + _TAG_BYTES - 1)
        message.write(b"\0")
        message.truncate()
        encryptor.authenticate_additional_data(clear)
        with message.getbuffer() as view:
            view[: (end := len(clear))] = clear
            for chunk in chunks:
                end += encryptor.update_into(chunk, view[end:])
            encryptor.finalize()
            view[end:] = encryptor.tag
        return message.getvalue()

    def open(self, counter: int, head: bytes, body: memoryview) -> Buffer:
        try:
            frames = self.cipher.decrypt(counter.to_bytes(12), body[_HINTS_BYTES:], head + self.hints)
        except InvalidTag:
            raise CorruptDataError("it was forged or altered") from None
        self.on_opened()
        return frames
