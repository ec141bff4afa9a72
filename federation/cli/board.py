"""The live view as lines of text that fit a terminal. What needs attention comes first, so it is the last to be cut."""

import sys
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from federation.cli.rates import Moving
from federation.cli.status_text import describe_peer, describe_value, describe_wait
from federation.cli.text import duration, printable, size
from federation.runtime.posting import PeerStatus, Waiting

_STATES = "aborted", "quiet", "unknown", "not seen", "left", "online"
_BAR_CELLS, _LEAST_LABEL_CELLS, _NAMED_PEERS = 20, 40, 3
_LARGE_BYTES = 1 << 20


class Board(NamedTuple):
    heading: list[str]
    peers: list[PeerStatus]
    waits: list[Waiting]
    transfers: list[Moving]
    more_transfers: int = 0


class _Section(NamedTuple):
    title: str
    entries: list[list[str]]
    """Each has one or two lines."""
    total: int

    def lines(self, shown: int) -> list[str]:
        more = [f"and {self.total - shown:,} more"] if 0 < shown < self.total else []
        return [self.title, *(f"  {line}" for entry in [*self.entries[:shown], more] for line in entry)]


def render(board: Board, now: datetime, width: int | None = None, height: int = sys.maxsize) -> list[str]:
    waited_for = {peer for wait in board.waits for peer in wait.peers}
    peers = sorted(board.peers, key=lambda peer: (_STATES.index(peer.state), peer.party not in waited_for))
    states = ", ".join(f"{count:,} {state}" for state, count in Counter(peer.state for peer in peers).items())
    waits = [[describe_wait(wait, now, _NAMED_PEERS)] for wait in board.waits]
    transfers = sorted(board.transfers, key=lambda each: (not each.bytes, (each.total or _LARGE_BYTES) < _LARGE_BYTES))
    count = len(transfers) + board.more_transfers
    sections = [
        _Section(f"Peers: {states}", [[describe_peer(peer, now)] for peer in peers], len(peers)),
        _Section(f"Waits: {len(waits):,}", waits, len(waits)),
        _Section(f"Transfers: {count:,}{_total_rates(transfers)}", _table(transfers, width and width - 2), count),
    ]
    lines = [*board.heading, *_shared_out([each for each in sections if each.total], height - len(board.heading))]
    return [_cut(printable(line), width) for line in lines[:height]]


def _shared_out(sections: list[_Section], height: int) -> list[str]:
    """The sections take turns to show one more entry, while there is room."""
    if len(whole := [line for each in sections for line in each.lines(len(each.entries))]) <= height:
        return whole
    shown = [0] * len(sections)
    for turn in range(1, height):
        for index, section in enumerate(sections):
            tried = [*shown[:index], min(turn, len(section.entries)), *shown[index + 1 :]]
            if sum(map(len, map(_Section.lines, sections, tried))) <= height:
                shown = tried
    return [line for lines in map(_Section.lines, sections, shown) for line in lines]


def _total_rates(transfers: list[Moving]) -> str:
    rates = Counter[str]()
    for each in transfers:
        rates["out" if each.is_outgoing else "in"] += int(each.bytes_per_second or 0)
    return "".join(f", {size(rate)}/s {way}" for way, rate in sorted(rates.items()) if rate)


def _table(transfers: list[Moving], width: int | None) -> list[list[str]]:
    """As the terminal narrows, the bars go first. Then each transfer takes two lines."""
    labels = [
        printable(f"{'to' if each.is_outgoing else 'from'} {each.peer}: {describe_value(each.name, each.tag)}")
        for each in transfers
    ]
    figures = list(map(_figures, transfers))
    if not (width and transfers):
        return [[f"{label}  {text}"] for label, text in zip(labels, figures, strict=True)]
    room, longest = width - 2 - max(50, *map(len, figures)), max(map(cell_len, labels))
    if room < min(longest, _LEAST_LABEL_CELLS):
        return [[label, f"  {text}"] for label, text in zip(labels, figures, strict=True)]
    cells, has_bars = min(room, longest), room - longest >= _BAR_CELLS + 3
    return [
        [f"{set_cell_size(_cut(label, cells), cells)}  {_bar(each) * has_bars}{text}"]
        for label, text, each in zip(labels, figures, transfers, strict=True)
    ]


def _figures(transfer: Moving) -> str:
    done, total = transfer.bytes, transfer.total
    facts = [f"{min(99, 100 * done // total)}% of {size(total)}" if total else f"{size(done)} so far"]
    if transfer.stalled_seconds is not None:
        facts.append(f"no progress for {duration(transfer.stalled_seconds)}")
    if transfer.bytes_per_second is not None:
        facts.append(f"{size(transfer.bytes_per_second)}/s")
    if transfer.seconds_left is not None:
        facts.append(f"{duration(max(1, transfer.seconds_left))} left")
    return ", ".join(facts)


def _bar(transfer: Moving) -> str:
    if not transfer.total:
        return " " * (_BAR_CELLS + 3)
    return f"[{'#' * (_BAR_CELLS * min(transfer.bytes, transfer.total) // transfer.total):-<{_BAR_CELLS}}] "


def _cut(line: str, width: int | None) -> str:
    return (
        line if width is None or cell_len(line) <= width else (set_cell_size(line, max(0, width - 3)) + "...")[:width]
    )
