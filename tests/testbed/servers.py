"""What every private server needs: free ports, and a process that we can end."""

import fcntl
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from tests.testbed.programs import CACHE

T = TypeVar("T")

START_SECONDS = 180

_ports_given: set[int] = set()


def free_port() -> int:
    """Nothing else takes it while its server is down: it is below the ephemeral range, and locked until we exit."""
    locks = _port_locks()
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            if port not in _ports_given:
                _ports_given.add(port)
                return port


@cache
def _port_locks() -> int:
    """A file with a byte for each port, which all test processes share."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return os.open(CACHE / "ports.lock", os.O_WRONLY | os.O_CREAT, 0o600)


def wait_until(condition: Callable[[], T], what: str, seconds: float = 60, pause: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return result


class Server:
    """A process and its children, with their output in a file."""

    def __init__(self, command: Sequence[str | Path], log: Path, environment: Mapping[str, str] | None = None) -> None:
        self._log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until(self, is_ready: Callable[[], object], seconds: float = START_SECONDS) -> None:
        def check() -> bool:
            if self._process.poll() is not None:
                raise RuntimeError(f"the server exited:\n{self._log.read_text(errors='replace')[-3000:]}")
            with suppress(OSError):
                return bool(is_ready())
            return False

        wait_until(check, f"the server that logs to {self._log}", seconds, pause=0.2)

    def kill(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex(("127.0.0.1", port)) == 0
