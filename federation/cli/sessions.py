"""`fedbus sessions`"""

import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec
from rich.cells import cell_len, set_cell_size

from federation.audit.runs import run_name
from federation.cli.inventory import Session, list_sessions
from federation.cli.options import json_option, load_for_any_session, party_file_argument
from federation.cli.text import duration, say, say_json, size
from federation.config import Config

_RECENT_LOGS, _RECENT_RUNS = 10, 3

_Row = tuple[str, str, str, str, str]


@click.command()
@party_file_argument
@click.option("--all", "shows_all", is_flag=True, help="Also the older ones of which only audit records are left.")
@json_option
def sessions(party_file: Path, shows_all: bool, as_json: bool) -> None:
    """List a party's sessions and runs, with how long ago each was active and what its staging takes.

    `fedbus clean` takes any session or run as it is listed. A session whose name is unknown, or cannot be typed, is
    listed by its folder's name.

    \b
    running     A process is connected.
    unfinished  A run that the same command would go on with.
    stopped     Its process ended, and left no sign of having closed.
    closed      Its process closed the connection.
    damaged     Its staging cannot be read; `fedbus status` says why.
    finished, given up, log only
                Only audit records are left, and perhaps topics on the broker.

    Example: fedbus sessions job/guest-9999.yaml
    """
    config = load_for_any_session(party_file, broker=None)  # So that looking needs no password.
    found = list_sessions(config)
    if as_json:
        total = sum(each.size for each in found)
        facts = {"party": str(config.party), "sessions": list(map(_facts, found)), "bytes_on_disk": total}
        return say_json(msgspec.to_builtins(facts))
    for line in _describe(config, found, shows_all):
        say(line)


def _facts(session: Session) -> dict[str, object]:
    runs = session.earlier_runs | ({session.run: (session.state, session.active_at)} if session.run else {})
    return {
        "session": session.name,
        "handle": session.handle,
        "state": session.state,
        "active_at": session.active_at,
        "bytes_on_disk": session.size,
        "folder": str(session.folder) if session.is_staged else None,
        "audit_log": str(session.log) if session.log.exists() else None,
        "runs": [{"id": run, "state": state, "active_at": at} for run, (state, at) in runs.items()],
    }


def _describe(config: Config, found: list[Session], shows_all: bool) -> Iterator[str]:
    if not found:
        yield f"{config.party} has no sessions in {config.state_dir}."
        return
    staged, logged = [each for each in found if each.is_staged], [each for each in found if not each.is_staged]
    shown, most = (logged + staged, None) if shows_all else (logged[-_RECENT_LOGS:] + staged, _RECENT_RUNS)
    rows = [("SESSION", "RUN", "STATE", "AGE", "SIZE"), *(row for each in shown for row in _rows(each, most))]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join([*map(set_cell_size, row[:-1], widths), row[-1].rjust(widths[-1])])
    if len(shown) < len(found) or any(most and len(each.earlier_runs) > most for each in shown):
        yield "--all also lists the older ones, of which only audit records are left."
    total, others = sum(each.size for each in staged), [each for each in staged if each.name != config.session]
    part = f", of which the other sessions ({len(others):,}) take {size(sum(each.size for each in others))}"
    yield f"Staging takes {size(total)}{part * (0 < len(others) < len(staged))}."
    yield "`fedbus clean PARTY_FILE NAME...` removes sessions or runs, and keeps their audit logs."


def _rows(session: Session, most: int | None) -> Iterator[_Row]:
    def row(run: str | None, state: str, active_at: datetime, taken: int) -> _Row:
        age = duration((datetime.now(UTC) - active_at).total_seconds())
        return shlex.quote(session.handle), run_name(run) if run else "", state, age, size(taken)

    for run, (state, active_at) in list(session.earlier_runs.items())[-(most or 0) :]:
        yield row(run, state, active_at, 0)
    if session.is_staged or not session.earlier_runs:
        yield row(session.run, session.state, session.active_at, session.size)
