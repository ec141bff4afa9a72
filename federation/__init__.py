"""fedbus moves objects and partitioned tables between the parties of a federated job."""

from importlib import import_module
from typing import TYPE_CHECKING

from federation.errors import (
    BrokerError,
    ConfigError,
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    PeerAbortedError,
    PeerLostError,
    PolicyError,
    TransferTimeoutError,
    UnsafePayloadError,
)
from federation.party import Party
from federation.progress import Progress, Stats

if TYPE_CHECKING:
    from federation import testing as testing
    from federation.asynchronous import AsyncFederation, connect_async, join_async
    from federation.base import FederationBase
    from federation.codec.needs import needs
    from federation.codec.survey import Needs
    from federation.connection import Federation, connect
    from federation.files import Files
    from federation.runs.joined import JoinedFederation, join
    from federation.sums.results import Aggregate
    from federation.tables import Table
else:
    # These bring in numpy and cryptography, which `fedbus --help` and a worker that needs one module can do without.
    _HOMES = {
        "Federation": "connection",
        "FederationBase": "base",
        "connect": "connection",
        "Table": "tables",
        "Files": "files",
        "Aggregate": "sums.results",
        "AsyncFederation": "asynchronous",
        "connect_async": "asynchronous",
        "join_async": "asynchronous",
        "join": "runs.joined",
        "JoinedFederation": "runs.joined",
        "Needs": "codec.survey",
        "needs": "codec.needs",
    }

    def __getattr__(name):
        if name == "testing":
            return import_module("federation.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'federation' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"federation.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Aggregate",
    "AsyncFederation",
    "BrokerError",
    "ConfigError",
    "CorruptDataError",
    "DuplicateTransferError",
    "Federation",
    "FederationBase",
    "FederationError",
    "Files",
    "JoinedFederation",
    "LimitError",
    "Needs",
    "Party",
    "PeerAbortedError",
    "PeerLostError",
    "PolicyError",
    "Progress",
    "Stats",
    "Table",
    "TransferTimeoutError",
    "UnsafePayloadError",
    "connect",
    "connect_async",
    "join",
    "join_async",
    "needs",
]
