"""Hosts in network namespaces, at two sites with one slow link between them. It needs Linux, but not root.

No interface leads out of these namespaces, so a server in one may bind any address.
"""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.testbed.servers import Server

_PRIVATE = "--user", "--map-root-user", "--net", "--mount"
_SHAPING = "tbf rate {} burst 64kb latency 100ms"
_OWN_MEMORY = "sh", "-c", 'mount --types tmpfs tmpfs /dev/shm && exec "$@"', "sh"
"""A killed squid leaves its shared memory there, and OpenMP names its own by process id, which is 1 on every host."""


class Network:
    def __init__(self, folder: Path, sites: Mapping[str, int]) -> None:
        """`sites` has each host's name, and 0 or 1 for its site."""
        self._folder, self._sites, ready = folder, sites, folder / "ready"
        self.addresses = {name: f"10.0.0.{number}" for number, name in enumerate(sites, 1)}
        (folder / "netns").mkdir()
        self._servers = [Server(["unshare", *_PRIVATE, "sh", "-c", "touch ready; exec sleep infinity"], folder / "log")]
        self._servers[0].wait_until(ready.exists)
        self._inside = ["nsenter", f"--target={self._servers[0].pid}", "--user", "--net", "--mount"]
        self._inside.append("--preserve-credentials")

    def build(self) -> None:
        lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in self.addresses.items())]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")
        self._run("mount --bind", str(self._folder / "hosts"), "/etc/hosts")
        self._run("ip link add link0 type veth peer name link1")
        for site in (0, 1):
            self._run(f"ip link add site{site} up type bridge")
            self._run(f"ip link set link{site} master site{site} up")
            self._run(f"tc qdisc add dev link{site} root {_SHAPING.format('40mbit')}")
        for number, (name, site) in enumerate(self._sites.items()):
            (namespace := self._folder / "netns" / name).touch()
            self._run("unshare", f"--net={namespace}", "true")
            self._run(f"ip link add port{number} master site{site} up type veth peer name eth0 netns", str(namespace))
            self._ip(name, "link set lo up", "link set eth0 up", f"address add {self.addresses[name]}/24 dev eth0")

    def shape(self, host: str, up: str, down: str | None) -> None:
        """Gives it a line of its own, with rates such as `100mbit`."""
        there = f"--net={self._folder / 'netns' / host}"
        self._run("nsenter", there, *f"tc qdisc replace dev eth0 root {_SHAPING.format(up)}".split())
        if down:
            self._run(f"tc qdisc replace dev port{list(self._sites).index(host)} root {_SHAPING.format(down)}")

    def confine(self, host: str, only: str) -> None:
        """Leaves it with a route to one other host."""
        self._ip(host, "route flush dev eth0", f"route add {self.addresses[only]} dev eth0")

    def on(self, host: str, command: Sequence[str], folder: Path) -> list[str]:
        """A command that runs this one on that host, and takes its children along when it is killed."""
        there = ["nsenter", f"--net={self._folder / 'netns' / host}", "env", f"--chdir={folder}"]
        return [*self._inside, *there, "unshare", "--pid", "--mount", "--fork", "--kill-child", *_OWN_MEMORY, *command]

    def serve(self, host: str, command: Sequence[str], folder: Path, environment: Mapping[str, str] | None) -> Server:
        self._servers.append(Server(self.on(host, command, folder), folder / "output.log", environment))
        return self._servers[-1]

    def set_link(self, *, is_up: bool) -> None:
        """No host notices a cut, except that its packets vanish."""
        self._run(f"ip link set link0 {'up' if is_up else 'down'}")

    def bytes_from_first_site(self) -> int:
        (link,) = json.loads(self._run("ip -json -statistics link show link0"))
        return int(link["stats64"]["tx"]["bytes"])

    def close(self) -> None:
        while self._servers:
            self._servers.pop().kill()

    def _ip(self, host: str, *steps: str) -> None:
        for step in steps:
            self._run("nsenter", f"--net={self._folder / 'netns' / host}", "ip", *step.split())

    def _run(self, words: str, *arguments: str) -> str:
        return subprocess.check_output([*self._inside, *words.split(), *arguments], text=True)
