"""The faults that every kind of world has, and their count."""

import errno
from collections import Counter
from collections.abc import Callable

from mq_backends import Topic
from tests.simulation.job import TIMEOUTS
from tests.simulation.machine import Machine
from tests.simulation.stage import Stage

DISK_MARGIN_BYTES = 8 << 20
FAILING_OPERATIONS = {
    errno.ENOSPC: ("write", "sync"),
    errno.EFBIG: ("write",),
    errno.EIO: ("write", "sync", "truncate", "move", "remove", "read"),
    errno.EMFILE: ("open",),
}


class Interference:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._chance = stage, stage.chance
        self.counts: Counter[str] = Counter()
        self.message_rate = self._chance.choice([0, 0.1, 0.3, 0.5])
        stage.broker.mangle = self.mangle

    def count(self, kind: str, site: Machine | None = None) -> None:
        self.counts[kind] += 1
        self._stage.trace(f"FAULT {kind}" + (f" at {site.party}" if site else ""))

    def mangle(self, sender: str, topic: Topic, message: bytes) -> list[tuple[float, bytes]]:
        chance = self._chance
        if self._stage.is_calm() or chance.random() >= self.message_rate:
            return [(0, message)]
        at = chance.randrange(len(message))
        fates: dict[str, list[tuple[float, bytes]]] = {
            "message dropped": [],
            "message repeated": [(0, message), (chance.choice([0, 0.5, 6]), message)],
            "message reordered": [(0.01, message)],
            "message delayed": [(chance.random() * 3, message)],
            "message damaged": [
                (0, chance.choice([message[:at], message[:at] + b"%c" % (message[at] ^ 1) + message[at + 1 :]]))
            ],
        }
        self.count(fate := chance.choice(list(fates)))
        self._on_mangled(sender, topic)
        return fates[fate]

    def _on_mangled(self, sender: str, topic: Topic) -> None:
        pass

    def _for_a_while(self, undo: Callable[[], object], *, longest: float = 3 * TIMEOUTS.broker) -> float:
        seconds = self._chance.choice([0.3, 1, 1, 3, longest / 4, longest])
        self._stage.scheduler.later(seconds, lambda: (undo(), None)[1])
        self._stage.recovered_at = max(self._stage.recovered_at, self._stage.scheduler.now + seconds)
        return seconds

    def _kill(self, site: Machine) -> None:
        if not site.process.is_dead:
            self.count("party killed", site)
            site.kill(self._for_a_while(lambda: None, longest=2 * TIMEOUTS.peer))
