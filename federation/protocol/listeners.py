"""How a part tells the calls that wait of a change, without knowing them."""

from collections.abc import Callable, Hashable
from typing import Any

STAGED, PUBLISHED, ANSWERED = "any value can be fetched", "all is published", "any party has answered"
Listener = Callable[[Any], None]


class Listeners(dict[Hashable, dict[Listener, None]]):
    """By topic: one of the three above, a value's label, or a peer whose receipts or farewell are awaited."""

    def add(self, topic: Hashable, listener: Listener) -> None:
        self.setdefault(topic, {})[listener] = None

    def remove(self, topic: Hashable, listener: Listener) -> None:
        if listener in self.get(topic, ()):
            del self[topic][listener]
            if not self[topic]:
                del self[topic]

    def notify(self, topic: Hashable) -> None:
        for listener in list(self.get(topic, ())):
            listener(topic)
