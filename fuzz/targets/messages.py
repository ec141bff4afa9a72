"""Envelopes, frames and reassembly, with and without keys."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from federation.wire.reassembly import Reassembly

from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.wire import frames
from federation.wire.envelope import Envelopes
from federation.wire.frames import Buffer, Closing, Header, Payload, Slice
from federation.wire.keys import Keys, PrivateKey
from tests.wire.helpers import ATTEMPT, cut

GUEST, HOST = Party("guest", 1), Party("host", 2)
_PRIVATE = {GUEST: PrivateKey(bytes(range(64))), HOST: PrivateKey(bytes(range(1, 65)))}
_PUBLIC = {party: key.public for party, key in _PRIVATE.items()}


def _envelopes(me: Party, sealed: bool) -> Envelopes:
    return Envelopes("fuzz", me, _PUBLIC, bytes(16), Keys(_PRIVATE[me], _PUBLIC) if sealed else None)


_LINKS = [(_envelopes(GUEST, sealed), _envelopes(HOST, sealed)) for sealed in (False, True)]


class _Holes:
    """Like the sparse file that it stands for, it takes a slice at any offset."""

    def __init__(self) -> None:
        self._slices: dict[int, bytes] = {}

    def write(self, offset: int, *chunks: Buffer) -> None:
        self._slices[offset] = b"".join(chunks)

    def adopt(self, offset: int, spooled: str) -> None:
        raise AssertionError("a message from the wire named a file")

    def read(self, offset: int, size: int) -> Buffer:
        return self._slices[offset][:size].ljust(size, b"\0")


def seeds() -> Iterator[bytes]:
    for content, capacity in [(b"small", 1024), (bytes(range(256)) * 6, 1024), (bytes(9000), 4096)]:
        bodies = [body for _, body in cut([content], capacity)]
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
            _reassemble(receiver.unwrap(sender.wrap(HOST, [data])).frames)


def _reassemble(arrived: list[tuple[frames.Frame, Payload]]) -> None:
    attempts: dict[bytes, Reassembly] = defaultdict(lambda: Reassembly(_Holes()))
    for frame, payload in arrived:
        if isinstance(frame, Header | Slice | Closing):
            attempts[frame.attempt].add(frame, payload)
            attempts[frame.attempt].is_complete()
