"""`fedbus import-fate`"""

from pathlib import Path

import click
import yaml

from federation.config import load_config
from federation.config.editing import create
from federation.config.fate import ENGINES, Conversion, convert_files
from federation.config.templates import file_stem
from federation.errors import KEYS_ADVICE


@click.command("import-fate")
@click.argument("service_conf", type=click.Path(path_type=Path))
@click.argument("runtime_conf", type=click.Path(path_type=Path))
@click.option("--out", required=True, metavar="DIR", type=click.Path(path_type=Path), help="Where to write.")
@click.option("--session", metavar="NAME", help="The same for all parties. By default, derived from the party list.")
@click.option("--party", metavar="ROLE:ID", help="Instead of the job's `local`.")
@click.option("--engine", type=click.Choice(ENGINES, case_sensitive=False), help="Instead of `default_engines`.")
def import_fate(
    service_conf: Path, runtime_conf: Path, out: Path, session: str | None, party: str | None, engine: str | None
) -> None:
    """Write a party file from FATE's configuration.

    Example: fedbus import-fate conf/service_conf.yaml runtime_conf.json --out parties
    """
    conversion = convert_files(service_conf, runtime_conf, session=session, party=party, engine=engine)
    config = load_config(conversion.party_file)  # Write nothing that `connect` would reject.
    file = out / f"{file_stem(config.party)}.yaml"
    _write_new(file, conversion)
    click.echo(f"Wrote {file}{', which holds a password; only you can read it' * conversion.holds_password}.")
    click.echo(f"It has no keys yet, and cannot connect without: {KEYS_ADVICE}.")
    if session is None:
        click.echo(f"The session is {config.session}, as for any job with these parties. --session keeps jobs apart.")
    for party_id in conversion.routes_without_login:
        click.echo(f"broker.routes.{party_id} has no login. Add the one that party gives you: amqp://USER:PASSWORD@...")
    if conversion.left_out:
        click.echo("\n  ".join(["Not carried over:", *conversion.left_out]))


def _write_new(file: Path, conversion: Conversion) -> None:
    text = yaml.safe_dump(conversion.party_file, sort_keys=False, allow_unicode=True)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.ClickException(f"cannot make the folder {file.parent}: {error.strerror}") from None
    try:
        create(file, text, is_secret=conversion.holds_password)
    except FileExistsError:
        raise click.ClickException(f"{file} exists; remove it or choose another --out") from None
    except OSError as error:
        raise click.ClickException(f"cannot write {file}: {error.strerror}") from None
