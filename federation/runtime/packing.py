"""Turns what the core wants published into messages: reads its slices, signs its claims and seals it."""

from msgspec.structs import replace

from federation.errors import FederationError
from federation.protocol.effects import Parcel, Publish
from federation.runtime.driver import Driver
from federation.runtime.patching import Patcher
from federation.wire.envelope import Envelopes, message_capacity
from federation.wire.fragments import split
from federation.wire.frames import Buffer, Feature, Frame, Patch, Signature, Slice, encode_frame
from federation.wire.sharing import KEY_BYTES, seal_shared
from federation.wire.statement import Claim, Statement, sign_batch, signed_form

_SHARES_SIGNATURES, _JOINS_FRAGMENTS = int(Feature.SIGNATURE), int(Feature.FRAGMENT)


class Packer:
    """For one thread at a time."""

    def __init__(self, driver: Driver, envelopes: Envelopes) -> None:
        self._driver, self._values, self._envelopes = driver, driver.area.values, envelopes
        self._patcher = Patcher(driver)
        self._capacity = message_capacity(driver.core.context.config.max_message_size)

    def pack(self, publish: Publish) -> list[bytes]:
        if publish.notice:
            return [self._envelopes.wrap_notice(publish.receiver, publish.notice)]
        chunks = self._frames(publish)
        if publish.features & _JOINS_FRAGMENTS and sum(map(len, chunks)) > self._capacity:
            parts = split(b"".join(chunks), self._capacity)
            return [self._envelopes.wrap(publish.receiver, part) for part in parts]
        return [self._envelopes.wrap(publish.receiver, chunks)] if chunks else []

    def pack_group(self, leader: Publish) -> tuple[list[tuple[Publish, list[bytes]]], bytes | None]:
        """For a message with `patching` or `followers`. Gives each one's own messages, and the one that all get."""
        driver, group, ((parcel, _),) = self._driver, [leader, *leader.followers], leader.parcels
        assert parcel.slice is not None
        try:
            frame: Slice | Patch = parcel.slice.frame
            payload: Buffer = self._values.read_slice(parcel.slice)
        except FederationError as error:
            for publish in group:
                driver.apply(driver.core.on_unreadable, publish.receiver, parcel, error)
            return [], None
        if leader.patching:
            frame, payload = self._patcher.shortest(parcel.slice, payload, leader.patching)
        control, frames, shared = list[Frame](), [encode_frame(frame, len(payload)), payload], None
        if leader.followers:
            announcement, shared = seal_shared(payload, driver.system.random_bytes(KEY_BYTES))
            control, frames = [announcement], [encode_frame(frame)]
        packed = [(each, self.pack(each._replace(control=control, slice_frames=frames))) for each in group]
        for publish in group:
            publish.stats.bytes_saved += frame.size - len(payload)
            publish.stats.bytes_sent += len(shared or b"")
            publish.stats.bytes_shared += 0 if publish is leader else len(shared or b"")
        sizes = [len(message) for _, messages in packed for message in messages]
        if shared:
            sizes.append(len(shared))
        driver.apply(driver.core.on_packed, group, len(payload), sizes)
        return packed, shared

    def _frames(self, publish: Publish) -> list[Buffer]:
        keyring, forms = self._envelopes.keyring, list[bytes]()
        key = keyring.own_for(publish.receiver) if keyring else None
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
                slice_frames = publish.slice_frames or self._slice_frames(publish, parcel)
            except FederationError as error:
                self._driver.apply(self._driver.core.on_unreadable, publish.receiver, parcel, error)
                continue
            if parcel.lead:
                chunks.append(encode_frame(parcel.lead))
            chunks += slice_frames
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

    def _slice_frames(self, publish: Publish, parcel: Parcel) -> list[Buffer]:
        if parcel.slice is None:
            return []
        payload = self._values.read_slice(parcel.slice)
        publish.stats.bytes_saved += parcel.slice.frame.size - len(payload)
        return [encode_frame(parcel.slice.frame, len(payload)), payload]
