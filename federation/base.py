"""The interface that training code is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pkgutil import resolve_name
from types import TracebackType
from typing import Any, Protocol, Self

from federation.arguments import Parties, Tag
from federation.errors import is_success
from federation.party import Party
from federation.progress import ProgressCallback, Stats
from federation.sums.results import Aggregate

Arrived = tuple[Party, str, str, Any]


class Collector(Protocol):
    """FATE's garbage collector, which later calls `getattr(obj, method)(**arguments)`."""

    def add_gc_action(self, tag: str, obj: Any, method: str, arguments: dict[str, Any], /) -> None: ...


class FederationBase(ABC):
    """One party's connection to one session. Any thread may call any method."""

    @classmethod
    def from_conf(
        cls, federation_session_id: str, party: object, runtime_conf: object, **kwargs: Any
    ) -> "FederationBase":
        """FATE 1.x's constructor. Give `rabbitmq_config` or `pulsar_config`; other keywords go to `connect`."""
        connect: Callable[..., FederationBase] = resolve_name("federation.connection:connect_as_fate")
        return connect(federation_session_id, party, runtime_conf, **kwargs)

    @property
    @abstractmethod
    def party(self) -> Party: ...

    @property
    @abstractmethod
    def session_id(self) -> str: ...

    @abstractmethod
    def parties(self, *roles: str) -> list[Party]:
        """The other parties with these roles, or all the others, in the party file's order."""

    @abstractmethod
    def remote(
        self,
        v: Any,
        name: str,
        tag: Tag,
        parties: Parties,
        gc: Collector | None = None,
        *,
        progress: ProgressCallback | None = None,
        supersede: bool = False,
        as_is: bool = False,
        first_wins: bool = False,
    ) -> None:
        """Send `v` to each party. Blocks only while a window is full; afterwards `v` may be changed.

        With `supersede`, earlier values of this name that a party does not have yet are withdrawn. With `as_is`,
        what the value hides goes along, such as unused categories or the data under a mask. With `first_wins`, a
        resumed job's repeat with another value does nothing, where it would raise.
        """

    @abstractmethod
    def get(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        gc: Collector | None = None,
        *,
        timeout: float | None = None,
        engine: Any = None,
        progress: ProgressCallback | None = None,
    ) -> list[Any]:
        """One value per party, in the order given. A call that raised can be repeated.

        With a Spark session as `engine`, the tables in the values have `to_spark()`.
        """

    @abstractmethod
    def gather(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        grace: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> dict[Party, Any]:
        """The values of those who answer before they fail or time runs out. Raises if fewer than `at_least` do.

        Once that many have answered, the others have `grace` more seconds.
        """

    @abstractmethod
    def as_completed(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        grace: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[tuple[Party, Any]]:
        """Each party with its value, in the order of arrival, on the terms of `gather`. They count from this call."""

    @abstractmethod
    def contribute(
        self,
        v: Any,
        name: str,
        tag: Tag,
        to: Parties,
        *,
        weight: float = 1,
        masked: bool = True,
        timeout: float | None = None,
    ) -> bool:
        """Add `v`, times `weight`, to a sum at `to`, which sees no part of it. Returns whether it was counted.

        `v` is arrays, tensors or numbers, in nested dicts, lists and tuples.
        """

    @abstractmethod
    def aggregate(
        self,
        name: str,
        tag: Tag,
        parties: Parties,
        *,
        at_least: int | None = None,
        grace: float | None = None,
        masked: bool = True,
        timeout: float | None = None,
    ) -> Aggregate:
        """The weighted mean and sum of what these parties contribute. It goes on without some, as `gather` does."""

    @abstractmethod
    def reload(self) -> None:
        """Read the party file again, and take its parties, keys, routes and rules. A bad file changes nothing."""

    @abstractmethod
    def latest(self, name: str, party: Party | str, *, timeout: float | None = None) -> tuple[str, Any]:
        """The tag and value of the newest one of that name that is unfetched. Older ones are given up."""

    @abstractmethod
    def incoming(self, parties: Parties | None = None, *, timeout: float | None = None) -> Iterator[Arrived]:
        """The party, name, tag and value of whatever comes, until all have closed. The timeout is for each wait."""

    @abstractmethod
    def barrier(self, tag: Tag, parties: Parties | None = None, *, timeout: float | None = None) -> None:
        """Wait until these parties, by default all, have called this with the same tag."""

    @abstractmethod
    def stats(self) -> dict[Party, Stats]:
        """This connection's counts so far, for each other party."""

    @abstractmethod
    def flush(self, timeout: float | None = None, *, progress: ProgressCallback | None = None) -> None:
        """Wait until every receiver has acknowledged everything sent."""

    @abstractmethod
    def close(self) -> None:
        """Wait for the broker's confirms, and for receipts from peers that are online. Idempotent."""

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Close, and make the peers' waits for us raise `PeerAbortedError` with this reason."""

    @abstractmethod
    def destroy(self, parties: Parties | None = None) -> None:
        """Flush to `parties` (by default all), close, and remove this party's topics and staged data."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if is_success(error):
            self.close()
        else:
            self.abort(type(error).__name__)  # The error's text may hold private data.
