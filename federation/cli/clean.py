"""`fedbus clean`"""

from contextlib import suppress
from pathlib import Path

import click

from federation.cli.failures import Failure
from federation.cli.options import load_party_file, party_file_argument, session_option
from federation.cli.status import describe_transfers
from federation.cli.text import say
from federation.runtime.cleanup import remove_remains
from federation.runtime.status import read_status


@click.command()
@party_file_argument
@session_option
@click.option("--yes", is_flag=True, help="Do not ask.")
def clean(party_file: Path, session: str | None, yes: bool) -> None:
    """Remove a dead job's topics, links and staging, after saying what would be lost. The audit log stays.

    Example: fedbus clean job/guest-9999.yaml
    """
    config = load_party_file(party_file, session)
    found = read_status(config, may_be_damaged=True)
    if found.is_running:
        raise Failure(f"{config.party} is running in session {config.session!r}; stop it first")
    say(f"Cleaning {config.party} in session {config.session} loses:")
    for line in describe_transfers(found):
        say(line)
    if found.has_state:
        say("The record of what was sent and fetched, which resuming the job needs.")
    say(f"Whatever waits for {config.party} on the broker, or on its links to other brokers.")
    if not (yes or _confirmed()):
        raise Failure("nothing was removed; answer y, or give --yes")
    remove_remains(config)
    say("Removed. The audit log stays.")


def _confirmed() -> bool:
    with suppress(click.Abort):  # No terminal, or Ctrl-C.
        return click.confirm("Remove it?")
    click.echo()
    return False
