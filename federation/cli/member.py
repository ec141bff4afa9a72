"""`fedbus member`"""

from pathlib import Path

import click

from federation.cli.failures import Failure
from federation.cli.options import party_file_argument
from federation.cli.text import say
from federation.config.editing import PartyList
from federation.party import as_party
from federation.wire.keys import PublicKey

_NEXT = "A running job takes this when it calls reload(), and a relay or `fedbus flower` by itself."


@click.group()
def member() -> None:
    """Change the `parties` of a party file, or of its `_base_`. Each operator does this to its own file."""


@member.command()
@party_file_argument
@click.argument("party")
@click.argument("public_key", required=False)
def add(party_file: Path, party: str, public_key: str | None) -> None:
    """List a new party. In replication mode, also add a route to its broker.

    Example: fedbus member add job/guest-9999.yaml host:10001 fedbus-public-1.AbC
    """
    (listed := PartyList(party_file)).add(as_party(party), None if public_key is None else _parse(public_key))
    say(f"Added {party} to {listed.path}. {_NEXT}")


@member.command()
@party_file_argument
@click.argument("party")
def remove(party_file: Path, party: str) -> None:
    """Stop sending to a party, and stop taking its messages.

    Example: fedbus member remove job/guest-9999.yaml host:10001
    """
    gone = (listed := PartyList(party_file)).remove(as_party(party))
    say(f"Removed {party} from {listed.path}. {_NEXT}")
    if gone.public_key:
        say("Keep its keys, with which its signatures in your audit logs can be checked:")
        for each in (*gone.former_keys, gone.public_key):
            say(f"  {each}")


@member.command()
@party_file_argument
@click.argument("party")
@click.argument("public_key")
def key(party_file: Path, party: str, public_key: str) -> None:
    """Replace a party's public key. The old one then opens nothing, and is kept only to check old audit logs.

    Example: fedbus member key job/guest-9999.yaml host:10000 fedbus-public-1.AbC
    """
    (listed := PartyList(party_file)).replace_key(as_party(party), _parse(public_key))
    say(f"Replaced the key of {party} in {listed.path}. {_NEXT}")


def _parse(text: str) -> PublicKey:
    if "fedbus-private-" in text:
        raise Failure("that is a private key; give the public half, from `fedbus keygen --show`")
    return PublicKey.parse(text)
