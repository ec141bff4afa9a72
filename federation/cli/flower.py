"""`fedbus flower`"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import click

from federation.arguments import as_parties
from federation.cli.failures import Failure
from federation.cli.options import load_party_file, session_option
from federation.config.schema import Config, Serialization
from federation.party import Party
from federation.runtime import heap


@click.command()
@click.argument("app_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--server", required=True, metavar="PARTY", help="The one that runs the ServerApp.")
@click.option(
    "--party-file", envvar="FEDBUS_CONFIG", type=click.Path(path_type=Path), help="By default, FEDBUS_CONFIG."
)
@session_option
@click.option("--run-config", "-c", multiple=True, metavar="KEY=VALUE", help="As in Flower. Only the server's counts.")
@click.option("--node-config", multiple=True, metavar="KEY=VALUE", help="As in Flower, for a client.")
@click.option("--wait", type=click.FloatRange(0), default=30, show_default=True, metavar="SECONDS", help="For clients.")
@click.option("--fresh", is_flag=True, envvar="FEDBUS_FRESH", help="At the server, give up an unfinished run.")
def flower(
    app_dir: Path,
    server: str,
    party_file: Path | None,
    session: str | None,
    run_config: tuple[str, ...],
    node_config: tuple[str, ...],
    wait: float,
    fresh: bool,
) -> None:
    """Run the Flower app in APP_DIR: its ServerApp at the server, and its ClientApp at every other party.

    Example: fedbus run job -- fedbus flower my-app --server arbiter:1
    """
    if party_file is None:
        raise Failure("give --party-file, set FEDBUS_CONFIG, or start it with `fedbus run`")
    if not find_spec("flwr"):
        raise Failure("Flower is not installed; install fedbus with its `flower` extra")
    from federation.integrations.flower.app import App, parse_settings
    from federation.integrations.flower.client import take_part
    from federation.integrations.flower.party_file import PartyFile
    from federation.integrations.flower.server import serve

    def read(path: Path) -> tuple[Config, Party]:
        # Flower's records are plain data, so no peer has a reason to send more.
        config = replace(load_party_file(path, session), serialization=Serialization())
        return config, as_parties(server, dict.fromkeys(config.everyone))[0]

    (config, party), path = read(party_file), party_file.absolute()  # The app may change its folder.
    file = PartyFile(config, lambda: read(path)[0])
    app, overrides, own = App(app_dir), parse_settings(run_config), parse_settings(node_config)
    heap.keep_freed(1 << 30)  # Flower copies the model several times in each round, into blocks of the same sizes.
    if party == config.party:
        serve(file, app, overrides, wait, fresh=fresh)
    else:
        take_part(file, app, party, own, fresh=fresh)
