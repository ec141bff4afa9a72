"""`fedbus clean`"""

from contextlib import suppress
from pathlib import Path

import click

from federation.audit.runs import run_name
from federation.cli.failures import Failure
from federation.cli.options import load_party_file, party_file_argument, session_option
from federation.cli.status import describe_checkpoint, describe_transfers
from federation.cli.text import say, size
from federation.config import Config
from federation.errors import FederationError
from federation.runtime.cleanup import remove_expired, remove_remains
from federation.runtime.status import read_status
from federation.staging.area import folders_of_all_sessions, is_held, staging_folder


@click.command()
@party_file_argument
@session_option
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--expired", is_flag=True, help="Remove only the fetched values that are past staging.keep_for.")
@click.option("--all-sessions", is_flag=True, help="With --expired: from each session of this party.")
def clean(party_file: Path, session: str | None, yes: bool, expired: bool, all_sessions: bool) -> None:
    """Remove a dead job's topics, links and staging, after saying what would be lost. The audit log stays.

    Example: fedbus clean job/guest-9999.yaml
    """
    if expired:
        return _remove_expired(load_party_file(party_file, session, broker=None), all_sessions)
    if all_sessions:
        raise click.UsageError("--all-sessions needs --expired.")
    config = load_party_file(party_file, session)
    found = read_status(config, may_be_damaged=True)
    if found.is_running:
        raise Failure(f"{config.party} is running in session {config.session!r}; stop it first")
    say(f"Cleaning {config.party} in session {config.session} loses:")
    if run := found.run:
        say(f"The unfinished run {run_name(run.id)}, which has {describe_checkpoint(run)}.")
        if run.leader == str(config.party):
            say("The other parties' part in it too, since this party leads it and would start over.")
    for line in describe_transfers(found):
        say(line)
    if found.has_state:
        say("The record of what was sent and fetched, which resuming the job needs.")
    say(f"Whatever waits for {config.party} on the broker, or on its links to other brokers.")
    if not (yes or _confirmed()):
        raise Failure("nothing was removed; answer y, or give --yes")
    remove_remains(config)
    say("Removed. The audit log stays.")


def _remove_expired(config: Config, all_sessions: bool) -> None:
    if (keep_for := config.staging.keep_for) is None:
        raise Failure("the party file has no staging.keep_for, so nothing expires")
    removed, problems = [], []
    for folder in folders_of_all_sessions(config):
        if not (all_sessions or folder == staging_folder(config)):
            continue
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


def _confirmed() -> bool:
    with suppress(click.Abort):  # No terminal, or Ctrl-C.
        return click.confirm("Remove it?")
    click.echo()
    return False
