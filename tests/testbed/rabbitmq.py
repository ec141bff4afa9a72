"""A private RabbitMQ node, from conda-forge."""

import base64
import json
import os
import shutil
import subprocess
import urllib.request
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mq_backends.settings import Tls
from tests.testbed.certificates import Authority
from tests.testbed.programs import conda_forge
from tests.testbed.servers import Server, free_port, is_listening, wait_until

_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
"""Schedulers that spin would starve the other servers on a small machine."""
_ONE_CORE = "+S 1:1 +SDcpu 1:1"


@cache
def programs(version: str | None = None) -> str:
    """A PATH that has RabbitMQ and Erlang."""
    folder = (
        conda_forge(f"rabbitmq-{version}", f"rabbitmq-server={version}")
        if version
        else conda_forge("rabbitmq", "rabbitmq-server")
    )
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


class RabbitNode:
    def __init__(self, folder: Path, *, version: str | None = None, frugal: bool = True) -> None:
        """`frugal` takes less processor time, on one core; turn it off to measure speed."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self.admin_port = folder, free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}"
        self.route = self.url
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        (folder / "plugins").write_text("[rabbitmq_management,rabbitmq_shovel,rabbitmq_shovel_management].\n")
        (folder / "rabbitmq.conf").write_text(f"{self._listeners()}\n")
        self.name = f"fedbus{self.port}@localhost"
        self.environment = {
            "PATH": programs(version),
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_NO_BUSY_WAIT} {_ONE_CORE if frugal else ''} {_LOOPBACK}",
            "RABBITMQ_CTL_ERL_ARGS": f"{_NO_BUSY_WAIT} {_ONE_CORE} {_LOOPBACK}",
        }
        self._servers: list[Server] = []

    def start(self, *, wait: bool = True) -> None:
        # Left to itself, Erlang starts epmd as a daemon that we could not end.
        if not is_listening(epmd_port := int(self.environment["ERL_EPMD_PORT"])):
            self._servers = [Server(["epmd"], self.folder / "output.log", self.environment)]
            self._servers[0].wait_until(lambda: is_listening(epmd_port))
        self._servers.append(Server(["rabbitmq-server"], self.folder / "output.log", self.environment))
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self._servers[-1].wait_until(lambda: is_listening(self.port) and is_listening(self.admin_port))

    def kill(self) -> None:
        while self._servers:
            self._servers.pop().kill()
        # Erlang outlives the script that started it by a moment, and its ports would pass for the next server's.
        ports = self.port, self.admin_port, int(self.environment["RABBITMQ_DIST_PORT"])
        wait_until(lambda: not any(map(is_listening, ports)), "the killed node to let go of its ports")

    def wipe(self) -> None:
        shutil.rmtree(self.folder / "data")

    def control(self, *arguments: str) -> None:
        subprocess.run(["rabbitmqctl", *arguments], env=self.environment, check=True, capture_output=True)

    def admin(self, method: str, path: str, body: Any = None) -> Any:
        headers = {"Authorization": f"Basic {base64.b64encode(b'guest:guest').decode()}"}
        headers["Content-Type"] = "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.admin_url}/api/{path}", data, headers, method=method)
        with self._open(request) as response:
            return json.loads(response.read() or "null")

    def topics(self) -> list[str]:
        """Queues and shovels."""
        return [
            each["name"] for path in ("queues?disable_stats=true", "parameters") for each in self.admin("GET", path)
        ]

    def purge(self, session: str) -> None:
        for queue in self.topics():
            if session in queue:
                self.admin("DELETE", f"queues/%2F/{queue}/contents")

    def delete(self, session: str) -> None:
        for queue in self.topics():
            if session in queue:
                self.admin("DELETE", f"queues/%2F/{queue}")

    def delete_shovels(self) -> None:
        """One whose far broker is gone would try again every second, for as long as this node runs."""
        for shovel in self.admin("GET", "parameters/shovel"):
            self.admin("DELETE", f"parameters/shovel/{quote(shovel['vhost'], safe='')}/{shovel['name']}")

    def bytes_received(self, session: str) -> int:
        """From other brokers' shovels that feed this session's queues. The statistics lag by a moment."""
        connections = self.admin("GET", "connections")
        named = [each for each in connections if session in (each.get("user_provided_name") or "")]
        return sum(each.get("recv_oct", 0) for each in named)

    def _open(self, request: urllib.request.Request) -> Any:
        return urllib.request.urlopen(request, timeout=30)

    def _listeners(self) -> str:
        return (
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {self.admin_port}"
        )


class RabbitService(RabbitNode):
    """For a host of a `Network`, where it listens on the usual ports of every address."""

    def __init__(self, folder: Path, user: str, password: str, *, frugal: bool = True) -> None:
        self._login = f"default_user = {user}\ndefault_pass = {password}"
        super().__init__(folder, frugal=frugal)

    def _listeners(self) -> str:
        return f"listeners.tcp.default = 5672\nmanagement.tcp.port = 15672\n{self._login}"


class RabbitCluster:
    def __init__(self, folder: Path) -> None:
        self.nodes = [RabbitNode(folder / f"node{number}") for number in range(3)]
        self._folder, first = folder, self.nodes[0].environment
        members = "".join(
            f"cluster_formation.classic_config.nodes.{number} = {node.name}\n" for number, node in enumerate(self.nodes)
        )
        for node in self.nodes:
            node.environment["ERL_EPMD_PORT"] = first["ERL_EPMD_PORT"]
            (node.folder / ".erlang.cookie").write_text(f"cluster{self.nodes[0].port}")
            (node.folder / ".erlang.cookie").chmod(0o400)
            with (node.folder / "rabbitmq.conf").open("a") as config:
                config.write(f"cluster_formation.peer_discovery_backend = classic_config\n{members}")

    def start(self, *, wait: bool = True) -> None:
        first = self.nodes[0]
        self._epmd = Server(["epmd"], self._folder / "epmd.log", first.environment)
        self._epmd.wait_until(lambda: is_listening(int(first.environment["ERL_EPMD_PORT"])))
        self.restart_the_killed()

    def restart_the_killed(self) -> None:
        for node in self.nodes:
            if not is_listening(node.port):
                node.start(wait=False)
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        for node in self.nodes:
            node.wait_until_ready()
        self._epmd.wait_until(lambda: sum(node["running"] for node in self.nodes[0].admin("GET", "nodes")) == 3)

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()
        self._epmd.kill()

    def topics(self) -> list[str]:
        return self.nodes[0].topics()


class TlsRabbitNode(RabbitNode):
    """Speaks only TLS, and only to clients with a certificate from the authority."""

    def __init__(self, folder: Path, authority: Authority, hosts: Sequence[str] = ("localhost",)) -> None:
        self._authority, self._hosts = authority, hosts
        super().__init__(folder)
        self.url = self.route = f"amqps://guest:guest@localhost:{self.port}"
        self.admin_url = f"https://localhost:{self.admin_port}"
        cert, key = authority.issue(f"client-{self.port}")
        self.tls = Tls(ca=authority.ca, cert=cert, key=key)

    def _open(self, request: urllib.request.Request) -> Any:
        return urllib.request.urlopen(request, timeout=30, context=self.tls.context())

    def _listeners(self) -> str:
        cert, key = self._authority.issue(f"server-{self.port}", self._hosts)
        options = {
            "cacertfile": self._authority.ca,
            "certfile": cert,
            "keyfile": key,
            "verify": "verify_peer",
            "fail_if_no_peer_cert": "true",
        }
        return (
            f"listeners.tcp = none\nlisteners.ssl.1 = 127.0.0.1:{self.port}\n"
            f"management.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {self.admin_port}\n"
        ) + "".join(f"ssl_options.{key} = {value}\nmanagement.ssl.{key} = {value}\n" for key, value in options.items())
