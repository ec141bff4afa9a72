"""What the parties of one run send to each other, and under which settings."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from federation import Party, Table
from federation.config.egress import Rule
from federation.config.schema import Timeouts

ROGUE = Party("rogue", 9)
"""Is in the party file and never runs, but sends frames that no fedbus would."""
TIMEOUTS = Timeouts(join=20, peer=8, broker=16)
GET_SECONDS = 5 * TIMEOUTS.peer
SESSION = "simulation"
NEWS_BYTES = 12_000
EGRESS = (
    Rule(("*",), ("model", "update", "long name*", "backlog"), columns=("*",)),
    Rule(("*",), ("news",), max_size=2 * NEWS_BYTES, columns=("*",)),
)

_SIZES = [0, 10, 10, 10, 100, 100, 1000, 2500, 3500, 6000, 12_000, 30_000]
LARGEST = max(_SIZES)


class Kind(Enum):
    BYTES = auto()
    ARRAY = auto()
    ZEROS = auto()
    TABLE = auto()
    WEIGHTS = auto()
    """All of a run's are alike, but for a few floats and where they start."""
    UNSAFE = auto()
    OVERSIZED = auto()
    """Larger than any `staging.limit`."""


class NotAllowed:
    pass


class SourceError(Exception):
    pass


@dataclass(frozen=True)
class Transfer:
    sender: Party
    receivers: tuple[Party, ...]
    name: str
    tag: str
    kind: Kind
    size: int

    @lru_cache(256)  # noqa: B019
    def content(self) -> bytes:
        if self.kind in (Kind.ZEROS, Kind.OVERSIZED):
            return bytes(self.size)
        chance = random.Random(f"{self.sender} {self.name} {self.tag}")
        if self.kind is not Kind.WEIGHTS:
            return chance.randbytes(self.size)
        weights = np.random.default_rng(0).standard_normal(self.size // 4, np.float32)
        weights[chance.randrange(len(weights)) :] *= 1 + chance.random() / 1000
        return bytes(chance.choice([0, 0, 3, 64])) + weights.tobytes()

    def value(self, *, fails: bool = False) -> Any:
        """With `fails`, a table's source raises near its end."""
        if self.kind is Kind.TABLE:
            return Table.from_pairs(self._failing_rows() if fails else self._rows())
        if self.kind is Kind.UNSAFE:
            return NotAllowed()
        return self.content() if self.kind is Kind.BYTES else np.frombuffer(self.content(), np.uint8)

    def is_value(self, value: Any) -> bool:
        if self.kind is Kind.TABLE:
            return isinstance(value, Table) and list(value) == self._rows()
        return type(value) is type(self.value()) and bytes(value) == self.content()

    def _rows(self) -> list[tuple[int, bytes]]:
        content, step = self.content(), max(1, self.size // 12)
        return [(start, content[start : start + step]) for start in range(0, self.size, step)]

    def _failing_rows(self) -> Iterator[tuple[int, bytes]]:
        yield from self._rows()
        raise SourceError


@dataclass
class Job:
    parties: list[Party]
    unit: int
    """Scales the values and the limits, so that some runs have messages that are too large for the journal."""
    is_sealed: bool
    fsync: bool | None
    has_egress: bool
    server: Party | None
    """It stays until all the others have closed."""
    transfers: list[Transfer] = field(default_factory=list)
    editions: int = 0
    """How many values the first party sends with `supersede`, of which the others want the `latest`."""

    @classmethod
    def draw(cls, chance: random.Random) -> "Job":
        parties = [Party("site", number) for number in range(chance.randint(2, 5))]
        unit, fsync = chance.choice([1, 1, 1, 1, 1, 32]), chance.choice([None] * 4 + [True, False])
        server = parties[-1] if chance.random() < 0.3 else None
        job = cls(parties, unit, chance.random() < 0.7, fsync, chance.random() < 0.25, server)
        kinds = (
            [Kind.BYTES] * 8 + [Kind.ARRAY] * 12 + [Kind.TABLE] * 6 + [Kind.ZEROS] * 3 + [Kind.UNSAFE, Kind.OVERSIZED]
        )
        kinds, job.editions = kinds + [Kind.WEIGHTS] * chance.choice([0, 60]), chance.choice([0, 6, 6, 24])
        for round_ in range(chance.randint(4, 12)):
            name = chance.choice(["model", "update", "long name" + " " * 600])
            for sender in chance.sample(parties, chance.randint(1, len(parties))):
                others = [party for party in parties if party != sender or chance.random() < 0.05]
                receivers, kind = tuple(chance.sample(others, chance.randint(1, len(others)))), chance.choice(kinds)
                size = 40 * LARGEST if kind is Kind.OVERSIZED and job.unit == 1 else chance.choice(_SIZES) * job.unit
                if job.unit > 1 and kind in (Kind.ZEROS, Kind.OVERSIZED):
                    kind, size = Kind.ZEROS, chance.choice([size, size, 5 << 20])
                size = (LARGEST - 64) * job.unit if kind is Kind.WEIGHTS else size
                job.transfers.append(Transfer(sender, receivers, name, str(round_), kind, size))
        if chance.random() < 0.08:  # More values than a window or a staging area holds.
            sender, receiver = chance.sample(parties, 2)
            backlog = [(str(tag), chance.choice([10, 10, 1000, 5000])) for tag in range(150)]
            job.transfers[:0] = [Transfer(sender, (receiver,), "backlog", tag, Kind.BYTES, n) for tag, n in backlog]
        return job

    def news(self, edition: int) -> Transfer:
        size = NEWS_BYTES if edition % 3 else 100
        return Transfer(self.parties[0], tuple(self.parties[1:]), "news", str(edition), Kind.WEIGHTS, size)

    def news_on_disk(self) -> int:
        """The edition that stands, the one that is going to supersede it, and one whose files are about to go."""
        return 3 * (NEWS_BYTES + 1024) if self.editions else 0

    def smallest_limit(self) -> int:
        """The `staging.limit` under which each value but the oversized ones fits."""
        return max([LARGEST, *(each.size for each in self.transfers if each.kind is not Kind.OVERSIZED)]) + 8192
