"""What the two ends of a transfer sign, so that neither can later deny it.

A claim is signed alone, or in a batch with others between the same two parties. A batch is the SHA-256 digests of
its claims in a row, so it proves each of them without showing the others.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Literal

import msgspec

from federation.wire.frames import Closing, Header
from federation.wire.keys import PrivateKey, PublicKey

Claim = Literal["sent", "received"]

MAX_BATCH_CLAIMS = 1024
_BATCH_LABEL = b"fedbus batch 1\0"
_DIGEST_BYTES = 32


class Statement(msgspec.Struct, frozen=True, gc=False):
    session: str
    sender: str
    receiver: str
    attempt: str
    name: str
    tag: str
    dtype: str
    rows: int
    bytes: int
    digest: str

    @classmethod
    def of(cls, session: str, sender: str, receiver: str, header: Header, closing: Closing) -> "Statement":
        what = header.attempt.hex(), header.name, header.tag, str(header.dtype)
        return cls(session, sender, receiver, *what, closing.rows, closing.size, closing.digest.hex())


class Proof(msgspec.Struct, array_like=True, frozen=True, gc=False):
    signature: bytes = b""
    batch: bytes = b""
    """Empty if the signature is on one claim."""


def signed_form(claim: Claim, statement: Statement) -> bytes:
    return msgspec.msgpack.encode((f"fedbus {claim} 1", *msgspec.structs.astuple(statement)))


def sign_batch(key: PrivateKey, forms: Sequence[bytes]) -> Proof:
    batch = b"".join([sha256(form).digest() for form in forms])
    return Proof(key.sign(_BATCH_LABEL + batch), batch)


def is_proven(key: PublicKey, claim: Claim, statement: Statement, proof: Proof) -> bool:
    form = signed_form(claim, statement)
    return sha256(form).digest() in _claims_in(key, proof) if proof.batch else key.has_signed(form, proof.signature)


@lru_cache(4)
def _claims_in(key: PublicKey, proof: Proof) -> frozenset[bytes]:
    batch = proof.batch
    if len(batch) > MAX_BATCH_CLAIMS * _DIGEST_BYTES or not key.has_signed(_BATCH_LABEL + batch, proof.signature):
        return frozenset()
    return frozenset(batch[start : start + _DIGEST_BYTES] for start in range(0, len(batch), _DIGEST_BYTES))
