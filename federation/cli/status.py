"""`fedbus status`"""

import shlex
import signal
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec

from federation.cli.failures import Failure
from federation.cli.options import (
    NO_SESSION,
    json_option,
    load_for_any_session,
    load_party_file,
    party_file_argument,
    session_option,
)
from federation.cli.status_text import describe_party, describe_status
from federation.cli.text import say, say_json
from federation.config import Config
from federation.runtime.observing import look_until_settled
from federation.runtime.sessions import running_sessions
from federation.runtime.status import JobStatus, add_report, add_sizes, read_status
from federation.staging.area import staging_folder


@click.command()
@party_file_argument
@session_option
@click.option("--watch", is_flag=True, help="Keep showing each peer and transfer, with its rate, until Ctrl-C.")
@json_option
def status(party_file: Path, session: str | None, watch: bool, as_json: bool) -> None:
    """Show a running job's run, peers, waits and transfers, or what a dead one left. It takes nothing from the job.

    The job is asked to ping its peers, and only one that answers is online. That takes a few seconds if one does not.

    --watch may start before the job, and follows it over restarts and into a session that `fedbus run` makes up. Into a
    pipe or a file, or with --json, it prints the view again when there is news.

    Example: fedbus status job/guest-9999.yaml
    """
    # Without the broker, so that looking needs no password.
    config = (
        load_for_any_session(party_file, broker=None)
        if session is None
        else load_party_file(party_file, session, broker=None)
    )
    if watch:
        return _watch(config, session is None, as_json)
    if config.session == NO_SESSION:
        raise Failure(f"{party_file} gives no session; name one with --session, which `fedbus sessions` lists")
    found = _ask(config)
    if as_json:
        return say_json({"party": str(config.party), "session": config.session, **msgspec.to_builtins(found)})
    for line in *describe_party(config, found), *describe_status(found, datetime.now(UTC)):
        say(line)
    for other in () if found.is_running else running_sessions(config):  # As under `fedbus run`.
        say(f"It is running in another session: give --session {shlex.quote(other)}.")


def _ask(config: Config) -> JobStatus:
    sight, found = look_until_settled(staging_folder(config)), read_status(config)
    if found.is_running:
        found.is_responding = sight.is_responding
        add_report(found, config, sight.report)
    add_sizes(found, config)
    return found


def _watch(config: Config, follows: bool, as_json: bool) -> None:
    from federation.cli.watching import watch

    try:
        watch(config, follows=follows, as_json=as_json)
    except KeyboardInterrupt as interrupt:  # That is how it ends, so it is no error.
        raise click.exceptions.Exit(128 + (*interrupt.args, signal.SIGINT)[0]) from None
