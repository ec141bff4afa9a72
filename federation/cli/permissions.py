"""`fedbus permissions`"""

import json
from dataclasses import replace
from pathlib import Path

import click

from federation.cli.failures import Failure
from federation.cli.options import load_party_file, party_file_argument, session_option
from federation.config import Config
from federation.config.templates import file_stem
from federation.party import Party
from federation.runtime.addressing import Topics, nodes_of
from federation.wire.frames import Lane
from mq_backends.rabbitmq.naming import outbound_queue
from mq_backends.rabbitmq.rights import definitions


@click.command()
@party_file_argument
@session_option
@click.option(
    "--user",
    "renamings",
    multiple=True,
    metavar="WHO=NAME",
    help="The RabbitMQ user of a party, or of another id's shovels. By default ROLE-ID, and link-ID.",
)
def permissions(party_file: Path, session: str | None, renamings: tuple[str, ...]) -> None:
    """Print the queues and the narrowest rights of everyone on this party's RabbitMQ, as definitions to import.

    Example: fedbus permissions job/guest-9999.yaml --user guest:9999=bank > rights.json
    """
    config = load_party_file(party_file, session)
    if config.broker.manage_queues:
        raise Failure("these rights need a RabbitMQ, and `broker: {manage_queues: false}` in every party's file")
    is_shared = config.broker.mode == "client"
    near = [party for party in config.everyone if is_shared or party.party_id == config.party.party_id]
    far_sites = dict.fromkeys(party.party_id for party in config.everyone if party not in near)
    defaults = {str(party): file_stem(party) for party in near} | {site: f"link-{site}" for site in far_sites}
    users = _renamed(defaults, renamings)
    readers: dict[str, list[str]] = {}
    for party in near:
        readers.setdefault(users[str(party)], []).extend(_own_queues(config, party) + _outbound_queues(config, party))
    if both := readers.keys() & (shovel_users := [users[site] for site in far_sites]):
        raise Failure(f"--user gives {min(both)} to a party and to another site's shovels, which need other rights")
    inbound = [queue for party in near for queue in _own_queues(config, party)]
    click.echo(json.dumps(definitions(nodes_of(config)[0], readers, inbound, shovel_users), indent=2))


def _renamed(defaults: dict[str, str], renamings: tuple[str, ...]) -> dict[str, str]:
    users = dict(defaults)
    for renaming in renamings:
        who, _, name = renaming.partition("=")
        if who not in users or not name:
            raise Failure(f"--user takes WHO=NAME, where WHO is one of {', '.join(users)}")
        users[who] = name
    return users


def _own_queues(config: Config, party: Party) -> list[str]:
    return [Topics(config.session)[party, lane].name for lane in Lane]


def _outbound_queues(config: Config, party: Party) -> list[str]:
    replication = nodes_of(replace(config, party=party))[0].replication
    return [outbound_queue(topic, replication) for topic in replication.far_topics] if replication else []
