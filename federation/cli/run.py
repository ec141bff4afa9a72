"""`fedbus run`"""

import os
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import yaml

from federation.cli.failures import Failure
from federation.cli.launching import Launch, run_together
from federation.cli.options import load_party_file
from federation.cli.text import say
from federation.config import Config
from federation.config.sources import BASE, literal, read_file
from federation.config.templates import file_stem
from federation.errors import FederationError
from federation.party import Party
from federation.runtime.cleanup import remove_remains
from federation.runtime.status import read_status


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--session", metavar="NAME", help="Use exactly this session, as to resume a job. By default, a new one.")
def run(folder: Path, command: tuple[str, ...], session: str | None) -> None:
    """Run COMMAND once for each party file in DIR, and stop them all when one fails.

    Each gets its party file in FEDBUS_CONFIG, which `federation.connect()` reads.

    Example: fedbus run job -- python train.py
    """
    configs = _party_files(folder, session)
    is_fresh = session is None
    if session is None:
        # The time is for people, who will look for this run's audit log.
        session = f"{next(iter(configs.values())).session}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(4)}"
    say(f"Session {session}", err=True)
    with tempfile.TemporaryDirectory(prefix="fedbus-run-") as scratch:
        launches: list[Launch] = []
        for file, config in configs.items():
            derived = Path(scratch, f"{len(launches)}-{file_stem(config.party)}.yaml")
            derived.write_text(yaml.safe_dump({BASE: literal(str(file.absolute())), "session": literal(session)}))
            launches.append(Launch(str(config.party), command, {**os.environ, "FEDBUS_CONFIG": str(derived)}))
        run_together(launches)
    if is_fresh:
        _tidy([replace(config, session=session) for config in configs.values()])


def _tidy(configs: list[Config]) -> None:
    """Nobody will join a made-up session again, so each run would otherwise leave its topics and staging for good."""
    try:
        for config in configs:
            if read_status(config).has_state:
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
