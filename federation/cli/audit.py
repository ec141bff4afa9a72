"""`fedbus audit`"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import msgspec

import federation.sums.messages  # noqa: F401  It registers the captions of a sum's transfers.
from federation.audit.entries import Entry
from federation.audit.log import log_path
from federation.audit.matching import find_matches, with_columns_of
from federation.audit.reconciliation import Verdict, compare, verdicts
from federation.audit.report import read_history, render_page, summarise
from federation.audit.runs import OUTSIDE, choose_run, describe_choice, list_runs, only_run, run_ids, runs_in
from federation.audit.signers import TrustedKeys
from federation.audit.verification import VerifiedLog, unchecked_entries
from federation.audit.verification import verify as verify_log
from federation.cli import raw
from federation.cli.audit_text import (
    Narrator,
    describe_discrepancy,
    describe_forgone,
    describe_match,
    describe_run,
    describe_verdict,
)
from federation.cli.failures import Failure
from federation.cli.options import json_option, load_party_file, session_option
from federation.cli.text import say, say_json
from federation.config.schema import load_public_keys
from federation.errors import CorruptDataError
from federation.files import Files
from federation.tables import Table
from federation.wire.frames import as_reason

_NOT_CLOSED = 3
_KEY_CAVEATS = {
    "none": "The session had no keys, so the chain shows accidents, and not a deliberate rewrite.",
    "own": "The keys are the log's own. Give --keys to check that they are the parties'.",
    "partly": "Earlier records are signed with keys that the party file does not have, as public_key or former_keys.",
}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_json_lines_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
_keys_option = click.option("--keys", type=_FILE, help="A file with `parties`, whose keys a bare log must have.")
_run_option = click.option(
    "--run", metavar="ID", help="Only this run: the start of its id, `last`, or `none` for what is outside runs."
)


@click.group()
def audit() -> None:
    """Read and check audit logs. A FILE is a party file, or a bare log."""


@audit.command()
@click.argument("file", type=_FILE)
@session_option
@_run_option
@_json_lines_option
def show(file: Path, session: str | None, run: str | None, as_json: bool) -> None:
    """Print a log's records, without checking them.

    Example: fedbus audit show guest.yaml
    """
    log, narrator = VerifiedLog(_locate(file, session, None)[0]), Narrator()
    if run is not None:
        run = choose_run([each.id for each in runs_in(_readable_entries(log))], run)
    for entry in unchecked_entries(log):
        if run in (None, entry.run or OUTSIDE):
            _print(entry, as_json, narrator.describe)
    if log.is_torn:
        click.echo("The log ends in half a record.", err=True)


@audit.command()
@click.argument("file", type=_FILE)
@session_option
@_keys_option
@json_option
def verify(file: Path, session: str | None, keys: Path | None, as_json: bool) -> None:
    """Check that no record was changed, removed or reordered, and list the runs.

    Exits with 1 if one was, and with 3 if the log is intact but does not end in a close.

    Example: fedbus audit verify guest.yaml
    """
    path, trusted_keys = _locate(file, session, keys)
    try:
        log = verify_log(path, trusted_keys)
    except CorruptDataError as error:
        if as_json:
            say_json({"log": str(path), "is_intact": False, "error": str(error)})
        raise
    whose_keys, doubtful = _whose_keys(log, trusted_keys), log.signers.doubtful(trusted_keys) if trusted_keys else []
    runs = [run for run in runs_in(log.entries) if run.id != OUTSIDE]
    if as_json:
        facts = {"log": str(path), "is_intact": True, "session": log.session, "party": log.party, "keys": whose_keys}
        facts |= {"records": len(log.entries), "signed_records": log.signed_records, "is_closed": log.is_closed}
        say_json(facts | ({"runs": msgspec.to_builtins(runs)} if runs else {}))
    else:
        say(f"{path}: {len(log.entries)} records are intact, and {log.signed_records} are under a signature.")
        if whose_keys in _KEY_CAVEATS:
            say(
                _KEY_CAVEATS[whose_keys] + (f" They are said to be those of {', '.join(doubtful)}." if doubtful else "")
            )
        for run in runs:
            say(describe_run(run))
        if not log.is_closed:
            say("The log does not end in a close: the party is running or was killed, or the end was removed.")
    if not log.is_closed:
        sys.exit(_NOT_CLOSED)


@audit.command()
@click.argument("files", type=_FILE, nargs=-1, required=True)
@session_option
@_run_option
@_keys_option
@_json_lines_option
def reconcile(files: list[Path], session: str | None, run: str | None, keys: Path | None, as_json: bool) -> None:
    """Verify several parties' logs, and list what one shows and the other does not. Exits with 1 if any.

    A value that neither log shows to have arrived is only counted, if it was superseded, withdrawn or refused, or
    the job went on or ended without it.

    It says of each run whether the logs agree, and also exits with 1 if they share none.

    Example: fedbus audit reconcile guest.yaml host.tfrecord
    """
    logs = [verify_log(*_locate(file, session, keys)) for file in files]
    comparison = compare(logs)
    discrepancies = comparison.discrepancies
    found = list(verdicts(logs, discrepancies))
    has_runs = any(each.run != OUTSIDE for each in found)
    if run is not None:
        run = choose_run([each.run for each in found], run)
        found = [each for each in found if each.run == run]
        discrepancies = [each for each in discrepancies if each.transfer.run == run]
    for each in discrepancies:
        _print(each, as_json, describe_discrepancy)
    if count := sum(run in (None, each.run) for each in comparison.forgone):
        click.echo(describe_forgone(count), err=as_json)
    for verdict in found if has_runs else ():
        _print(verdict, as_json, describe_verdict)
    if has_runs and run is None:
        _note_strangers(found, as_json)
    if discrepancies:
        sys.exit(1)
    if not has_runs:
        click.echo("The logs agree.", err=as_json)
    elif run is None:
        click.echo(
            "The logs agree on all that they share." if any(each.absent for each in found) else "The logs agree.",
            err=as_json,
        )


@audit.command()
@click.argument("files", type=_FILE, nargs=-1, required=True)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True)
@session_option
@_run_option
@_keys_option
@json_option
def report(
    files: list[Path], out: Path, session: str | None, run: str | None, keys: Path | None, as_json: bool
) -> None:
    """Verify one or more parties' logs, and write a page of failures, slow parties, sums, timelines and links.

    The page lists all the runs, and shows one in detail, by default the last.

    Example: fedbus audit report guest.yaml host.tfrecord --out report.html
    """
    if out.suffix.lower() not in (".html", ".htm"):  # So that a slip cannot overwrite a log or a party file.
        raise click.BadParameter("the name must end in .html.", param_hint="--out")
    history = read_history([verify_log(*_locate(file, session, keys)) for file in files], run)
    summary = summarise(history)
    out.write_text(render_page(history, summary), "utf-8")
    if as_json:
        runs = {"run": history.run, "other_runs": history.other_runs, "runs": list(map(asdict, history.runs))}
        say_json(asdict(summary) | (runs if history.has_runs else {}))
        return
    say(f"Wrote {out}. Transfers: {sum(link.transfers for link in summary.links):,}.")
    if history.has_runs:
        say(f"It shows {describe_choice(history.run)}{', the last' * (run is None)}.")
    if history.other_runs:
        say(f"For another, give --run with one of: {list_runs(history.other_runs)}.")


@audit.command()
@click.argument("file", type=_FILE)
@click.argument("copy", type=click.Path(exists=True, path_type=Path))
@session_option
@_run_option
@_keys_option
@_json_lines_option
def match(file: Path, copy: Path, session: str | None, run: str | None, keys: Path | None, as_json: bool) -> None:
    """Verify a log, and list the transfers that carried the file or folder COPY. Exits with 1 if there is none.

    Example: fedbus audit match guest.yaml sales.csv
    """
    path, trusted_keys = _locate(file, session, keys)
    log = verify_log(path, trusted_keys)
    if run is not None:
        log = only_run(log, choose_run(run_ids([log]), run))
    with ExitStack() as stack:
        forms: dict[str, Callable[[], Any]] = {
            "its bytes and name": lambda: Files(copy),
            "a table": lambda: Table.read(copy),
        }
        if copy.is_file():
            forms["its bytes"] = lambda: raw.as_value(stack.enter_context(copy.open("rb")))
        matches = find_matches(log, copy, forms, trusted_keys)
    for each in matches:
        _print(each, as_json, describe_match)
    if alike := [number for number in with_columns_of(log, copy) if number not in {each.record for each in matches}]:
        click.echo(
            f"These records list a table with its columns, whatever the rows: {', '.join(map(str, alike))}.",
            err=as_json,
        )
    if not matches:
        raise Failure(f"no transfer in {'that run of ' * (run is not None)}{path} matches {copy}")
    if caveat := _KEY_CAVEATS.get(_whose_keys(log, trusted_keys)):
        click.echo(caveat, err=as_json)


def _readable_entries(log: VerifiedLog) -> Iterator[Entry]:
    with suppress(CorruptDataError):  # `show` names the damage once it has printed what comes before.
        yield from unchecked_entries(log)


def _note_strangers(found: list[Verdict], as_json: bool) -> None:
    """Logs that have nothing in common cannot differ, and the likely cause is a wrong file."""
    shared = [each for each in found if each.parties[1:]]
    if not shared:
        raise Failure("the logs share no run, so none confirms anything in another")
    met = {party for each in shared if each.run != OUTSIDE for party in each.parties}
    for party in sorted({*found[0].parties, *found[0].absent} - met):
        say(f"The log of {party} shares no run with the others.", err=as_json)


def _whose_keys(log: VerifiedLog, trusted: TrustedKeys | None) -> str:
    if not log.signers.listed:
        return "none"
    return "own" if not trusted else "partly" if log.signers.doubtful(trusted) else "agreed"


def _locate(file: Path, session: str | None, keys: Path | None) -> tuple[Path, TrustedKeys | None]:
    """The log, and the keys that it must have, if known."""
    with file.open("rb") as opened:
        head = opened.read(8)
    # A log starts with a 64-bit length, whose upper half is zero; no text file does.
    if file.suffix == ".tfrecord" or head[4:] == bytes(4):
        return file, load_public_keys(keys) if keys else None
    # The broker is left out, so that reading a log needs no password.
    config = load_party_file(file, session, broker=None)
    if not (path := log_path(config)).exists():  # As after `fedbus run`, which makes up a session.
        raise Failure(
            f"there is no audit log {path} of session {config.session!r}; --session takes another, as `fedbus "
            "sessions` lists them"
        )
    return path, load_public_keys(keys or file)


def _print(fact: Any, as_json: bool, describe: Callable[[Any], str]) -> None:
    click.echo(msgspec.json.encode(fact) if as_json else as_reason(describe(fact)))
