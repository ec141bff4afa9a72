"""What a connection tells of its work."""

from collections.abc import Callable
from dataclasses import dataclass

from federation.party import Party


@dataclass(frozen=True)
class Progress:
    """How far one transfer has come, in bytes before compression. `total` is None while it is unknown."""

    peer: Party
    name: str
    tag: str
    done: int
    total: int | None


ProgressCallback = Callable[[Progress], object]


@dataclass(kw_only=True)
class Stats:
    """What has passed between this connection and one peer. Bytes are counted as they are on the broker."""

    bytes_sent: int = 0
    bytes_received: int = 0
    slices_sent: int = 0
    slices_received: int = 0
    duplicates: int = 0
    resends: int = 0
    seconds_waited: float = 0.0
    bytes_saved: int = 0
    """How many more would have been sent without references, differences and compression."""
    bytes_shared: int = 0
    """Those of `bytes_sent` that were not uploaded for this peer, since the broker copied them from another's."""
