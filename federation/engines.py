"""The one seam between fedbus and a cluster that computes for a party.

An engine is a plug-in, found by name like a backend. It builds on `runtime` and `tables`, which know only this.
"""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, Protocol

from federation.staging.assembly import Assembly
from federation.storage.store import StagedFile


class Receiving(Protocol):
    """Has a cluster's workers take one connection's slices from the broker."""

    def start(self, engine: Any) -> None:
        """With None, only takes in what the workers of an earlier process left."""

    def assemble(self, value: Assembly) -> None:
        """Have the workers put a value's pieces in place. The connection places what they leave."""

    def attach(self, tables: Sequence[Any], engine: Any, stream: StagedFile | memoryview) -> None:
        """Let the workers read these tables of a received value."""

    def stop(self, timeout: float) -> None: ...


class Engine(Protocol):
    def table_from(self, data: Any) -> Any: ...

    def receiving_for(self, endpoint: Any) -> Receiving: ...


def spark() -> Engine:
    engine: Engine = resolve_name("federation.integrations.spark")
    return engine
