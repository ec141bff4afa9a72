"""`fedbus demo`"""

import os
import secrets
import sys
import tempfile
from pathlib import Path

import click
import yaml

from federation.cli.launching import Launch, run_together
from federation.config.key_file import create_key_file
from federation.config.sources import BASE
from federation.config.templates import SHARED_FILE, file_stem, shared_file_text
from federation.connection import connect
from federation.demo.roles import PARTIES, play
from federation.party import as_party

_INTRODUCTION = """\
An arbiter and two data holders, each a process of its own, train on UCI's Breast Cancer Wisconsin
(Diagnostic) data, by Wolberg, Mangasarian and Street (CC BY 4.0).
The averaging hides each update from the arbiter. The vertical regression is not a private protocol."""


@click.command()
@click.option("--broker", metavar="URL", help="A broker to use instead of the embedded bus.")
@click.option("--party-file", type=click.Path(path_type=Path), help="Play only the party that this file names.")
def demo(broker: str | None, party_file: Path | None) -> None:
    """Train a model across three parties.

    Example: fedbus demo --broker amqp://guest:guest@localhost:5672
    """
    if party_file:
        with connect(party_file, **({"broker": {"url": broker}} if broker else {})) as fed:
            play(fed)
            fed.destroy()
        return
    with tempfile.TemporaryDirectory(prefix="fedbus-demo-") as folder:
        stems = {party: file_stem(party) for party in map(as_party, PARTIES)}
        keys = {party: create_key_file(Path(folder, f"{stem}.key")).public for party, stem in stems.items()}
        Path(folder, SHARED_FILE).write_text(shared_file_text(f"demo-{secrets.token_hex(4)}", keys))
        shared = {
            BASE: SHARED_FILE,
            "state_dir": "state",
            "broker": {"url": "${FEDBUS_DEMO_BROKER}"},  # The URL may hold a password, so it stays off the disk.
        }
        environment = {**os.environ, "FEDBUS_DEMO_BROKER": broker or Path(folder, "bus").as_uri()}
        launches = []
        for party, stem in stems.items():
            file = Path(folder, f"{stem}.yaml")
            file.write_text(yaml.safe_dump({**shared, "party": str(party), "private_key": f"{stem}.key"}))
            command = [sys.executable, "-m", "federation.cli", "demo", "--party-file", str(file)]
            launches.append(Launch(str(party), command, environment))
        click.echo(_INTRODUCTION)
        run_together(launches)
