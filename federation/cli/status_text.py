"""A job's status in words, for `status`, its live view and `clean`."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

import federation.sums.messages  # noqa: F401  It registers the captions of a sum's transfers.
from federation.audit.runs import run_name
from federation.captions import Caption, caption
from federation.cli.text import size
from federation.config import Config
from federation.runtime.posting import PeerStatus, Waiting
from federation.runtime.status import JobStatus, RunStatus, Transfer

_LISTED = 20


def describe_party(config: Config, found: JobStatus) -> Iterator[str]:
    state = "is running" if found.is_running else "is not running" if found.has_state else "has nothing staged"
    yield f"{config.party} {'does not respond' if found.is_responding is False else state} in session {config.session}."
    if found.is_responding is False:
        yield "Its process exists, but is frozen, overloaded, still connecting, or out of disk space."
    if found.broker_fault:
        yield f"The broker is away: {found.broker_fault}"


def describe_status(found: JobStatus, now: datetime) -> Iterator[str]:
    yield from describe_run(found)
    yield from _section("Peers", (describe_peer(peer, now) for peer in found.peers), most=len(found.peers))
    yield from _section("Waiting for", (describe_wait(wait, now) for wait in found.waits))
    yield from describe_transfers(found)
    oldest = f", the oldest for {_since(found.kept_since, now)}" if found.kept_since else ""
    yield from _section(f"Kept for resuming{oldest}", (_describe_transfer(each, "from") for each in found.kept))
    if found.has_state:
        yield f"This session's staging takes {size(found.bytes_on_disk)}."
    if found.other_sessions:
        others = f"This party's other sessions ({found.other_sessions:,}) take {size(found.bytes_of_other_sessions)}"
        yield f"{others}. `fedbus sessions` lists them."


def describe_run(found: JobStatus) -> Iterator[str]:
    if (run := found.run) is None:
        if found.is_waiting_for_run:
            yield "It is waiting to enter a run."
        if found.last_finished_run:
            yield f"The last run that it finished is {run_name(found.last_finished_run)}."
        return
    name = f"{run_name(run.id)}, led by {run.leader}"
    yield f"It is in run {name}." if found.is_running else f"Run {name}, is unfinished."
    yield f"It has {describe_checkpoint(run)}."
    if not found.is_running:
        yield "To go on, start the same command again. To start over, start the leader with FEDBUS_FRESH=1."


def describe_checkpoint(run: RunStatus) -> str:
    if run.saved_at is None:
        return "no checkpoint yet"
    when = f"{run.saved_at:%Y-%m-%d %H:%M:%S} UTC, {_since(run.saved_at, datetime.now(UTC))} ago"
    return f"a checkpoint of {size(run.checkpoint_bytes or 0)}, saved at {when}"


def describe_transfers(found: JobStatus) -> Iterator[str]:
    yield from _section("Sent, not yet acknowledged", (_describe_transfer(each, "to") for each in found.sending))
    yield from _section("Partly received", (_describe_transfer(each, "from") for each in found.receiving))
    yield from _section("Received, not yet fetched", (_describe_transfer(each, "from") for each in found.unfetched))


def describe_peer(peer: PeerStatus, now: datetime) -> str:
    heard = f", last heard {_since(peer.heard_at, now)} ago" if peer.heard_at else ""
    wanted = f"; it waits for {', '.join(peer.waits_for)} from us" if peer.waits_for else ""
    return f"{peer.party}: {peer.state}{heard}" + (f" ({peer.note})" if peer.note else "") + wanted


def describe_wait(wait: Waiting, now: datetime, most_peers: int | None = None) -> str:
    facts = [wait.what if wait.name is None else f"{wait.what}: {Caption(wait.name, wait.tag)}"]
    if named := wait.peers[:most_peers]:
        more = len(wait.peers) - len(named)
        facts.append(f"from {', '.join(named)}" + f" and {more:,} more" * bool(more))
    return ", ".join([*facts, f"for {_since(wait.since, now)}"])


def describe_value(name: str | None, tag: str | None) -> str:
    return "a value whose header has yet to come" if name is None else str(caption(name, tag))


def _describe_transfer(transfer: Transfer, direction: str) -> str:
    of_total = f" of {size(transfer.total)}" if transfer.total and transfer.total != transfer.bytes else ""
    what = describe_value(transfer.name, transfer.tag)
    return f"{what}, {direction} {transfer.peer}: {size(transfer.bytes)}{of_total}"


def _section(title: str, items: Iterable[str], most: int = _LISTED) -> Iterator[str]:
    if lines := list(items):
        yield f"{title}:"
        yield from (f"  {line}" for line in lines[:most])
    if len(lines) > most:
        yield f"  and {len(lines) - most:,} more, which `fedbus status --json` lists"


def _since(moment: datetime, now: datetime) -> timedelta:
    return timedelta(seconds=max(0, int((now - moment).total_seconds())))
