"""Turns what the core wants published into messages: reads its slices, signs its claims and seals it."""

from collections import defaultdict

from msgspec.structs import replace

from federation.errors import FederationError
from federation.party import Party
from federation.progress import Stats
from federation.protocol.effects import Publish
from federation.runtime.driver import Driver
from federation.runtime.patching import Patcher
from federation.wire.envelope import Envelopes, message_capacity
from federation.wire.fragments import split
from federation.wire.frames import Buffer, Patch, Signature, Slice, Small, encode_frame
from federation.wire.sharing import KEY_BYTES, seal_shared
from federation.wire.statement import sign, signed_form


class Packer:
    """For one thread at a time."""

    def __init__(self, driver: Driver, envelopes: Envelopes) -> None:
        self._driver, self._values, self._envelopes = driver, driver.area.values, envelopes
        self._patcher, self._capacity = Patcher(driver), message_capacity(driver.config.max_message_size)
        self.stats: defaultdict[Party, Stats] = defaultdict(Stats)
        """Only the bytes that were sent, saved and shared."""
        self.on_new_backend = envelopes.forget_preambles

    def pack(self, publish: Publish, slice_frames: list[Buffer] | None = None) -> list[bytes]:
        """`slice_frames` stand for its one slice."""
        stats, wrap = self.stats[publish.receiver], self._envelopes.wrap
        if publish.notice:
            messages = [self._envelopes.wrap_notice(publish.receiver, publish.notice)]
        elif sum(map(len, chunks := self._frames(publish, slice_frames, stats))) > self._capacity:
            messages = [wrap(publish.receiver, part) for part in split(b"".join(chunks), self._capacity)]
        else:
            messages = [wrap(publish.receiver, chunks)] if chunks else []
        if messages and not publish.notice:
            now = self._driver.clock.now
            messages[:0] = self._envelopes.preamble(publish.receiver, publish.lane, now, keep=publish.keep)
        stats.bytes_sent += sum(map(len, messages))
        return messages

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
        control, frames, shared = [], [encode_frame(frame, len(payload)), payload], None
        if leader.followers:
            announcement, shared = seal_shared(payload, driver.system.random_bytes(KEY_BYTES))
            control, frames = [announcement], [encode_frame(frame)]
        packed = [(each, self.pack(replace(each, control=control), frames)) for each in group]
        for publish in group:
            stats = self.stats[publish.receiver]
            stats.bytes_saved += frame.size - len(payload)
            stats.bytes_sent += len(shared or b"")
            stats.bytes_shared += 0 if publish is leader else len(shared or b"")
        sizes = [len(message) for _, messages in packed for message in messages] + ([len(shared)] if shared else [])
        driver.apply(driver.core.on_packed, group, len(payload), sizes)
        return packed, shared

    def _frames(self, publish: Publish, slice_frames: list[Buffer] | None, stats: Stats) -> list[Buffer]:
        chunks: list[Buffer] = list(map(encode_frame, publish.control))
        keyring, forms = self._envelopes.keyring, []
        for parcel, statement in publish.parcels:
            body, lead = slice_frames or [], parcel.lead
            if parcel.slice and not slice_frames:
                try:
                    payload = self._values.read_slice(parcel.slice)
                except FederationError as error:
                    self._driver.apply(self._driver.core.on_unreadable, publish.receiver, parcel, error)
                    continue
                stats.bytes_saved += parcel.slice.frame.size - len(payload)
                body = [encode_frame(lead if isinstance(lead, Small) else parcel.slice.frame, len(payload)), payload]
            if not isinstance(lead, Small):
                body = [
                    encode_frame(lead) if lead else b"",
                    *body,
                    encode_frame(parcel.closing) if parcel.closing else b"",
                ]
            chunks += filter(None, body)
            if keyring and statement:
                forms.append(signed_form("sent", statement))
        for receipt, statement in publish.receipts:
            chunks.append(encode_frame(receipt))
            if keyring and statement:
                forms.append(signed_form("received", statement))
        if keyring and forms:
            proof = sign(keyring.own[-1], forms)
            chunks += encode_frame(Signature(proof.signature), len(proof.batch)), proof.batch
        return chunks
