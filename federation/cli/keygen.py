"""`fedbus keygen`"""

from pathlib import Path

import click

from federation.config.key_file import create_key_file, read_key_file, rotate_key_file


@click.command()
@click.argument("key_file", type=click.Path(path_type=Path))
@click.option("--show", is_flag=True, help="Print the public half of an existing key instead.")
@click.option("--rotate", is_flag=True, help="Add a new key to an existing file. The old one vouches for it.")
def keygen(key_file: Path, show: bool, rotate: bool) -> None:
    """Write a private key that only you can read, and print its public half for the party file.

    Example: fedbus keygen guest.key
    """
    if show and rotate:
        raise click.UsageError("Give --show or --rotate, not both.")
    click.echo((read_key_file if show else rotate_key_file if rotate else create_key_file)(key_file).public)
