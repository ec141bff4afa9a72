"""`fedbus clean`"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from federation.audit.runs import run_name
from federation.cli.failures import Failure
from federation.cli.inventory import Session, advice, find, list_sessions
from federation.cli.options import (
    NO_SESSION,
    load_for_any_session,
    load_party_file,
    party_file_argument,
    session_option,
)
from federation.cli.status_text import describe_checkpoint, describe_transfers
from federation.cli.text import say, size
from federation.config import Config
from federation.errors import BrokerError, FederationError
from federation.runtime.cleanup import remove_expired, remove_remains, remove_staging
from federation.runtime.sessions import Stored
from federation.runtime.status import read_stored
from federation.staging.area import folders_of_all_sessions, is_held, staging_folder


# A session's name may begin with a dash, so only the list of sessions can tell it from a mistyped option.
@click.command(context_settings={"ignore_unknown_options": True})
@party_file_argument
@click.argument("names", metavar="[NAME]...", nargs=-1)
@session_option
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--local", is_flag=True, help="Remove only the staging, and do not contact the broker.")
@click.option("--expired", is_flag=True, help="Remove only the fetched values that are past staging.keep_for.")
@click.option("--all-sessions", is_flag=True, help="With --expired: from each session of this party.")
def clean(
    party_file: Path,
    names: tuple[str, ...],
    session: str | None,
    yes: bool,
    local: bool,
    expired: bool,
    all_sessions: bool,
) -> None:
    """Remove dead jobs' topics, links and staging, after saying what would be lost. Audit logs stay.

    Each NAME is a session or a run, as `fedbus sessions` lists it. Without one, it is the party file's session. If any
    is unknown or running, nothing is removed.

    Example: fedbus clean job/guest-9999.yaml
    """
    if all_sessions and (names or not expired):
        raise click.UsageError("--all-sessions needs --expired, and takes no NAME.")
    if names and session is not None:
        raise click.UsageError("Give either NAME or --session, which removes that whole session.")
    overrides = {"broker": None} if local or expired else {}
    if session is None:
        config = load_for_any_session(party_file, **overrides)
    else:
        config = load_party_file(party_file, session, **overrides)
    if all_sessions:
        return _remove_expired(config, folders_of_all_sessions(config))
    listed = list_sessions(config)
    if not names and config.session == NO_SESSION:
        raise Failure(f"nothing was removed, since {party_file} gives no session; name one from `fedbus sessions`")
    chosen = _choose(listed, names) if names else [Session(Stored(staging_folder(config), config.session))]
    if expired:
        return _remove_expired(config, [each.folder for each in chosen if each.is_staged])
    for each in chosen:
        if each.state == "running":
            raise Failure(
                f"nothing was removed, since {config.party} is running in session {_title(each)}; stop it first"
            )
    for each in chosen:
        if not (each.is_staged or each.log.exists()):
            say(f"{config.party} has nothing stored for session {_title(each)}; {advice(listed, each.handle)}.")
        for line in _describe_losses(config, each, local):
            say(line)
    if chosen and not (yes or _confirmed("Remove it?" if len(chosen) == 1 else f"Remove these {len(chosen):,}?")):
        raise Failure("nothing was removed; answer y, or give --yes")
    _remove(config, chosen, local)


def _choose(listed: Sequence[Session], names: Sequence[str]) -> list[Session]:
    """An earlier run must not take the state of a later one with it."""
    if unknown := {name for name in names if name.startswith("-")} - {each.handle for each in listed}:
        raise click.UsageError(f"No such option or session: {min(unknown)!r:.80}.")
    chosen = []
    for session, run in [find(listed, name) for name in names]:
        if run and run != session.run and session.is_staged:
            say(f"Nothing to remove of run {run_name(run)}: only its audit records are left, and they stay.")
        else:
            chosen.append(session)
    return list({each.folder: each for each in chosen}.values())


def _title(session: Session) -> str:
    return shlex.quote(session.handle)


def _describe_losses(config: Config, session: Session, local: bool) -> Iterator[str]:
    yield f"Cleaning {config.party} in session {_title(session)} loses:"
    if session.state == "damaged":
        yield "Whatever its staging holds, which cannot be read."
    elif session.is_staged:
        found = read_stored(session.folder, may_be_damaged=True)
        if run := found.run:
            yield f"The unfinished run {run_name(run.id)}, which has {describe_checkpoint(run)}."
            if run.leader == str(config.party):
                yield "The other parties' part in it too, since this party leads it and would start over."
        yield from describe_transfers(found)
        yield "The record of what was sent and fetched, which resuming the job needs."
    if session.name and not local:
        yield f"Whatever waits for {config.party} on the broker, or on its links to other brokers."
    elif not session.is_staged:
        yield "Nothing."


def _remove(config: Config, chosen: Sequence[Session], local: bool) -> None:
    """One that fails does not keep the others from going."""
    problems = []
    for session in chosen:
        own, taken = replace(config, session=session.name or session.handle), session.size
        try:
            remove_staging(own, session.folder) if local or not session.name else remove_remains(own)
        except FederationError as error:
            hint = " (--local removes the staging alone)" * (isinstance(error, BrokerError) and session.is_staged)
            problems.append(f"session {_title(session)} was left: {error}{hint}")
            continue
        staging = f"removed {size(taken)} of staging" if session.is_staged else "there was nothing to remove here"
        say(f"Session {_title(session)}: {staging}.")
        for line in _describe_broker(own, session, local):
            say(f"  {line}")
        if session.log.exists():
            say(f"  The audit log stays: {session.log}")
    if problems:
        raise Failure("; ".join(problems))


def _describe_broker(config: Config, session: Session, local: bool) -> Iterator[str]:
    if local or not session.name:
        why = "as asked" if local else "since the session's name is unknown"
        yield f"The broker was left alone, {why}. Any topics there are named fedbus-{session.folder.name}-*."
        return
    broker, has_links = config.broker, config.broker.mode == "replication"
    topics = "Removed any topics" if broker.manage_queues else "Emptied the queues"
    yield f"{topics}{' and links' * (has_links and broker.manage_links)} of {config.party} on {broker.address}."
    if has_links and not broker.manage_links:
        yield "The links stay, since broker.manage_links is false."
    yield "The other parties' topics stay, with what this one sent them, until each cleans its own."


def _remove_expired(config: Config, folders: Sequence[Path]) -> None:
    if (keep_for := config.staging.keep_for) is None:
        raise Failure("the party file has no staging.keep_for, so nothing expires")
    removed, problems = [], []
    for folder in folders:
        if is_held(folder):
            say(f"Skipped {folder}: its job is running, and removes its own.")
            continue
        try:
            removed += remove_expired(config, folder, keep_for)
        except FederationError as error:
            problems.append(str(error))
    say(f"Expired values removed: {len(removed):,}, which took {size(sum(row.extent for row in removed))}.")
    if problems:
        raise Failure("; ".join(problems))


def _confirmed(question: str) -> bool:
    with suppress(click.Abort):  # No terminal, or Ctrl-C.
        return click.confirm(question)
    click.echo()
    return False
