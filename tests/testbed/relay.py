"""A private `fedbus relay` on loopback, with TLS."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from federation.relay.certificates import make_certificate
from tests.testbed.servers import Server, free_port

Member = Mapping[str, str]


class RelayNode:
    def __init__(self, folder: Path, *arguments: str, tls: bool = True) -> None:
        """The arguments go to the command."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self.file = folder, free_port(), folder / "federation.yaml"
        self.url, self.ca = f"{'https' if tls else 'http'}://localhost:{self.port}", folder / "relay.pem"
        self.bus = folder / "state" / "relay" / "bus"
        self.settings: dict[str, Any] = {"tls": {"ca": str(self.ca)}} if tls else {}
        """What a party's `broker` needs beside the URL."""
        self._arguments, self._server = arguments, list[Server]()
        if tls:
            for name, text in zip(("relay.pem", "relay.key"), make_certificate("localhost"), strict=True):
                (folder / name).write_text(text)
        write_members(self.file, [])

    @property
    def pid(self) -> int:
        return self._server[-1].pid

    def start(self, wait: bool = True) -> None:
        command = [
            sys.executable,
            "-m",
            "federation.cli",
            "relay",
            str(self.file),
            "--listen",
            f"127.0.0.1:{self.port}",
        ]
        folders = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        (self.folder / "output.log").touch()
        starts = self.log().count("Serving")
        self._server.append(Server([*command, *self._arguments], self.folder / "output.log", environment))
        if wait:
            self._server[-1].wait_until(lambda: self.log().count("Serving") > starts)

    def kill(self) -> None:
        while self._server:
            self._server.pop().kill()

    def admit(self, members: Iterable[Member]) -> None:
        admit(self.file, members)

    def log(self) -> str:
        return (self.folder / "output.log").read_text()


def admit(file: Path, members: Iterable[Member]) -> None:
    """Lists them in a relay's file, beside the others."""
    listed = json.loads(file.read_text())["parties"]
    merged = list({(each["role"], each["id"]): each for each in [*listed, *members]}.values())
    if merged != listed:
        write_members(file, merged)


def write_members(file: Path, members: Sequence[Member]) -> None:
    (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps({"parties": members}))
    draft.replace(file)
