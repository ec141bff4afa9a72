"""A history, added up by party and by pair of parties."""

from collections import Counter
from dataclasses import dataclass, field

from federation.audit.report.history import History
from federation.audit.report.incidents import RECOVERIES
from federation.audit.report.sums import Sum
from federation.audit.report.transfers import superseded_attempts


@dataclass
class Link:
    sender: str
    receiver: str
    transfers: int = 0
    """The values that arrived. A sum's messages count only towards the bytes."""
    bytes: int = 0
    """Of what arrived, as it was encoded."""
    uploaded: int | None = None
    """What the sender handed to the broker, also of what it withdrew. None if its log does not say."""
    resent: int = 0
    superseded: int = 0
    unconfirmed: int = 0
    """The other values that were sent, and that no log at hand shows to have arrived."""


@dataclass
class Waiting:
    party: str
    peer: str
    fetches: int = 0
    seconds: float = 0
    alone_seconds: float = 0


@dataclass
class Standing:
    party: str
    behind_seconds: float = 0
    counted: int = 0
    left_out: int = 0
    """Of sums, and by calls that went on without its value."""
    skipped: int = 0
    """Values for it that were superseded."""
    restarts: int = 0
    failures: list[str] = field(default_factory=list)
    """The kinds that it has logged."""


@dataclass(frozen=True)
class Summary:
    session: str
    seconds: float
    links: list[Link]
    """The busiest first."""
    waiting: list[Waiting]
    """The longest first."""
    incidents: dict[str, int]
    parties: list[Standing]
    """Those that failed first, then those that were left out, and then the slowest."""
    sums: list[Sum]


def summarise(history: History) -> Summary:
    incidents: Counter[str] = Counter()
    for incident in history.incidents:
        incidents[incident.kind] += incident.count
    links = _links(history)
    totals = links, _waiting(history), dict(incidents), _standings(history, links), history.sums
    return Summary(history.logs[0].session, history.seconds, *totals)


def _links(history: History) -> list[Link]:
    links: dict[tuple[str, str], Link] = {}

    def link_of(sender: str, receiver: str) -> Link:
        return links.get((sender, receiver)) or links.setdefault((sender, receiver), Link(sender, receiver))

    superseded = superseded_attempts(history.logs, history.transfers)
    for sender, receiver, _ in sorted(superseded):
        link_of(sender, receiver).superseded += 1
    for transfer in history.transfers:
        link = link_of(transfer.statement.sender, transfer.statement.receiver)
        link.bytes += transfer.statement.bytes * transfer.is_delivered
        link.resent += transfer.resent
        if not (transfer.is_of_sum or transfer.key in superseded):
            link.transfers += transfer.is_delivered
            link.unconfirmed += not transfer.is_delivered
    for log in history.logs:
        for entry in log.entries:
            if entry.uploaded is not None:
                link = link_of(log.party, entry.peer or "")
                link.uploaded = (link.uploaded or 0) + entry.uploaded
    return sorted(links.values(), key=lambda link: -link.bytes)


def _waiting(history: History) -> list[Waiting]:
    pairs: dict[tuple[str, str], Waiting] = {}
    for wait in history.waits:
        pair = pairs.setdefault((wait.party, wait.peer), Waiting(wait.party, wait.peer))
        pair.fetches += 1
        pair.seconds += wait.span.seconds
        pair.alone_seconds += wait.alone_seconds
    return sorted(pairs.values(), key=lambda pair: -pair.seconds)


def _standings(history: History, links: list[Link]) -> list[Standing]:
    standings: dict[str, Standing] = {}

    def standing_of(party: str) -> Standing:
        return standings.get(party) or standings.setdefault(party, Standing(party))

    for party in *(log.party for log in history.logs), *history.absent, *(link.sender for link in links):
        standing_of(party)
    for link in links:
        standing_of(link.receiver).skipped += link.superseded
    for wait in history.waits:
        standing_of(wait.peer).behind_seconds += wait.behind_seconds
    for party in (party for each in history.sums for party in each.counted):
        standing_of(party).counted += 1
    told_by_site = {(part.party, *part.key) for part in history.parts if not part.is_receivers}
    for each in history.incidents:
        own = standing_of(each.party)
        if each.kind == "left out":
            is_own = (each.party, each.peer, each.name, each.tag) in told_by_site
            (own if is_own else standing_of(each.peer)).left_out += 1
        own.restarts += each.kind == "restart"
        is_anothers = each.kind == "abort" and each.peer
        if not (each.kind in RECOVERIES or each.kind in own.failures or is_anothers):
            own.failures.append(each.kind)
    return sorted(
        standings.values(), key=lambda each: (not each.failures, -each.left_out, -each.behind_seconds, each.party)
    )
