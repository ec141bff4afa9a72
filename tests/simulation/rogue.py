"""Authentic messages that break the protocol, from a party of the session."""

import random

from blake3 import blake3

from federation.protocol.receive.arrivals import MOST_ARRIVALS
from federation.runtime.addressing import Topics
from federation.wire import frames
from federation.wire.frames import Cancel, Closing, Dtype, Frame, Header, Lane, Query, Receipt, Slice, Status
from tests.simulation.job import ROGUE, TIMEOUTS
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.space import Space


def send_nonsense(scene: Scene, space: Space, victim: Site) -> None:
    chance = scene.chance
    attempt = chance.randbytes(16)
    bodies: list[list[tuple[Frame, bytes]]]
    if chance.random() < 0.02:
        bodies = [
            [(Header(chance.randbytes(16), "flood", str(tag), Dtype.OBJECT), b"") for tag in range(MOST_ARRIVALS + 2)]
        ]
        scene.scheduler.later(TIMEOUTS.peer, lambda: send_nonsense(scene, space, victim))
    else:
        bodies = [_frames(chance, attempt) for _ in range(chance.randint(1, 4))]
    _send(scene, space, victim, bodies, [Lane.CONTROL, Lane.DATA])


def hoard(scene: Scene, space: Space, victim: Site) -> None:
    """As a sender does that is killed for good, it takes room and never fills it."""
    attempt, size = scene.chance.randbytes(16), scene.job.smallest_limit() - 6000
    header = Header(attempt, "hoard", "0", Dtype.OBJECT, at_least=size)
    space.note_hoard(victim, attempt)
    _send(scene, space, victim, [[(header, b""), (Slice(attempt, 1, 4, 4), b"data")]], [Lane.DATA])


def _send(scene: Scene, space: Space, victim: Site, bodies: list[list[tuple[Frame, bytes]]], lanes: list[Lane]) -> None:
    envelopes = scene.operators.envelopes_of(ROGUE, scene.chance.randbytes(16))
    space.hoarded_at[victim] = scene.scheduler.now
    for body in bodies:
        chunks = [chunk for frame, payload in body for chunk in (frames.encode_frame(frame, len(payload)), payload)]
        topic = Topics(victim.config.session)[victim.party, scene.chance.choice(lanes)]
        scene.broker.put(topic.name, envelopes.wrap(victim.party, chunks), keep=False)


def _frames(chance: random.Random, attempt: bytes) -> list[tuple[Frame, bytes]]:
    """Each is nearly right, so that some get far before they are refused."""

    def nearly(number: int) -> int:
        return number + (chance.random() < 0.2)

    digest = blake3(blake3(b"data").digest()).digest() if chance.random() < 0.7 else bytes(32)
    value: list[tuple[Frame, bytes]] = [
        (Header(attempt, "nonsense", str(nearly(0)), Dtype.OBJECT), b""),
        (Slice(attempt, nearly(1), nearly(4), nearly(4)), b"data"),
        (Closing(attempt, nearly(2), nearly(4), 0, digest), bytes(64)),
    ]
    others: list[Frame] = [
        frames.Small(Header(attempt, "nonsense", str(nearly(0)), Dtype.OBJECT), 4, nearly(4), 0, digest),
        Cancel(attempt, 1, "nonsense", "0", chance.choice(["", "why"])),
        Query(attempt, 1, Lane.DATA),
        Receipt(attempt, chance.choice(list(Status))),
        frames.Refusal(attempt, "model", "0", "no"),
        frames.Probe(),
        frames.Profile({}),
        frames.Signature(bytes(64)),
        frames.Fragment(chance.choice([0, 4]), 8),
        frames.Pong(attempt, 1),
        inquiry := frames.Inquiry(chance.choice([None, "news"]), chance.choice([None, "1"]), True),
        frames.Delivered(Header(attempt, "nonsense", "0", Dtype.OBJECT), chance.random() < 0.5, inquiry),
        frames.Again(attempt),
        frames.Stalled(attempt),
        frames.Disowned(attempt),
    ]
    if chance.random() < 0.4:
        return value if chance.random() < 0.7 else chance.sample(value, 3)
    return chance.sample(value + [(frame, b"data") for frame in chance.sample(others, 2)], chance.randint(1, 4))
