"""What the parties meet on, and the faults that can be injected there."""

import random
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.testbed.proxy import Proxy
from tests.testbed.pulsar import PulsarNode
from tests.testbed.rabbitmq import RabbitNode
from tests.testbed.relay import Member, RelayNode

CHOICES = ["rabbitmq", "pulsar", "relay", "two-relays"]


class _Bus:
    """The embedded bus behind a relay, which is the only process there is to kill."""

    def __init__(self, relay: RelayNode) -> None:
        self._folder, self.kill, self.start = relay.bus, relay.kill, relay.start

    def wipe(self) -> None:
        shutil.rmtree(self._folder)

    def topics(self) -> list[str]:
        return [each.name for each in self._folder.iterdir()]


class Brokers:
    node: RabbitNode | PulsarNode | _Bus
    """Where the messages wait."""

    def __init__(self, folder: Path, choice: str, members: Sequence[Member], stack: ExitStack) -> None:
        self._relays: list[RelayNode] = []
        if choice == "relay":
            self._relays = [RelayNode(folder / "relay")]
            self.node = _Bus(self._relays[0])
        else:
            self.node = node = (PulsarNode if choice == "pulsar" else RabbitNode)(folder / "broker")
            stack.callback(node.kill)
            node.start()
            urls, self._settings = [node.url], dict[str, Any](admin_url=node.admin_url)
            if choice == "two-relays":
                self._relays = [RelayNode(folder / f"relay-{number}", "--broker", node.url) for number in (1, 2)]
        for relay in self._relays:
            relay.admit(members)
            stack.callback(relay.kill)
            relay.start()
        if self._relays:
            (trusted := folder / "relays.pem").write_text("".join(relay.ca.read_text() for relay in self._relays))
            urls, self._settings = [relay.url for relay in self._relays], {"tls": {"ca": str(trusted)}}
        self._proxies = list(map(Proxy, urls))
        for proxy in self._proxies:
            stack.callback(proxy.close)

    def settings(self, number: int) -> dict[str, Any]:
        """Every other party tries the last relay first, so that values cross between the two."""
        return {"url": [proxy.url for proxy in self._proxies][:: -1 if number % 2 else 1], **self._settings}

    def inject(self, fault: str, chance: random.Random) -> None:
        if fault == "connections reset":
            for proxy in self._proxies:
                proxy.reset()
        else:
            server = chance.choice(self._relays) if fault == "relay killed" else self.node
            server.kill()
            if fault == "broker wiped":
                self.node.wipe()
            server.start()
