"""`fedbus init`"""

import re
import secrets
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from federation.cli.failures import Failure
from federation.cli.options import parse_address
from federation.config.broker import Broker
from federation.config.editing import create
from federation.config.sources import literal, read_mapping
from federation.config.templates import SHARED_FILE, file_stem, own_file_text, shared_file_text
from federation.config.values import section
from federation.errors import ConfigError
from federation.party import Party, as_party
from federation.relay.certificates import CERT_FILE, KEY_FILE, make_certificate
from federation.wire.keys import PrivateKey, PublicKey
from mq_backends.proxies import address_of
from mq_backends.settings import is_loopback

_WRITTEN_PASSWORD = re.compile(r"://[^/@]*:(?!\$\{\w+\}@).*@")


class _NewFile(NamedTuple):
    text: str
    is_secret: bool = False


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--parties", required=True, metavar="ROLE:ID[=PUBLIC_KEY],...", help="Everyone in the job.")
@click.option("--broker", metavar="URL", help="Instead of the embedded bus. It may hold '${VAR}'.")
@click.option(
    "--relay", metavar="HOST[:PORT]", help="Where `fedbus relay` will run. It gets a certificate, which all trust."
)
@click.option("--session", metavar="NAME", help="By default, the folder's name and a random ending.")
def init(folder: Path, parties: str, broker: str | None, relay: str | None, session: str | None) -> None:
    """Write federation.yaml, and a party file and a key for each party. Nothing is overwritten.

    No key is made for a party that is given with the public key from its own `fedbus keygen`.

    Example: fedbus init job --parties guest:9999,host:10000
    """
    if session is None:
        session = f"{folder.resolve().name}-{secrets.token_hex(3)}"
    elif not session:
        raise Failure("--session must not be empty")
    if relay is not None:
        if broker is not None:
            raise Failure("give --relay or --broker, not both; a relay that has a certificate is --broker https://HOST")
        host, port = parse_address(relay.strip().removeprefix("https://").removesuffix("/"), "--relay", 443)
        if host in ("0.0.0.0", "::"):
            raise Failure("--relay needs the name or address by which the parties reach it")
        broker = f"https://{address_of(host, port).removesuffix(':443')}"
    if broker is not None and literal(broker) == broker:  # A variable may be set only where the party runs.
        section(Broker)(read_mapping({"url": broker}, "--broker" if relay is None else "--relay"))
    given = _parse_parties(parties)
    made = {party: PrivateKey.generate() for party, key in given.items() if key is None}
    public = {party: key or made[party].public for party, key in given.items()}

    files = {SHARED_FILE: _NewFile(shared_file_text(session, public))}
    if relay is not None:
        cert, key = make_certificate(host)
        files |= {CERT_FILE: _NewFile(cert), KEY_FILE: _NewFile(key, is_secret=True)}
    ca = CERT_FILE if CERT_FILE in files else None
    for party in given:
        holds_password = bool(_WRITTEN_PASSWORD.search(broker or ""))
        files[f"{file_stem(party)}.yaml"] = _NewFile(own_file_text(party, broker, ca), holds_password)
        if party in made:
            files[f"{file_stem(party)}.key"] = _NewFile(f"{made[party].reveal()}\n", is_secret=True)
    _write_all_or_none(folder, files)

    for name, file in files.items():
        click.echo(f"Wrote {click.format_filename(folder / name)}{', which only you can read' * file.is_secret}")
    if relay is not None:
        listen = address_of(host if is_loopback(host) else "::" if ":" in host else "0.0.0.0", port)
        shared = shlex.quote(click.format_filename(folder / SHARED_FILE))
        click.echo(f"The relay's machine needs {SHARED_FILE}, {CERT_FILE} and {KEY_FILE}, and no other key.")
        click.echo(f"Start the relay with: fedbus relay {shared} --listen {shlex.quote(listen)}")
    if len(made) == len(given):
        click.echo(f"Start every party here with: fedbus run {shlex.quote(click.format_filename(folder))} -- COMMAND")
    else:
        shared = ", ".join(filter(None, [SHARED_FILE, ca]))
        click.echo(f"Give each party {shared} and its own file. It puts its key beside them, as ROLE-ID.key.")


def _parse_parties(listed: str) -> dict[Party, PublicKey | None]:
    keys: dict[Party, PublicKey | None] = {}
    for item in filter(str.strip, listed.split(",")):
        name, has_key, key = item.partition("=")
        if "fedbus-private-" in item:
            raise Failure("--parties holds a private key; give the public half, from `fedbus keygen --show`")
        party = as_party(name)
        if twin := next((other for other in keys if file_stem(other) == file_stem(party)), None):
            problem = "is listed twice" if twin == party else f"would have the same file name as {twin}"
            raise Failure(f"--parties: {party} {problem}")
        try:
            keys[party] = PublicKey.parse(key) if has_key else None
        except ConfigError as error:
            raise Failure(f"--parties: {party}: {error}") from None
    if not keys:
        raise Failure("--parties is empty; list them as in guest:9999,host:10000")
    return keys


def _write_all_or_none(folder: Path, files: Mapping[str, _NewFile]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for name, file in files.items():
            path = folder / name
            try:
                create(path, file.text, is_secret=file.is_secret)
            except FileExistsError:
                raise Failure(f"{path} exists, so nothing was written; choose another folder") from None
            undo.callback(path.unlink)
        undo.pop_all()
