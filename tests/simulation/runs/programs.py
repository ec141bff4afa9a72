"""What the manual tells users to write. No value can be computed twice, and each names its run."""

import hashlib
import random
from collections.abc import Iterable

from federation import Party
from tests.simulation.runs.checks import Value
from tests.simulation.runs.visit import Visit


class Program:
    def __init__(self, parties: list[Party], chance: random.Random) -> None:
        self._parties, self._chance, self._rounds = parties, chance, chance.randint(1, 4)
        self._sizes = chance.choice([[10], [10, 1000, 6000], [10, 12_000, 70_000]])

    def play(self, visit: Visit) -> bytes | None:
        """Returns the model, if all must end with the same."""
        raise NotImplementedError

    def can_do_without_disk_of(self, party: Party) -> bool:
        return False

    def _train(self, visit: Visit) -> Value:
        visit.pause(self._chance.choice([0, 0.3, 1.5]))
        return visit.run, self._chance.randbytes(self._chance.choice(self._sizes))


class Swap(Program):
    """Everyone sends to everyone. A party saves its next updates before it sends them."""

    def __init__(self, parties: list[Party], chance: random.Random) -> None:
        super().__init__(parties, chance)
        self._rounds_per_save, self._saves_result = chance.choice([1, 1, 3]), chance.random() < 0.5

    def play(self, visit: Visit) -> bytes:
        others = [party for party in self._parties if party != visit.party]
        first, model, updates = visit.state or (0, b"", [])
        for number in range(first, self._rounds):
            if not updates:
                updates = [self._train(visit) for _ in range(self._rounds_per_save)]
                visit.save((number, model, updates))
            mine, *updates = updates
            visit.remote(mine, "update", number, others)
            model = _mix(model, [mine, *visit.get("update", number, others)])
        if self._saves_result:
            visit.save((self._rounds, model, []))
        return bytes(model)


class Averaging(Program):
    """The first party is the arbiter, and goes on without the clients that are late."""

    def __init__(self, parties: list[Party], chance: random.Random) -> None:
        super().__init__(parties, chance)
        self._arbiter, *self._clients = parties
        self._at_least, self._clients_save = chance.randint(1, len(self._clients)), chance.random() < 0.5

    def play(self, visit: Visit) -> None:
        self._arbitrate(visit) if visit.party == self._arbiter else self._follow(visit)

    def can_do_without_disk_of(self, party: Party) -> bool:
        return party != self._arbiter

    def _arbitrate(self, visit: Visit) -> None:
        first, model = visit.state or (0, self._train(visit))
        for number in range(first, self._rounds):
            visit.save((number, model))
            visit.remote(model, "model", number, self._clients, supersede=True)
            visit.gather("update", number, self._clients, self._at_least)
            model = self._train(visit)
        visit.remote((visit.run, b""), "model", "end", self._clients, supersede=True)

    def _follow(self, visit: Visit) -> None:
        while (tag := visit.latest("model", self._arbiter)) != "end":
            visit.remote(update := self._train(visit), "update", tag, [self._arbiter], first_wins=True)
            if self._clients_save:
                visit.save((tag, update))


def _mix(model: bytes, updates: Iterable[Value]) -> bytes:
    return hashlib.sha256(model + b"".join(sorted(content for _, content in updates))).digest()
