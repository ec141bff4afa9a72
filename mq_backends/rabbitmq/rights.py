"""What an operator sets up on a broker, so that its users need the fewest rights.

To declare a queue takes the right to delete it, and the default exchange leads to every queue. So the operator makes
the queues, and an exchange that leads to them alone.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mq_backends.rabbitmq.naming import QUEUE_ARGUMENTS, inbound_exchange, lock_queues, virtual_host
from mq_backends.settings import Settings


def definitions(
    settings: Settings, readers: Mapping[str, Sequence[str]], inbound: Sequence[str], shovel_users: Collection[str]
) -> dict[str, Any]:
    """For `rabbitmqctl import_definitions`. `readers` has each user's queues, and shovels may reach `inbound`."""
    vhost, entrance = virtual_host(settings.url), inbound_exchange(settings.exchange)
    queues = [queue for own in readers.values() for queue in own]
    exchanges = {settings.exchange: queues} | ({entrance: list(inbound)} if shovel_users else {})
    rights = {user: (settings.exchange, own) for user, own in readers.items()}
    rights |= dict.fromkeys(shovel_users, (entrance, ()))
    lasting = {"vhost": vhost, "durable": True, "auto_delete": False}
    binding = {"vhost": vhost, "destination_type": "queue", "arguments": {}}

    def locks(own: Sequence[str]) -> str:
        locked = [queue for queue in own if queue in inbound and settings.queue_type == "quorum"]
        return _only([lock for queue in locked for lock in lock_queues(queue)])

    return {
        "permissions": [
            {"user": user, "vhost": vhost, "configure": locks(own), "write": _only([exchange]), "read": _only(own)}
            for user, (exchange, own) in rights.items()
        ],
        "queues": [{"name": name, **lasting, "arguments": QUEUE_ARGUMENTS[settings.queue_type]} for name in queues],
        "exchanges": [{"name": name, **lasting, "type": "direct", "arguments": {}} for name in exchanges],
        "bindings": [
            {"source": exchange, "destination": queue, "routing_key": queue, **binding}
            for exchange, reached in exchanges.items()
            for queue in reached
        ],
    }


def _only(names: Sequence[str]) -> str:
    """An outbound queue is matched by its sender, so that the pattern does not grow with the federation."""
    patterns = (
        rf".*\.from\.{re.escape(owner)}" if (owner := name.partition(".from.")[2]) else re.escape(name)
        for name in names
    )
    return f"^({'|'.join(dict.fromkeys(patterns))})$" if names else "^$"
