"""One payload for several receivers, which is encrypted and published once.

    "FS" | AES-256-GCM(payload), under a key that is used for nothing else

Each receiver first gets a message of its own, sealed as any other, in which a `Shared` frame gives that key and the
ciphertext's digest. The others know the key too, and the digest is what keeps them from forging with it.
"""

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from federation.errors import CorruptDataError
from federation.party import Party
from federation.wire.envelope import Message
from federation.wire.frames import MAX_MESSAGE_BYTES, Buffer, Patch, Shared, Slice

KEY_BYTES = 32

_MAGIC, _NONCE = b"FS", bytes(12)


def seal_shared(payload: Buffer, key: bytes) -> tuple[Shared, bytes]:
    message = _MAGIC + AESGCM(key).encrypt(_NONCE, payload, None)
    return Shared(key, blake3(message).digest()), message


def is_shared(message: bytes) -> bool:
    return message.startswith(_MAGIC)


class Announcements:
    """The messages of one lane that wait for their shared payload. It is the next thing that their sender publishes."""

    def __init__(self) -> None:
        self._waiting: dict[Party, tuple[Shared, Message]] = {}

    def hold(self, message: Message) -> bool:
        """Whether it is such a message."""
        if message.frames and isinstance(shared := message.frames[0][0], Shared):
            self._waiting[message.sender] = shared, message
            return True
        return False

    def complete(self, sealed: bytes) -> list[Message]:
        """Each message that announced this payload, with it in place. Another receiver may have copied the digest."""
        digest, messages = blake3(sealed).digest() if len(sealed) <= MAX_MESSAGE_BYTES else None, []
        for shared, message in [each for each in self._waiting.values() if each[0].digest == digest]:
            del self._waiting[message.sender]
            try:
                payload = memoryview(AESGCM(shared.key).decrypt(_NONCE, memoryview(sealed)[len(_MAGIC) :], None))
            except InvalidTag:
                continue
            frames = message.frames[1:]
            for place in [place for place, (frame, _) in enumerate(frames) if isinstance(frame, Slice | Patch)][:1]:
                frames[place] = frames[place][0], payload
            messages.append(replace(message, frames=frames, size=message.size + len(sealed)))
        if not messages:
            raise CorruptDataError("it is a shared payload that nobody has announced")
        return messages
