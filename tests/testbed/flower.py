"""Flower's own runtime on loopback, to compare with: a SuperLink, and a SuperNode for each client."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.testbed.servers import Server, free_port, is_listening

_BIN = Path(sys.executable).parent


@contextmanager
def flower_runtime(clients: int, folder: Path) -> Iterator[Callable[[Path, str], str]]:
    """Gives a function that runs an app with a run config, and returns the run's log."""
    port, quiet = free_port(), {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

    def environment(name: str) -> dict[str, str]:
        (home := folder / name).mkdir(parents=True)
        return os.environ | quiet | {"FLWR_HOME": str(home), "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"}

    def run(app: Path, run_config: str) -> str:
        command = [str(_BIN / "flwr"), "run", str(app), "own", "--stream", "--run-config", run_config]
        done = subprocess.run(command, env=user, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise RuntimeError(f"Flower's runtime failed:\n{done.stdout[-3000:]}")
        return done.stdout

    user = environment("user")
    (folder / "user/config.toml").write_text(f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    with ExitStack() as stack:
        options = ["--insecure", "--disable-runtime-dependency-installation", "--port", str(port)]
        link = Server([_BIN / "flower-superlink", *options], folder / "link.log", environment("link"))
        stack.callback(link.kill)
        link.wait_until(lambda: is_listening(port))
        for number in range(clients):
            options = ["--insecure", "--superlink", f"127.0.0.1:{port}", "--port", str(free_port())]
            options += ["--node-config", f"partition-id={number} num-partitions={clients}"]
            node = Server([_BIN / "flower-supernode", *options], folder / f"{number}.log", environment(str(number)))
            stack.callback(node.kill)
        yield run


def run_on_flower(app: Path, clients: int, run_config: str, folder: Path) -> str:
    with flower_runtime(clients, folder) as run:
        return run(app, run_config)
