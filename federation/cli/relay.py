"""`fedbus relay`"""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from federation.cli.failures import Failure
from federation.cli.options import parse_address
from federation.cli.text import say
from federation.config import values
from federation.config.broker import Broker
from federation.config.sources import Node, read_file, read_mapping
from federation.relay.certificates import CERT_FILE, KEY_FILE, Certificate
from federation.relay.process import prepare_process
from federation.relay.service import Plan, Relay
from federation.runtime.addressing import nodes_at
from mq_backends import Settings, find_backend
from mq_backends.https.protocol import MAX_MESSAGE_BYTES
from mq_backends.proxies import address_of
from mq_backends.settings import is_loopback

DEFAULT_PORT = 8443

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", type=_FILE)
@click.option("--listen", default=f"127.0.0.1:{DEFAULT_PORT}", show_default=True, metavar="HOST:PORT")
@click.option("--cert", type=_FILE, metavar="PEM", help=f"By default, the {CERT_FILE} beside FILE, if there is one.")
@click.option("--key", type=_FILE, metavar="PEM", help="The certificate's key, unless that file holds it too.")
@click.option("--behind-proxy", is_flag=True, help="A proxy in front provides TLS.")
@click.option(
    "--broker",
    "brokers",
    multiple=True,
    metavar="URL",
    help="RabbitMQ or Pulsar, instead of the embedded bus. Give one for each node, or a file with a `broker` section.",
)
@click.option(
    "--state-dir", type=click.Path(file_okay=False, path_type=Path), help="By default, state/relay beside FILE."
)
@click.option("--quota", default="20GiB", show_default=True, metavar="SIZE", help="What one party may have waiting.")
@click.option("--keep-for", default="7d", show_default=True, metavar="DURATION", help="For a session that nobody uses.")
def relay(
    file: Path,
    listen: str,
    cert: Path | None,
    key: Path | None,
    behind_proxy: bool,
    brokers: tuple[str, ...],
    state_dir: Path | None,
    quota: str,
    keep_for: str,
) -> None:
    """Serve the parties that FILE lists, in any session, over HTTPS. It follows FILE as it changes.

    Example: fedbus relay job/federation.yaml --listen 0.0.0.0:443
    """
    host, port = parse_address(listen, "--listen", DEFAULT_PORT)
    if key and not cert:
        raise Failure("--key needs its --cert")
    if not (cert or behind_proxy) and (file.parent / CERT_FILE).exists():
        cert, key = file.parent / CERT_FILE, file.parent / KEY_FILE
    if not (cert or behind_proxy or is_loopback(host)):
        raise Failure(
            f"listening on {host} needs TLS; give --cert and --key, or --behind-proxy if a proxy in front provides it. "
            "`fedbus init --relay HOST` makes a certificate"
        )
    state_dir = (state_dir or file.parent / "state" / "relay").absolute()
    plan = Plan(
        file=file,
        host=host,
        port=port,
        certificate=Certificate(cert, key) if cert else None,
        nodes=nodes_at(_broker(brokers or [(state_dir / "bus").as_uri()]), Settings(url="", sync=True)),
        state_dir=state_dir,
        quota=values.size(at_least=MAX_MESSAGE_BYTES)(Node(quota, "--quota", Path())),
        keep_for=values.duration(Node(keep_for, "--keep-for", Path())),
    )
    prepare_process()
    server = Relay(plan)
    with suppress(KeyboardInterrupt):  # SIGTERM raises it too.
        address = f"{'https' if cert else 'http'}://{address_of(host, server.port)}"
        say(f"Serving {len(server.members.keys)} parties at {address}")
        server.run()
    say("Stopped. Messages that wait are kept.")


def _broker(given: tuple[str, ...] | list[str]) -> Broker:
    if len(given) == 1 and given[0].endswith((".yaml", ".yml")) and "://" not in given[0]:
        tree = read_file(Path(given[0]))
        node = tree.value.get("broker", tree.child("broker"))
    else:
        node = read_mapping({"url": given}, "--broker")
    broker = values.section(Broker)(node)
    if not all(find_backend(urlsplit(url).scheme).can_lend for url in broker.url):
        raise node.error("a relay stands in front of RabbitMQ, Pulsar or the embedded bus")
    if broker.mode != "client" or not broker.manage_queues:
        raise node.error("a relay makes the queues itself, on one broker; remove mode and manage_queues")
    return broker
