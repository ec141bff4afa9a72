"""`fedbus receive`

Fetching a value uses it up, but writing it out can still fail. So a mark stays in staging until it is written,
and a command that finds the mark fetches the value again. Without one, a second fetch is refused as usual.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from federation.cli.failures import Failure, describe
from federation.cli.moving import connected, format_option, keywords_as_flags, progress_bar
from federation.cli.options import load_party_file, name_option, party_file_argument, session_option, tag_option
from federation.cli.raw import file_content
from federation.cli.text import say, size
from federation.errors import DuplicateTransferError, FederationError
from federation.files import Files
from federation.party import as_party
from federation.runtime.cleanup import remove_fetched
from federation.staging.area import staging_folder
from federation.tables import Table
from federation.tables.files.location import Location
from federation.wire.envelope import fingerprint


@click.command()
@party_file_argument
@click.option("--from", "sender", required=True, metavar="PARTY", help="As in guest:9999.")
@name_option
@tag_option
@click.option("--out", required=True, metavar="PATH", help="For a table, no suffix means a folder of partitions.")
@session_option
@click.option("--raw", is_flag=True, help="Accept only a file or folder sent with --raw.")
@format_option
def receive(
    party_file: Path, sender: str, name: str, tag: str, out: str, session: str | None, raw: bool, format: str | None
) -> None:
    """Wait for a table, a file or a folder, and write it to --out. If that fails, the command can be repeated.

    Example: fedbus receive job/host-10000.yaml --from guest:9999 --name sales --out sales.parquet
    """
    config, party = load_party_file(party_file, session), as_party(sender)
    target = _checked_target(out)
    unwritten = staging_folder(config) / f"unwritten-{fingerprint(str(party), name, tag)[:16].hex()}"
    staging = replace(config.staging, keep_tags=max(1, config.staging.keep_tags))
    was_marked = os.path.exists(unwritten)
    resuming = replace(config, staging=staging, resume=config.resume or was_marked)
    with connected(resuming) as fed, progress_bar("Receiving") as progress:
        unwritten.touch()
        try:
            (value,) = fed.get(name, tag, party, progress=progress)
        except FederationError as error:  # It has fetched nothing.
            if isinstance(error, DuplicateTransferError) or not was_marked:
                unwritten.unlink(missing_ok=True)
            raise
    try:
        with keywords_as_flags():
            written = _write(value, target, raw, format)
    except (Failure, OSError) as error:
        cause = error.message if isinstance(error, Failure) else describe(error)
        raise Failure(f"cannot write {out}: {cause}; the value is kept, so the command can be repeated") from None
    unwritten.unlink(missing_ok=True)
    remove_fetched(config, (str(party), name, tag))
    say(f"Wrote {written} to {out}.")


def _checked_target(out: str) -> str:
    """Links are followed, since the finished file is renamed into place."""
    target = Path(os.path.realpath(out))
    is_folder = target.is_dir() or out.endswith("/")
    if target.is_dir() and any(target.iterdir()):
        raise Failure(f"--out {out} is a folder that is not empty; name a file or a new folder")
    if os.path.exists(out) and not (target.is_file() or target.is_dir()):
        raise Failure(f"--out {out} is not a regular file")
    try:
        tempfile.TemporaryFile(dir=target if target.is_dir() else target.parent).close()
    except OSError as error:
        raise Failure(f"cannot write {out}: {error.strerror}") from None
    return f"{target}/" if is_folder else str(target)


def _write(value: object, target: str, must_be_file: bool, format: str | None) -> str:
    """Returns what was written, in words."""
    if (content := file_content(value)) is not None:
        if target.endswith("/"):
            raise Failure("it is a folder, but the peer sent one file; name the file to write")
        with Location.of(target).create() as file:
            return size(sum(map(file.write, content)))
    if isinstance(value, Files):
        value.save(target)
        return "1 file" if len(value.names) == 1 else f"{len(value.names):,} files"
    if not isinstance(value, Table):
        raise Failure(f"the peer sent a {type(value).__name__}, not a table or a file; get it with resume=True")
    if must_be_file:
        raise Failure("the peer sent a table, so leave out --raw")
    value.write(target, format=format)
    return "1 row" if value.count() == 1 else f"{value.count():,} rows"
