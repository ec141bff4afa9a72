"""A party's keys: X25519 to agree on message keys, and Ed25519 to sign. Each is written as one line of text."""

import base64
import hashlib
import secrets

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from nacl.bindings import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import CryptoError

from federation.errors import ConfigError

VERSION = 1
SIGNATURE_BYTES = 64

_HALF, _CHECK_BYTES = 32, 2


class PublicKey:
    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.hint = hashlib.sha256(raw).digest()[:4]
        """Enough to tell that two parties mean different keys."""
        self._exchange = X25519PublicKey.from_public_bytes(raw[:_HALF])
        self._signing = raw[_HALF:]

    @classmethod
    def parse(cls, text: str) -> "PublicKey":
        return cls(_from_text("public", text))

    def has_signed(self, content: bytes, signature: bytes) -> bool:
        try:
            crypto_sign_open(signature + content, self._signing)  # libsodium takes half of the time that OpenSSL does.
        except CryptoError:
            return False
        return len(signature) == SIGNATURE_BYTES

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PublicKey) and other.raw == self.raw

    def __hash__(self) -> int:
        return hash(self.raw)

    def __reduce__(self) -> tuple[type["PublicKey"], tuple[bytes]]:
        return PublicKey, (self.raw,)

    def __str__(self) -> str:
        return _to_text("public", self.raw)


class PrivateKey:
    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        self._exchange = X25519PrivateKey.from_private_bytes(raw[:_HALF])
        verifying, self._signing = crypto_sign_seed_keypair(raw[_HALF:])
        halves = self._exchange.public_key().public_bytes_raw(), verifying
        self.public = PublicKey(b"".join(halves))

    @classmethod
    def generate(cls) -> "PrivateKey":
        return cls(secrets.token_bytes(2 * _HALF))

    @classmethod
    def parse(cls, text: str) -> "PrivateKey":
        return cls(_from_text("private", text))

    def reveal(self) -> str:
        return _to_text("private", self._raw)

    def sign(self, content: bytes) -> bytes:
        return crypto_sign(content, self._signing)[:SIGNATURE_BYTES]

    def agree_with(self, other: PublicKey) -> bytes:
        try:
            return self._exchange.exchange(other._exchange)
        except ValueError:
            raise ConfigError(f"{other} is not a usable key") from None


def _to_text(kind: str, raw: bytes) -> str:
    return f"fedbus-{kind}-{VERSION}.{base64.urlsafe_b64encode(raw + _check(raw)).decode()}"


def _from_text(kind: str, text: str) -> bytes:
    """No error repeats the text, which may be a private key in the wrong place."""
    label, _, body = text.strip().partition(".")
    if not label.startswith(f"fedbus-{kind}-"):
        raise ConfigError(f"expected a {kind} key from `fedbus keygen`, which starts with fedbus-{kind}-")
    if label != f"fedbus-{kind}-{VERSION}":
        raise ConfigError(f"this fedbus reads version {VERSION} keys only; upgrade it")
    try:
        decoded = base64.urlsafe_b64decode(body)
    except ValueError:
        decoded = b""
    raw = decoded[: 2 * _HALF]
    if len(raw) != 2 * _HALF or decoded != raw + _check(raw):
        raise ConfigError(f"the {kind} key is mistyped or cut short")
    return raw


def _check(raw: bytes) -> bytes:
    return hashlib.sha256(raw).digest()[:_CHECK_BYTES]
