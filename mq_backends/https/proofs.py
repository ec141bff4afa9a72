"""How a party proves who it is, even through a proxy that reads and records all that it says.

The party signs the relay's challenge together with a fresh exchange key of each side, and the two agree on a secret.
Every later request bears a number that counts once, and a code made with that secret. So a recording is of no use,
and a false relay that passes the login on to the true one can make no request of its own. Whoever stands between the
two can still damage what passes, as a broker can; the messages' own seals reveal that.
"""

import hashlib
import hmac

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

_LABEL = b"fedbus relay login 1\0"


class Challenge(msgspec.Struct, frozen=True):
    nonce: bytes
    exchange_key: bytes


class Claim(msgspec.Struct, frozen=True):
    challenge: Challenge
    exchange_key: bytes
    session: str
    party: str
    heartbeat: float

    @property
    def form(self) -> bytes:
        """What is signed."""
        return _LABEL + msgspec.msgpack.encode(self)


class SignedClaim(msgspec.Struct, frozen=True):
    claim: Claim
    signatures: dict[bytes, bytes]
    """By the key's hint."""


class Secret:
    def __init__(self, claim: Claim, own: X25519PrivateKey, other: bytes) -> None:
        """Raises `ValueError` if the other side's exchange key is of no use."""
        self._key = hmac.digest(own.exchange(X25519PublicKey.from_public_bytes(other)), claim.form, "sha256")
        self.login = hashlib.sha256(claim.form).hexdigest()[:32]

    def proof(self, number: int, target: str) -> str:
        """The target is the request's last step and its query, since a proxy may change what comes before."""
        code = hashlib.blake2s(f"{number} {target}".encode(), key=self._key, digest_size=16).hexdigest()
        return f"{self.login}.{number}.{code}"
