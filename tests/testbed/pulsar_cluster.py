"""A private Pulsar cluster: ZooKeeper, two brokers that share one bookie, and a proxy in front of them."""

import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from tests.testbed.pulsar import PROXY_RELEASE, PulsarNode, java, write_config
from tests.testbed.servers import Server, free_port, is_listening

_METADATA_DRIVERS = [
    f"-Dbookkeeper.metadata.{side.lower()}.drivers=org.apache.pulsar.metadata.bookkeeper.PulsarMetadata{side}Driver"
    for side in ("Bookie", "Client")
]


class PulsarCluster(PulsarNode):
    """Its `url` and `admin_url` are those of the first broker."""

    def __init__(self, folder: Path) -> None:
        self._zookeeper_port = free_port()
        self._metadata_url = f"zk:127.0.0.1:{self._zookeeper_port}"
        super().__init__(folder, {"metadataStoreUrl": self._metadata_url, "loadBalancerSheddingEnabled": "false"})
        self._second_ports, self._proxy_ports = (free_port(), free_port()), (free_port(), free_port())
        self.second_url, self.second_admin_url = _urls(*self._second_ports)
        self.proxy_url, self.proxy_admin_url = _urls(*self._proxy_ports)
        self._others: list[Server] = []

    def start(self, *, wait: bool = True) -> None:
        zookeeper = {
            "dataDir": "data",
            "clientPortAddress": "127.0.0.1",
            "clientPort": str(self._zookeeper_port),
            "admin.enableServer": "false",
            "forceSync": "no",
        }
        self._run("zookeeper", zookeeper, "org.apache.zookeeper.server.ZooKeeperServerMain")
        self._others[-1].wait_until(lambda: is_listening(self._zookeeper_port))
        places = {"metadata-store": self._metadata_url, "configuration-metadata-store": self._metadata_url}
        places |= {"cluster": self.cluster, "web-service-url": self.admin_url, "broker-service-url": self.url}
        set_up = ["org.apache.pulsar.PulsarClusterMetadataSetup", *(f"--{key}={at}" for key, at in places.items())]
        subprocess.run(java(set_up, self.folder, self.release), check=True, capture_output=True)
        bookie = {
            "bookiePort": str(self._bookie_port),
            "metadataServiceUri": f"metadata-store:{self._metadata_url}",
            "journalDirectories": "journal",
            "ledgerDirectories": "ledgers",
        }
        broker = "org.apache.pulsar.PulsarBrokerStarter"
        with_bookie = *_METADATA_DRIVERS, broker, "--run-bookie", "--bookie-conf=server.conf"
        self._run("first", self.config | bookie, *with_bookie, "--broker-conf")
        self._run("second", self.config | _ports("brokerServicePort", *self._second_ports), broker, "--broker-conf")
        proxy = {
            **{key: self.config[key] for key in ("bindAddress", "advertisedAddress", "clusterName")},
            **_ports("servicePort", *self._proxy_ports),
            "brokerServiceURL": self.url,
            "brokerWebServiceURL": self.admin_url,
            "brokerProxyAllowedTargetPorts": f"{self.port},{self._second_ports[0]}",
        }
        self._run("proxy", proxy, "org.apache.pulsar.proxy.server.ProxyServiceStarter", "--config")
        self._others[-1].wait_until(lambda: all(map(is_listening, self._proxy_ports)))
        self._others[1].wait_until(lambda: len(self.admin("GET", f"brokers/{self.cluster}")) == 2)

    def kill(self) -> None:
        while self._others:
            self._others.pop().kill()

    def _run(self, name: str, config: dict[str, str], *command: str) -> None:
        (folder := self.folder / name).mkdir(exist_ok=True)
        write_config(file := folder / "server.conf", config)
        release = PROXY_RELEASE if name == "proxy" else self.release
        self._others.append(Server(java([*command, str(file)], folder, release), folder / "output.log"))

    def _open(self, request: urllib.request.Request) -> Any:
        try:
            return super()._open(request)
        except urllib.error.HTTPError as error:
            if error.code != 307:  # urllib follows it only for a GET.
                raise
            request.full_url = error.headers["Location"]
            return self._open(request)


def _urls(port: int, admin_port: int) -> tuple[str, str]:
    return f"pulsar://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}"


def _ports(key: str, port: int, admin_port: int) -> dict[str, str]:
    return {key: str(port), "webServicePort": str(admin_port)}
