"""`fedbus status`"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import msgspec

from federation.audit.runs import run_name
from federation.cli.options import json_option, load_party_file, party_file_argument, session_option
from federation.cli.text import say, say_json, size
from federation.runtime.status import JobStatus, PeerStatus, RunStatus, Transfer, Waiting, read_status

_LISTED = 20


@click.command()
@party_file_argument
@session_option
@json_option
def status(party_file: Path, session: str | None, as_json: bool) -> None:
    """Show a running job's run, peers, waits and transfers, or what a dead one left. It takes nothing from the job.

    For a job under `fedbus run`, give the session that it printed.

    Example: fedbus status job/guest-9999.yaml
    """
    config = load_party_file(party_file, session, broker=None)  # So that looking needs no password.
    found = read_status(config)
    if as_json:
        say_json({"party": str(config.party), "session": config.session, **msgspec.to_builtins(found)})
        return
    state = "is running" if found.is_running else "is not running" if found.has_state else "has nothing staged"
    say(f"{config.party} {state} in session {config.session}.")
    if found.broker_fault:
        say(f"The broker is away: {found.broker_fault}")
    for line in [
        *_describe_run(found),
        *_section("Peers", map(_describe_peer, found.peers), most=len(found.peers)),
        *_section("Waiting for", map(_describe_wait, found.waits)),
        *describe_transfers(found),
        *_describe_holdings(found),
    ]:
        say(line)


def _describe_run(found: JobStatus) -> Iterator[str]:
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
    when = f"{run.saved_at:%Y-%m-%d %H:%M:%S} UTC, {_since(run.saved_at)} ago"
    return f"a checkpoint of {size(run.checkpoint_bytes or 0)}, saved at {when}"


def describe_transfers(found: JobStatus) -> Iterator[str]:
    yield from _section("Sent, not yet acknowledged", (_describe_transfer(each, "to") for each in found.sending))
    yield from _section("Partly received", (_describe_transfer(each, "from") for each in found.receiving))
    yield from _section("Received, not yet fetched", (_describe_transfer(each, "from") for each in found.unfetched))


def _describe_holdings(found: JobStatus) -> Iterator[str]:
    oldest = f", the oldest for {_since(found.kept_since)}" if found.kept_since else ""
    yield from _section(f"Kept for resuming{oldest}", (_describe_transfer(each, "from") for each in found.kept))
    if found.has_state:
        yield f"This session's staging takes {size(found.bytes_on_disk)}."
    if found.other_sessions:
        yield f"This party's other sessions ({found.other_sessions:,}) take {size(found.bytes_of_other_sessions)}."


def _section(title: str, items: Iterable[str], most: int = _LISTED) -> Iterator[str]:
    if lines := list(items):
        yield f"{title}:"
        yield from (f"  {line}" for line in lines[:most])
    if len(lines) > most:
        yield f"  and {len(lines) - most:,} more, which `fedbus status --json` lists"


def _describe_peer(peer: PeerStatus) -> str:
    heard = f", last heard {_since(peer.heard_at)} ago" if peer.heard_at else ""
    return f"{peer.party}: {peer.state}{heard}" + (f" ({peer.note})" if peer.note else "")


def _describe_wait(wait: Waiting) -> str:
    facts = [wait.what if wait.name is None else f"{wait.what}: {_describe_value(wait.name, wait.tag)}"]
    if wait.peers:
        facts.append(f"from {', '.join(wait.peers)}")
    return ", ".join([*facts, f"for {_since(wait.since)}"])


def _describe_transfer(transfer: Transfer, direction: str) -> str:
    of_total = f" of {size(transfer.total)}" if transfer.total and transfer.total != transfer.bytes else ""
    what = (
        "a value whose header has yet to come"
        if transfer.name is None
        else _describe_value(transfer.name, transfer.tag)
    )
    return f"{what}, {direction} {transfer.peer}: {size(transfer.bytes)}{of_total}"


def _describe_value(name: str, tag: str | None) -> str:
    return f"{name!r:.80}, tag {tag!r:.80}"


def _since(moment: datetime) -> timedelta:
    return timedelta(seconds=max(0, int((datetime.now(UTC) - moment).total_seconds())))
