"""Flower's own runtime on loopback, to compare with: a SuperLink, and a SuperNode for each client."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from testbed.servers import Server, free_port, is_listening

_BIN = Path(sys.executable).parent


def run_on_flower(app: Path, clients: int, run_config: str, folder: Path) -> str:
    """Returns the run's log."""
    port, quiet = free_port(), {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

    def environment(name: str) -> dict[str, str]:
        (home := folder / name).mkdir(parents=True)
        return os.environ | quiet | {"FLWR_HOME": str(home), "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"}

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
        user = environment("user")
        (folder / "user/config.toml").write_text(f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
        command = [str(_BIN / "flwr"), "run", str(app), "own", "--stream", "--run-config", run_config]
        run = subprocess.run(command, env=user, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if run.returncode:
        raise RuntimeError(f"Flower's runtime failed:\n{run.stdout[-3000:]}")
    return run.stdout
