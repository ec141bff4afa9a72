"""A private squid, from Debian or Ubuntu: the proxy through which a site lets its traffic out."""

import hashlib
import os
import pwd
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from tests.testbed.certificates import Authority
from tests.testbed.programs import debian
from tests.testbed.servers import Server, free_port, is_listening

_SETTINGS = """
visible_hostname localhost
pid_filename none
cache_log /dev/null
access_log stdio:access.log
netdb_filename none
error_directory errors
icon_directory .
mime_table /dev/null
unlinkd_program /bin/true
pinger_enable off
cache deny all
cache_mem 0
max_filedescriptors 1024
hosts_file hosts
dns_nameservers 127.0.0.1
udp_incoming_address 127.0.0.1
"""


@cache
def _root() -> Path:
    """The folder that holds `usr/sbin/squid`. The machine's own is used if it was built with OpenSSL."""
    found = shutil.which("squid", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if found and b"--with-openssl" in subprocess.check_output([found, "-v"]):
        return Path(found).resolve().parents[2]
    return debian("squid", "squid-openssl", "squid-langpack")


class Squid:
    """As root, squid becomes nobody, who can enter neither the cache nor the parents of a test's folder.

    So all that it reads is copied into its working folder, and named relative to that.
    """

    def __init__(
        self,
        folder: Path,
        ports: Iterable[int],
        login: tuple[str, str] | None = None,
        inspecting: tuple[Authority, Path] | None = None,
        hosts: Mapping[str, str] | None = None,
    ) -> None:
        """Leads only to `ports` of localhost. `inspecting` is in whose name it signs, and whom it trusts.

        With `hosts`, which has addresses by name, it is for a `Network`: it binds any address, and leads only to them.
        """
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        shutil.copytree(_root() / "usr/share/squid-langpack/templates", folder / "errors", dirs_exist_ok=True)
        self._listen = f"{'0.0.0.0' if hosts else '127.0.0.1'}:{self.port}"
        known = hosts or {"localhost": "127.0.0.1"}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in known.items()))
        lines = [
            _SETTINGS,
            *(self._inspect(*inspecting) if inspecting else [f"http_port {self._listen}"]),
            f"acl reachable dstdomain -n {' '.join([*known, *known.values()])}",
            "http_access deny !reachable",
            f"acl allowed port {' '.join(map(str, ports))}",
            "http_access deny !allowed",
            *(self._demand(*login) if login else []),
            "http_access allow all",
        ]
        (folder / "squid.conf").write_text("\n".join([*lines, "cache_effective_user nobody", ""]))
        if os.geteuid() == 0 and not hosts:  # In a `Network` it stays the owner of its files.
            for each in [folder, *folder.rglob("*")]:
                os.chown(each, pwd.getpwnam("nobody").pw_uid, -1)
        self._name = f"fedbus{self.port}"
        libraries = [*_root().glob("lib/*-linux-*"), *_root().glob("usr/lib/*-linux-*")]
        self.command = [str(_root() / "usr/sbin/squid"), "-N", "-d1", "-n", self._name, "-f", "squid.conf"]
        self.environment = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
        self._server: Server | None = None

    def start(self, *, wait: bool = True) -> None:
        """Always waits, since squid's shared memory can be unlinked only once it is open."""
        self._server = Server(self.command, self.folder / "output.log", self.environment)
        try:
            self._server.wait_until(lambda: is_listening(self.port))
        finally:
            for segment in Path("/dev/shm").glob(f"{self._name}-*"):
                segment.unlink()

    def kill(self) -> None:
        if self._server:
            self._server.kill()

    def requests(self) -> list[str]:
        """The access log. A tunnel appears when it has closed."""
        lines = (self.folder / "access.log").read_text().splitlines()
        return [line for line in lines if "error:transaction-end-before-headers" not in line]  # `is_listening`

    def _demand(self, user: str, password: str) -> list[str]:
        shutil.copy(_root() / "usr/lib/squid/basic_ncsa_auth", self.folder)
        (self.folder / "passwords").write_text(f"{user}:{hashlib.md5(password.encode()).hexdigest()}\n")
        return [
            "auth_param basic program ./basic_ncsa_auth passwords",
            "auth_param basic casesensitive on",
            "acl known proxy_auth REQUIRED",
            "http_access deny !known",
        ]

    def _inspect(self, authority: Authority, upstream_ca: Path) -> list[str]:
        shutil.copy(_root() / "usr/lib/squid/security_file_certgen", self.folder)
        (self.folder / "signer.pem").write_bytes(authority.ca.read_bytes() + authority.key_file().read_bytes())
        shutil.copy(upstream_ca, self.folder / "trusted.pem")
        return [
            f"http_port {self._listen} ssl-bump tls-cert=signer.pem",
            "tls_outgoing_options cafile=trusted.pem default-ca=off",
            "sslcrtd_program ./security_file_certgen",
            "sslcrtd_children 1 startup=1",
            "acl hello at_step SslBump1",
            "ssl_bump peek hello",
            "ssl_bump bump all",
        ]
