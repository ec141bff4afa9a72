"""What the two ends of a transfer sign, so that neither can later deny it.

A claim is signed alone, or in a batch with others between the same two parties. A batch is the SHA-256 digests of
its claims in a row, so it proves each of them without showing the others.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec.structs import astuple

from federation.wire.frames import Closing, Header
from federation.wire.keys import PrivateKey, PublicKey

Claim = Literal["sent", "received"]

MAX_BATCH_CLAIMS = 1024
_BATCH_LABEL = b"fedbus batch 1\0"
_CLAIM_LABELS = {"sent": "fedbus sent 1", "received": "fedbus received 1"}
_DIGEST_BYTES = 32
_encode = msgspec.msgpack.Encoder().encode


Scope = tuple[str, str]
"""The session, and the run if there is one."""


class Statement(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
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
    run: str = ""

    @classmethod
    def of(cls, scope: Scope, sender: str, receiver: str, header: Header, closing: Closing) -> "Statement":
        what = header.attempt.hex(), header.name, header.tag, str(header.dtype)
        return cls(scope[0], sender, receiver, *what, closing.rows, closing.size, closing.digest.hex(), scope[1])


class Proof(msgspec.Struct, array_like=True, frozen=True, gc=False):
    signature: bytes = b""
    batch: bytes = b""
    """Empty if the signature is on one claim."""


def signed_form(claim: Claim, statement: Statement) -> bytes:
    return _encode((_CLAIM_LABELS[claim], *astuple(statement)[: None if statement.run else -1]))


def sign(key: PrivateKey, forms: Sequence[bytes]) -> Proof:
    if len(forms) == 1:
        return Proof(key.sign(forms[0]))
    batch = b"".join([sha256(form).digest() for form in forms])
    return Proof(key.sign(_BATCH_LABEL + batch), batch)


def is_proven(key: PublicKey, claim: Claim, statement: Statement, proof: Proof) -> bool:
    form = signed_form(claim, statement)
    if not proof.batch:
        return key.has_signed(form, proof.signature)
    return proof.batch.find(sha256(form).digest()) % _DIGEST_BYTES == 0 and _is_signed(key.raw, proof)


@lru_cache(4)
def _is_signed(key: bytes, proof: Proof) -> bool:
    is_bounded = len(proof.batch) <= MAX_BATCH_CLAIMS * _DIGEST_BYTES
    return is_bounded and PublicKey(key).has_signed(_BATCH_LABEL + proof.batch, proof.signature)
