"""Turns what the core wants published into messages: reads its slices, signs its claims and seals it."""

from msgspec.structs import replace

from federation.errors import FederationError
from federation.protocol.effects import Publish
from federation.runtime.driver import Driver
from federation.wire.envelope import Envelopes, message_capacity
from federation.wire.fragments import split
from federation.wire.frames import Buffer, Feature, Signature, encode_frame
from federation.wire.keys import PrivateKey
from federation.wire.statement import Claim, Statement, sign_batch, signed_form

_SHARES_SIGNATURES, _JOINS_FRAGMENTS = int(Feature.SIGNATURE), int(Feature.FRAGMENT)


class Packer:
    """For one thread at a time."""

    def __init__(self, driver: Driver, envelopes: Envelopes, key: PrivateKey | None) -> None:
        self._driver, self._values, self._envelopes, self._key = driver, driver.area.values, envelopes, key
        self._capacity = message_capacity(driver.core.context.config.max_message_size)

    def pack(self, publish: Publish) -> list[bytes]:
        chunks = self._frames(publish)
        if publish.features & _JOINS_FRAGMENTS and sum(map(len, chunks)) > self._capacity:
            parts = split(b"".join(chunks), self._capacity)
            return [self._envelopes.wrap(publish.receiver, part) for part in parts]
        return [self._envelopes.wrap(publish.receiver, chunks)] if chunks else []

    def _frames(self, publish: Publish) -> list[Buffer]:
        key, forms = self._key, list[bytes]()
        claims = [statement for _, statement in (*publish.parcels, *publish.receipts) if statement]
        is_shared = len(claims) > 1 and publish.features & _SHARES_SIGNATURES

        def sign(claim: Claim, statement: Statement | None) -> bytes:
            if key and statement:
                if not is_shared:
                    return key.sign(signed_form(claim, statement))
                forms.append(signed_form(claim, statement))
            return b""

        chunks: list[Buffer] = list(map(encode_frame, publish.control))
        for parcel, statement in publish.parcels:
            try:
                payload = self._values.read_slice(parcel.slice) if parcel.slice else b""
            except FederationError as error:
                self._driver.apply(self._driver.core.on_unreadable, publish.receiver, parcel, error)
                continue
            if parcel.lead:
                chunks.append(encode_frame(parcel.lead))
            if parcel.slice:
                chunks += encode_frame(parcel.slice.frame, len(payload)), payload
            if parcel.closing:
                signature = sign("sent", statement)
                chunks += encode_frame(parcel.closing, len(signature)), signature
        for receipt, statement in publish.receipts:
            signature = sign("received", statement)
            chunks.append(encode_frame(replace(receipt, signature=signature) if signature else receipt))
        if key and forms:
            proof = sign_batch(key, forms)
            chunks += encode_frame(Signature(proof.signature), len(proof.batch)), proof.batch
        return chunks
