"""Envelopes, frames and what the core makes of them, with and without keys."""

from collections.abc import Iterator
from contextlib import suppress

from blake3 import blake3

from federation.config import load_config
from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.protocol.core import Core
from federation.protocol.rows import Key
from federation.wire import frames
from federation.wire.compression import decompress
from federation.wire.envelope import Envelopes, Message
from federation.wire.fragments import Joiner
from federation.wire.keyring import Keyring
from federation.wire.keys import PrivateKey
from tests.wire.helpers import ATTEMPT, cut

GUEST, HOST = Party("guest", 1), Party("host", 2)
_CONFIG = load_config({"session": "fuzz", "party": str(HOST), "parties": [str(GUEST), str(HOST)]})
_FREE_BYTES = 1 << 40
_PRIVATE = {GUEST: PrivateKey(bytes(range(64))), HOST: PrivateKey(bytes(range(1, 65)))}
_PUBLIC = {party: key.public for party, key in _PRIVATE.items()}


def _envelopes(me: Party, sealed: bool) -> Envelopes:
    return Envelopes("fuzz", me, _PUBLIC, bytes(16), Keyring(me, [_PRIVATE[me]], _PUBLIC) if sealed else None)


_LINKS = [(_envelopes(GUEST, sealed), _envelopes(HOST, sealed)) for sealed in (False, True)]


class _NoHistory:
    def find(self, name: Key) -> None:
        return None


def seeds() -> Iterator[bytes]:
    for content, capacity in [(b"small", 1024), (bytes(range(256)) * 6, 1024), (bytes(9000), 4096)]:
        bodies = cut([content], capacity)
        yield b"".join(bodies)
        yield b"".join(reversed(bodies))
        yield from (sender.wrap(HOST, bodies) for sender, _ in _LINKS)
    query = frames.Query(ATTEMPT, 1, frames.Lane.DATA)
    yield frames.encode_frame(frames.Receipt(ATTEMPT, frames.Status.PARTIAL, [(0, 2)], "why", query))
    yield frames.encode_frame(frames.Cancel(ATTEMPT, 1, "name", "tag", "why"))
    yield frames.encode_frame(frames.Abort("why", ATTEMPT)) + frames.encode_frame(frames.Ping(ATTEMPT, 1))


def check(data: bytes) -> None:
    for sender, receiver in _LINKS:
        with suppress(CorruptDataError, ConfigError):
            receiver.unwrap(data)
        # Also as a peer's own frames, since no mutation gets past a checksum or a seal.
        with suppress(CorruptDataError):
            _take_in(Joiner().join(receiver.unwrap(sender.wrap(HOST, [data]))))


def _take_in(message: Message) -> None:
    core = Core(_CONFIG, [], _NoHistory(), bytes(16), 0, _FREE_BYTES, 0)
    intake = core.on_message(message, _FREE_BYTES)
    assert intake is not None
    for write in intake.writes:
        for frame, payload in write.slices:
            assert isinstance(payload, memoryview), "a message from the wire named a file"
            write.written.append((blake3(decompress(payload, frame.size)).digest(), 0))
    core.on_written(intake)
    core.on_checked(intake, frames.Lane.DTYPE)
    if commit := core.context.take_commit():
        core.context.on_committed(commit)
    while core.scheduler.next_message():
        pass
