"""`fedbus run`"""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
import yaml

from federation.audit.runs import run_name
from federation.cli.failures import Failure
from federation.cli.launching import Launch, run_together
from federation.cli.options import load_party_file
from federation.cli.resuming import Sessions, run_to_go_on_with
from federation.cli.text import say
from federation.config import Config
from federation.config.sources import BASE, literal, read_file
from federation.config.templates import file_stem
from federation.errors import FederationError
from federation.party import Party
from federation.protocol.rows import Run
from federation.runs.entering import INTENT_VARIABLE
from federation.runtime.cleanup import remove_remains
from federation.runtime.status import read_status


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--session", metavar="NAME", help="Use exactly this session, and remove nothing afterwards.")
@click.option("--fresh", is_flag=True, envvar="FEDBUS_FRESH", help="Start over, giving up an unfinished run.")
def run(folder: Path, command: tuple[str, ...], session: str | None, fresh: bool) -> None:
    """Run COMMAND once for each party file in DIR, and stop them all when one fails.

    Each gets its party file in FEDBUS_CONFIG, which `federation.join()` and `connect()` read. The session is a new
    one, unless the same DIR and COMMAND have left a run unfinished.

    Example: fedbus run job -- python train.py
    """
    configs, is_made_up = _party_files(folder, session), session is None
    with ExitStack() as held:
        if session is None:
            sessions = Sessions(list(configs.values()), folder, command)
            session = sessions.take_unfinished(held) or sessions.make_up()
        say(f"Session {session}", err=True)
        configs = {file: replace(config, session=session) for file, config in configs.items()}
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="fedbus-run-")))
        launches = []
        for number, (file, config) in enumerate(configs.items()):
            derived = scratch / f"{number}-{file_stem(config.party)}.yaml"
            derived.write_text(yaml.safe_dump({BASE: literal(str(file.absolute())), "session": literal(session)}))
            launches.append(Launch(str(config.party), command, {**os.environ, "FEDBUS_CONFIG": str(derived)}))
        unfinished, finished = run_to_go_on_with(list(configs.values()))
        if unfinished and not fresh:
            resumption = _Resumption(unfinished, finished, launches, scratch / "intent")
            run_together(resumption.first(), resumption.latecomers)
        else:
            if unfinished:
                say(f"Starting over, and giving up the unfinished run {run_name(unfinished.id)}.", err=True)
            run_together([_with(each, FEDBUS_FRESH="1") for each in launches] if fresh else launches)
        if is_made_up:
            _tidy(list(configs.values()))


class _Resumption:
    """The program may yet ask to start over. Only its `join` shows what becomes of the run, and who is needed."""

    def __init__(self, run: Run, finished: set[str], launches: list[Launch], intent: Path) -> None:
        self._run, self._intent, self._is_decided = run, intent, False
        self._started = [each for each in launches if each.party not in finished]
        self._left_out = [each for each in launches if each.party in finished]

    def first(self) -> list[Launch]:
        """The leader decides. If it has finished, the first to call `join` speaks for it."""
        has_leader = any(each.party == self._run.leader for each in self._started)
        telling = {INTENT_VARIABLE: str(self._intent)}
        return [
            each if has_leader and each.party != self._run.leader else _with(each, **telling) for each in self._started
        ]

    def latecomers(self) -> list[Launch]:
        if self._is_decided or not (self._intent.exists() and (intent := self._intent.read_text())):
            return []
        self._is_decided, name = True, run_name(self._run.id)
        if intent == "1":
            say(f"Starting over as the program asks, and giving up the unfinished run {name}.", err=True)
            return [_with(each, FEDBUS_FRESH="1") for each in self._left_out]
        say(f"Going on with the unfinished run {name}. To start over, give --fresh.", err=True)
        if self._left_out:
            say(
                f"Not started, having finished it: {', '.join(sorted(each.party for each in self._left_out))}.",
                err=True,
            )
        return []


def _with(launch: Launch, **variables: str) -> Launch:
    return launch._replace(environment={**launch.environment, **variables})


def _tidy(configs: list[Config]) -> None:
    """Nobody will use a made-up session again, so each would otherwise leave its topics and staging for good."""
    try:
        found = [(config, read_status(config)) for config in configs]
        # A finished run leaves topics but no state, and only a log tells of it.
        may_have_joined = any(status.last_finished_run or not config.audit for config, status in found)
        for config, status in found:
            if status.has_state or may_have_joined:
                remove_remains(config)
    except FederationError as error:
        say(f"Warning: the run succeeded, but needs `fedbus clean`: {error}", err=True)


def _party_files(folder: Path, session: str | None) -> dict[Path, Config]:
    """The files that name a `party`. Others, such as the shared one, are passed over."""
    candidates = sorted(file for file in folder.iterdir() if file.suffix in (".yaml", ".yml") and file.name[0] != ".")
    configs = {file: load_party_file(file, session) for file in candidates if "party" in read_file(file).value}
    if not configs:
        raise Failure(f"{folder} holds no party file; `fedbus init` writes them")
    files: dict[Party, Path] = {}
    for file, config in configs.items():
        if (other := files.setdefault(config.party, file)) != file:
            raise Failure(f"{other} and {file} are both for {config.party}; move one away")
    for file, config in configs.items():
        if missing := [str(party) for party in config.everyone if party not in files]:
            raise Failure(f"{folder} holds no party file for {', '.join(missing)}, listed by {file.name}")
    return configs
