"""The arguments that several commands share."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from federation.cli.failures import Failure
from federation.config import Config, load_config
from federation.config.sources import literal
from federation.errors import ConfigError

NO_SESSION = "\0"
"""No argument or variable can hold it."""

party_file_argument = click.argument("party_file", type=click.Path(path_type=Path))
session_option = click.option("--session", metavar="NAME", help="Instead of the party file's.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
name_option = click.option("--name", required=True, help="The value's name, the same on both sides.")
tag_option = click.option("--tag", default="0", show_default=True, help="Tells values of one name apart.")


def load_party_file(file: Path, session: str | None, **overrides: Any) -> Config:
    if session is not None:
        overrides["session"] = literal(session)
    return load_config(file, **overrides)


def load_for_any_session(file: Path, **overrides: Any) -> Config:
    """Its session is `NO_SESSION` if the file leaves that to the program, or to a variable that is not set."""
    try:
        return load_party_file(file, None, **overrides)
    except ConfigError:
        return load_party_file(file, NO_SESSION, **overrides)  # Any other fault is raised again.


def parse_address(text: str, option: str, default_port: int) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.netloc == text.strip() and "@" not in text and not parts.hostname.isdecimal():
            parts.hostname.encode("idna")  # It refuses an empty or overlong part.
            return parts.hostname, default_port if parts.port is None else parts.port
    raise Failure(f"{option}: expected HOST or HOST:PORT, as in relay.example.org:443, 0.0.0.0:443 or [::1]:8443")
