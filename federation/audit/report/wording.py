"""Numbers and peers' names, as the page shows them."""

from collections.abc import Iterable
from datetime import UTC, datetime

_LONGEST_TEXT = 300


def visible(text: str) -> str:
    """Bounded, with control and direction characters spelt out, so that a name cannot disguise its neighbours."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:_LONGEST_TEXT])
    return shown + "…" * (len(text) > _LONGEST_TEXT)


def size(count: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.01 else 0}f} ms"
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def in_order(parties: Iterable[str]) -> list[str]:
    """With site:2 before site:10."""
    return sorted(parties, key=lambda party: (party.partition(":")[0], len(party), party))


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"
