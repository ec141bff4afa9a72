"""The contract that every backend keeps.

A `Backend` is one connection. It does not recover: after its first fault `check` raises, and the caller
opens another. A backend may lose or repeat messages around a fault, since the layer above repairs that.
Without a fault, messages from one connection to one topic arrive once and in order.

Threads: one thread at a time calls `publish`. Any thread may call the other methods meanwhile.

Only the abstract methods are required. `unconfirmed` keeps a slow line's queue short, and `is_prompt` speeds up small
values. `share` uploads one message for several topics, and with `asks_keeper` the messages of a backlog share their
syncs. A relay needs `can_lend`. `diagnose`, `review` and `count_nodes` only inform errors and `fedbus doctor`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

from mq_backends.settings import Settings, Topic

PROMPT_BYTES = 128 << 10

Handler = Callable[[bytes], bool]
_Message = TypeVar("_Message")
_MOST_TAKEN = 64


class BackendError(Exception):
    """The connection failed; a new one may work. The text never holds a secret."""


class RefusedError(BackendError):
    """The broker rejects our login, rights or settings, so trying again cannot help."""


class TopicBusyError(BackendError):
    """The topic already has a subscriber."""


class Risk(NamedTuple):
    """Something in the broker's set-up that can cost a job its messages."""

    detail: str
    advice: str


class Drop(NamedTuple):
    cause: str
    remedy: str | None
    """None if the reader is meant to get nothing."""


class Keeper:
    """Whoever takes the messages. It may need a while, which many can share, until they are safe without the broker."""

    def is_behind(self) -> bool:
        return False

    def catch_up(self) -> bool:
        """Whether all that was taken so far is now safe."""
        return True


class Taken(list[_Message]):
    """The messages that a handler has taken, until the broker may forget them."""

    def __init__(self, keeper: Keeper, forget: Callable[[_Message], None]) -> None:
        self._keeper, self._forget = keeper, forget

    def add(self, message: _Message) -> None:
        self.append(message)
        if len(self) >= _MOST_TAKEN or not self._keeper.is_behind():
            self.forget()

    def forget(self) -> None:
        """Call it also when no message is waiting, and at the end."""
        if self and self._keeper.catch_up():
            while self:
                self._forget(self.pop(0))


class Loan(ABC):
    """A topic's messages, for a reader that passes them on, and learns only later that they have arrived."""

    @abstractmethod
    def next(self, seconds: float) -> BinaryIO | None:
        """For one thread at a time. It may return None before that time is up."""

    @abstractmethod
    def settle(self, count: int) -> None:
        """Take the oldest that are not yet settled off the broker. Another thread may be in `next` meanwhile."""


class Backend(ABC):
    asks_keeper = False
    """Whether it lets the broker forget a message only once `keeper` has caught up. If not, its handlers wait."""
    can_lend = False
    """Whether it has `borrow` and `count_waiting`, so that a relay can stand in front of it."""
    can_replicate = False
    """Whether it honours `Settings.replication`, and sets up the links when it connects."""
    is_fork_safe = False
    """Whether a child that is forked while it is connected keeps none of its sockets and locks."""

    def __init__(self, settings: Settings) -> None:
        """Connect, or raise `BackendError` within seconds."""
        self.settings, self.keeper = settings, Keeper()
        self.on_dropped: Callable[[str, Drop], None] = lambda topic, drop: None
        """Hears, ahead of its confirm, of a kept message that was dropped since the broker serves no such reader."""
        self._fault: BackendError | None = None

    @abstractmethod
    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        """Create the topic if need be and become its only reader, or raise `TopicBusyError`.

        `handler` is called with one message at a time, on a thread that serves no other topic. It returns
        True to take the message off the broker. After False, that message and all later ones stay there.
        `prefetch` replaces that of the settings.
        """

    @abstractmethod
    def release(self, topic: Topic) -> None:
        """Stop reading a topic, so that another connection can. What was not taken stays on it."""

    @abstractmethod
    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        """Start sending, without waiting for the broker's confirm. May block to bound memory.

        With `keep`, the message waits, durably, for a reader that has yet to come. Without it, the message
        may be dropped if nobody has ever subscribed, and must leave nothing that `remove` would miss.
        """

    @abstractmethod
    def flush(self, timeout: float) -> bool:
        """Wait until the broker has confirmed all that was published; False if time ran out first."""

    @abstractmethod
    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        """Stop reading, and delete these topics of ours with their messages. Only `close` may follow.

        With `links`, our links to other sites go too, after a few seconds at most for our last words to cross.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of the broker within seconds, whatever its state. Idempotent."""

    def can_share(self) -> bool:
        return False

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        """As `publish` to each without `keep`, but the message crosses to the broker once. Needs `can_share`."""
        raise NotImplementedError

    def borrow(self, topic: Topic, window: int) -> Loan:
        """As `subscribe`, until `release`. It may hold messages back while `window` are unsettled."""
        raise NotImplementedError

    def count_waiting(self, topic: Topic) -> int | None:
        """None if the broker will not say. It may leave out what a reader has been lent."""
        raise NotImplementedError

    def free_bytes(self) -> int | None:
        """On the disk that holds the messages. None for a broker that guards its own."""
        return None

    def remove_litter(self) -> None:
        """What killed processes have left, if the broker does not see to that itself."""
        return None

    def unconfirmed(self) -> int:
        """How many published messages the broker has yet to confirm. It keeps a slow line's queue short."""
        return 0

    def is_prompt(self) -> bool:
        """Whether publishing up to `PROMPT_BYTES` now would return at once, so that a user's thread may do it."""
        return False

    def check(self) -> None:
        """Raise the fault that ended this connection, if there was one. Does not block."""
        if self._fault is not None:
            raise self._fault

    def diagnose(self, topic: Topic) -> str | None:
        """What is known to hold up messages to this topic, in a few words, such as the state of its link.

        It is called rarely, may ask the broker, and never raises.
        """
        return None

    def review(self, topics: Sequence[Topic]) -> list[Risk] | None:
        """Ask the admin API how the broker would treat these topics. None if there is nobody to ask."""
        return None

    def count_nodes(self) -> int:
        """As far as the broker tells us. It never raises."""
        return 1

    def _fail(self, fault: BackendError) -> None:
        """Record a fault. The first one is the cause of the others, so it stays."""
        self._fault = self._fault or fault
