"""A private Apache Pulsar standalone broker, from the jars on Maven Central."""

import base64
import hmac
import json
import os
import secrets
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from mq_backends.settings import Tls
from tests.testbed.certificates import Authority
from tests.testbed.programs import installing, java_variables
from tests.testbed.servers import Server, free_port

PROXY_RELEASE = "4.0.7"
"""The newest whose jars run the proxy that Maven has."""
OLDEST, NEWEST = (os.environ.get("FEDBUS_TEST_PULSAR_RELEASE") or each for each in ("4.0.7", "4.2.4"))
"""The variable puts a whole run on one release."""

_HERE = Path(__file__).parent
_OPENED_PACKAGES = [
    *(f"java.base/{name}" for name in ("java.io", "java.nio", "java.util.zip", "sun.net", "sun.nio.ch")),
    *(f"java.base/jdk.internal.{name}" for name in ("misc", "platform")),
    "java.management/sun.management",
    "jdk.management/com.sun.management.internal",
]
_FRUGAL = [
    "-Xmx768m",
    "-Xmn200m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
]
_FULL_SPEED = ["-Xmx2g"]
_MOST_BOOKIE_JOINS = 30
_ONE_PRIVATE_MACHINE = {
    "bindAddress": "127.0.0.1",
    "advertisedAddress": "127.0.0.1",
    # Without these three the bookie binds every interface, and ignores its port.
    "listeningInterface": "lo",
    "allowLoopback": "true",
    "allowEphemeralPorts": "true",
    "managedLedgerDefaultEnsembleSize": "1",
    "managedLedgerDefaultWriteQuorum": "1",
    "managedLedgerDefaultAckQuorum": "1",
    "journalWriteBufferSizeKB": "8192",  # One write per record; see `kill`.
    "diskUsageThreshold": "0.999",
    "diskUsageWarnThreshold": "0.998",
}


@cache
def jars(release: str) -> Path:
    with installing(f"pulsar-with-proxy-{release}") as (folder, is_missing):
        if is_missing:
            folder.mkdir(exist_ok=True)
            shutil.copy(_HERE / "pulsar-pom.xml", folder / "pom.xml")
            options = [f"pulsar.release={release}", "includeScope=runtime", "mdep.prependGroupId=true"]
            command = ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=lib"]
            subprocess.run(
                [*command, *(f"-D{option}" for option in options)],
                cwd=folder,
                env=os.environ | java_variables(),
                check=True,
            )
    return folder / "lib"


@cache
def _class_archive(release: str) -> Path:
    """The classes that a broker loads, ready parsed. It then starts in two thirds of the time."""
    with installing(f"pulsar-classes-{release}") as (folder, is_missing):
        archive, listed = folder / "classes.jsa", folder / "classes.txt"
        if is_missing:
            shutil.rmtree(folder, ignore_errors=True)
            node = PulsarNode(folder / "trial", release=release, frugal=False)
            try:
                with mock.patch.dict(os.environ, JAVA_TOOL_OPTIONS=f"-XX:DumpLoadedClassList={listed}"):
                    node.start()
            finally:
                node.kill()
            shutil.rmtree(node.folder)
            listed.write_text(listed.read_text().rpartition("\n")[0] + "\n")  # The kill may have cut the last line.
            dump = ["-Xshare:dump", f"-XX:SharedClassListFile={listed}", f"-XX:SharedArchiveFile={archive}"]
            subprocess.run(java([*_FRUGAL, *dump], folder, release, frugal=False), check=True, capture_output=True)
    return archive


def write_config(file: Path, config: Mapping[str, str]) -> None:
    file.write_text("".join(f"{key}={value}\n" for key, value in config.items()))


def java(arguments: Sequence[str], folder: Path, release: str, *, frugal: bool = True) -> list[str]:
    return [
        *(
            str(shutil.which("java", path=java_variables()["PATH"])),
            "-cp",
            f"{jars(release)}/*",
            "-XX:MaxDirectMemorySize=1g",
            "-XX:-UsePerfData",
        ),
        *([*_FRUGAL, f"-XX:SharedArchiveFile={_class_archive(release)}"] if frugal else _FULL_SPEED),
        *(f"--add-opens={package}=ALL-UNNAMED" for package in _OPENED_PACKAGES),
        "-Dio.netty.tryReflectionSetAccessible=true",
        "-Djava.net.preferIPv4Stack=true",
        f"-Djava.io.tmpdir={folder}",  # A killed JVM leaves its unpacked native libraries behind.
        f"-Dlog4j.configurationFile={_HERE / 'pulsar-log4j2.xml'}",
        *arguments,
    ]


class PulsarNode:
    def __init__(
        self,
        folder: Path,
        config: Mapping[str, str] | None = None,
        *,
        cluster: str | None = None,
        release: str = OLDEST,
        frugal: bool = True,
    ) -> None:
        """`frugal` starts sooner and takes less memory; turn it off to measure speed."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self.admin_port = folder, free_port(), free_port()
        self.cluster = cluster or f"cluster{self.port}"
        self.release = release
        self.url = f"pulsar://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        self.route = f"{self.url}?admin_url={self.admin_url}"
        self.config = {"clusterName": self.cluster, **_ONE_PRIVATE_MACHINE, **self._listeners(), **(config or {})}
        """Read at each start."""
        self._bookie_port, self._frugal = free_port(), frugal
        self._servers: list[Server] = []

    def command(self) -> list[str]:
        standalone = [
            *("org.apache.pulsar.PulsarStandaloneStarter", "--config", "pulsar.conf"),
            *("--no-functions-worker", "--no-stream-storage", "--bookkeeper-port", str(self._bookie_port)),
            *("--metadata-dir", f"{self.folder}/data/metadata"),
            *("--bookkeeper-dir", f"{self.folder}/data/bookie"),
        ]
        return java(standalone, self.folder, self.release, frugal=self._frugal)

    def start(self, *, wait: bool = True) -> None:
        write_config(self.folder / "pulsar.conf", self.config)
        self._joins_before = self._bookie_joins()
        self._servers.append(Server(self.command(), self.folder / "output.log"))
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self._servers[-1].wait_until(lambda: self.admin("GET", "namespaces/public/default"))
        # Now and then, a bookie that finds its killed predecessor's registration leaves and joins without end.
        if self._bookie_joins() - self._joins_before > _MOST_BOOKIE_JOINS:
            self.kill()
            self.start()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Its sockets stay open, and nothing answers."""
        try:
            self._freeze()
            yield
        finally:
            self._servers[-1]._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        while self._servers:
            # A bookie replays a half-written journal record as whole, and then cannot open its ledger without
            # a second copy. Stopping first lets the write in progress end.
            self._freeze()
            self._servers.pop().kill()

    def wipe(self) -> None:
        shutil.rmtree(self.folder / "data")

    def admin(self, method: str, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.admin_url}/admin/v2/{path}", data, headers, method=method)
        with self._open(request) as response:
            return json.loads(response.read() or "null")

    def topics(self) -> list[str]:
        """Namespaces and topics. A subscription cannot outlive its topic."""
        namespaces = [name for tenant in self._list("tenants") for name in self._list(f"namespaces/{tenant}")]
        return namespaces + [topic for namespace in namespaces for topic in self._list(f"persistent/{namespace}")]

    def bytes_received(self, session: str) -> int:
        """By the session's topics, since they were last loaded."""
        return sum(self.admin("GET", f"{path}/stats")["bytesInCounter"] for path in self._paths(session))

    def purge(self, session: str) -> None:
        for path in self._paths(session):
            for subscription in self._list(f"{path}/subscriptions"):
                self.admin("POST", f"{path}/subscription/{subscription}/skip_all")

    def delete(self, session: str) -> None:
        for path in self._paths(session):
            self.admin("DELETE", f"{path}?force=true")

    def _bookie_joins(self) -> int:
        """Each of the broker's few storage clients logs this when it sees the bookie join."""
        log = self.folder / "output.log"
        return log.read_bytes().count(b"Failed to resolve network location") if log.exists() else 0

    def _freeze(self) -> None:
        process = self._servers[-1]._process
        process.send_signal(signal.SIGSTOP)
        if process.returncode is None:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def _paths(self, session: str) -> list[str]:
        return [name.replace("://", "/") for name in self.topics() if session in name and "://" in name]

    def _list(self, path: str) -> list[str]:
        try:
            return list(self.admin("GET", path))
        except urllib.error.HTTPError as error:
            if error.code != 404:  # Deleted since its parent was listed.
                raise
            return []

    def _open(self, request: urllib.request.Request) -> Any:
        return urllib.request.urlopen(request, timeout=30)

    def _listeners(self) -> dict[str, str]:
        return {"brokerServicePort": str(self.port), "webServicePort": str(self.admin_port)}


class SecurePulsarNode(PulsarNode):
    """Speaks only TLS, and demands a client certificate and a login. The role `admin` may do anything.

    A login is a token, or the certificate itself, whose name is then the role.
    """

    def __init__(self, folder: Path, authority: Authority, release: str = OLDEST) -> None:
        super().__init__(folder, release=release)
        self._secret = secrets.token_bytes(32)
        cert, key = authority.issue(self.cluster)
        self.tls = Tls(ca=authority.ca, cert=cert, key=key)
        self.url = f"pulsar+ssl://localhost:{self.port}"
        self.admin_url = f"https://localhost:{self.admin_port}"
        files = f"ca={authority.ca}&cert={cert}&key={key}"
        self.route = f"{self.url}?admin_url={self.admin_url}&{files}&token={self.token('peer')}"
        self.config |= {
            "advertisedAddress": "localhost",
            "tlsCertificateFilePath": str(cert),
            "tlsKeyFilePath": str(key),
            "tlsTrustCertsFilePath": str(authority.ca),
            "tlsRequireTrustedClientCertOnConnect": "true",
            "tlsHostnameVerificationEnabled": "true",
            "authenticationEnabled": "true",
            "authorizationEnabled": "true",
            "authenticationProviders": ",".join(
                f"org.apache.pulsar.broker.authentication.AuthenticationProvider{kind}" for kind in ("Token", "Tls")
            ),
            "tokenSecretKey": f"data:;base64,{base64.b64encode(self._secret).decode()}",
            "authenticationRefreshCheckSeconds": "1",
            "superUserRoles": "admin",
            # The broker is also a client of itself.
            "brokerClientTlsEnabled": "true",
            "brokerClientTrustCertsFilePath": str(authority.ca),
            "brokerClientCertificateFilePath": str(cert),
            "brokerClientKeyFilePath": str(key),
            "brokerClientAuthenticationPlugin": "org.apache.pulsar.client.impl.auth.AuthenticationToken",
            "brokerClientAuthenticationParameters": f"token:{self.token('admin')}",
        }

    def token(self, role: str, expires_at: int | None = None) -> str:
        body = {"sub": role} | ({"exp": expires_at} if expires_at else {})
        claims = b".".join(_token_part(json.dumps(part).encode()) for part in ({"alg": "HS256"}, body))
        return (claims + b"." + _token_part(hmac.digest(self._secret, claims, "sha256"))).decode()

    def _open(self, request: urllib.request.Request) -> Any:
        request.add_header("Authorization", f"Bearer {self.token('admin')}")
        return urllib.request.urlopen(request, timeout=30, context=self.tls.context())

    def _listeners(self) -> dict[str, str]:
        plain = {"brokerServicePort": "", "webServicePort": ""}
        return plain | {"brokerServicePortTls": str(self.port), "webServicePortTls": str(self.admin_port)}


def _token_part(content: bytes) -> bytes:
    return base64.urlsafe_b64encode(content).rstrip(b"=")
