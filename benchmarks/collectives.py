"""`torch.distributed` among four ranks, over fedbus and over gloo. The kernel shapes the same lines for both."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.rounds import weight_files
from benchmarks.sites import Broker
from tests.testbed.fate import fate_python, fedbus_environment
from tests.testbed.network import Network
from tests.testbed.rabbitmq import RabbitService

_RANKS = [f"rank{number}" for number in range(4)]
_LINES = {
    "100 Mbit/s up": ("100mbit", None),
    "100 Mbit/s up and down": ("100mbit", "100mbit"),
    "loopback": None,
}
_MOST_WEIGHTS = 700_000
"""Of each tensor, which makes a little over 64 MiB."""
_LISTENING = "import socket; socket.create_connection(('127.0.0.1', 5672))"


def report(_: Broker, runs: int) -> Iterator[str]:
    """It needs a RabbitMQ of its own, within the hosts' network."""
    files = weight_files(_MOST_WEIGHTS, "float32")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        network = stack.enter_context(closing(Network(folder, dict.fromkeys(["broker", *_RANKS], 0))))
        network.build()
        node = RabbitService(folder / "broker", "fed", "fed", frugal=False)
        probe = network.on("broker", [sys.executable, "-c", _LISTENING], folder)
        server = network.serve("broker", ["rabbitmq-server"], node.folder, node.environment)
        server.wait_until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
        for line, rates in _LINES.items():
            if rates:
                for host in _RANKS:
                    network.shape(host, *rates)
            ours, theirs = (_run(network, folder, each, files, runs, is_local=not rates) for each in ("fedbus", "gloo"))
            for call, seconds in ours.items():
                rival = f"{theirs[call]:.3g} s over gloo ({theirs[call] / seconds:.2f}x)"
                yield f"{call}, {line}: {seconds:.3g} s, and {rival}"


def _run(
    network: Network, scratch: Path, backend: str, files: list[Path], runs: int, *, is_local: bool
) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, ExitStack() as stack:
        options = ["--parties", ",".join(f"site:{host}" for host in _RANKS), "--session", Path(folder).name]
        options += ["--broker", f"amqp://fed:fed@{'127.0.0.1' if is_local else 'broker'}"]
        subprocess.run(
            [sys.executable, "-m", "federation.cli", "init", folder, *options], check=True, capture_output=True
        )
        init_method, ranks = "fedbus://" if backend == "fedbus" else f"file://{folder}/store", []
        for rank, host in enumerate(_RANKS):
            command = [
                str(fate_python()),
                "-m",
                "benchmarks.collective_rank",
                backend,
                init_method,
                str(rank),
                str(runs),
            ]
            command = network.on("broker" if is_local else host, [*command, *map(str, files)], Path(folder))
            own = {"FEDBUS_CONFIG": f"site-{host}.yaml", "GLOO_SOCKET_IFNAME": "lo" if is_local else "eth0"}
            ranks.append(subprocess.Popen(command, env=fedbus_environment() | own, stdout=subprocess.PIPE))
            stack.callback(ranks[-1].kill)
        while (codes := {each.poll() for each in ranks}) != {0}:
            if any(codes):
                raise RuntimeError(f"a rank failed over {backend}")
            time.sleep(0.5)
        return dict(json.loads(ranks[0].communicate()[0].splitlines()[-1]))


WORKLOADS = {"torch": report}
