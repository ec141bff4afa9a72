"""Envelopes, frames and what the core makes of them, with and without keys."""

from collections.abc import Iterator
from contextlib import suppress

from blake3 import blake3

from federation.config import load_config
from federation.errors import ConfigError, CorruptDataError
from federation.party import Party
from federation.protocol.clock import Clock
from federation.protocol.core import Core
from federation.protocol.effects import Outcome, Task, Write
from federation.protocol.rows import Key, Row
from federation.runtime.reader import check_small
from federation.wire import frames
from federation.wire.compression import decompress
from federation.wire.envelope import Envelopes, Message
from federation.wire.fragments import Joiner
from federation.wire.keyring import Keyring
from federation.wire.keys import PrivateKey
from federation.wire.statement import Proof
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
    def rows(self) -> list[Row]:
        return []

    def find(self, name: Key) -> None:
        return None


def seeds() -> Iterator[bytes]:
    for content, capacity in [(b"small", 1024), (bytes(range(256)) * 6, 1024), (bytes(9000), 4096)]:
        bodies = cut([content], capacity)
        yield b"".join(bodies)
        yield b"".join(reversed(bodies))
        yield from (sender.wrap(HOST, bodies) for sender, _ in _LINKS)
    header, digest = frames.Header(ATTEMPT, "name", "tag", frames.Dtype.OBJECT), blake3(blake3(b"small").digest())
    yield frames.encode_frame(frames.Small(header, 1024, 5, 0, digest.digest()), 5) + b"small"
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
    core = Core(
        _CONFIG, Clock(_CONFIG.timeouts, 0, 0), lambda _: None, lambda: None, _NoHistory(), bytes(16), _FREE_BYTES
    )
    core.on_connected(can_share=False)
    smalls = [(frame, bytes(body)) for frame, body in message.frames if isinstance(frame, frames.Small)]  # type: ignore[arg-type]
    wholes = [check_small(("fuzz", ""), str(GUEST), str(HOST), frame, body, Proof()) for frame, body in smalls]
    intake = core.on_message(message, frames.Lane.CONTROL, Proof(), wholes, _FREE_BYTES, None)
    while intake and intake.tasks:
        intake = core.on_performed(intake, list(map(_perform, intake.tasks)))
    core.take_commit()
    core.on_committed()
    while core.next_message(0, small_only=False):
        pass


def _perform(task: Task) -> Outcome:
    written = []
    for frame, payload in task.slices if isinstance(task, Write) else ():
        assert isinstance(payload, memoryview), "a message from the wire named a file"
        written.append((blake3(decompress(payload, frame.size)).digest(), 0))
    return Outcome(written=written)
