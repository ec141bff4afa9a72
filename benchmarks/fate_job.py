"""Times the job in `fate_parties` over FATE's own RabbitMQ transport and over sealed fedbus, in turn."""

import json
import math
import os
import secrets
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import click

from federation.config.key_file import create_key_file, read_key_file
from tests.testbed.fate import fate_python, fedbus_environment
from tests.testbed.rabbitmq import RabbitNode

IDS = {"guest": "9999", "host": "10000", "arbiter": "10000"}
PARTIES = {role: f"{role}:{party_id}" for role, party_id in IDS.items()}
WEIGHT_TOLERANCE = 1e-6
"""Weights are float32, and FATE's random keys decide the order in which rows are summed."""

_TIME_LIMIT_SECONDS = 300
_PROGRAM = ("benchmarks.fate_parties",)
_BASELINE = "FATE's transport, RabbitMQ"
_CLOCKS = {"seconds": "Once the federation is open", "seconds_with_opening": "With importing and opening it"}

ByRole = dict[str, dict[str, Any]]


@click.command()
@click.option("--runs", default=3, show_default=True, type=click.IntRange(min=1))
def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        node = RabbitNode(folder / "rabbitmq", frugal=False)
        stack.callback(node.kill)
        node.start()
        contenders: dict[str, Callable[[], ByRole]] = {
            _BASELINE: lambda: run("fate", fate_settings(node)),
            "fedbus, RabbitMQ": lambda: run("fedbus", _sealed_settings(node.url, folder)),
            "fedbus, embedded bus": lambda: run("fedbus", _sealed_settings((folder / "bus").as_uri(), folder)),
        }
        results: dict[str, list[ByRole]] = {contender: [] for contender in contenders}
        for contender in list(contenders) * runs:
            results[contender].append(result := contenders[contender]())
            click.echo(f"{contender}: {_seconds(result):.1f} s", err=True)
            if not _agree(result, results[_BASELINE][0]):
                raise click.ClickException(f"{contender} gave other rows or weights than the first run")
    _report(results)


def fate_settings(node: RabbitNode) -> ByRole:
    session = _new_session()
    # Left to FATE, both ends create their virtual host at once. One may then fail to declare its queues, and hang.
    for pair in combinations(sorted(IDS.items()), 2):
        node.admin("PUT", f"vhosts/{'-'.join([session, *pair[0], *pair[1]])}")
    shared = {"session": session, "parties": list(PARTIES.values())}
    broker = {"port": node.port, "admin_port": node.admin_port}
    return {role: {**shared, **broker, "party": party} for role, party in PARTIES.items()}


def run(transport: str, settings: ByRole, program: Sequence[str] = _PROGRAM) -> ByRole:
    with running(transport, settings, program) as result:
        return result()


@contextmanager
def running(transport: str, settings: ByRole, program: Sequence[str] = _PROGRAM) -> Iterator[Callable[[], ByRole]]:
    """Starts the job over "fate" or "fedbus", and yields a function that waits for each role's result.

    `program` is the module that plays the parties, and its first arguments.
    """
    python = [str(fate_python()), "-Wignore"]  # FATE draws warnings from pandas and torch in every task.
    command = [*python, "-m", *program, transport, json.dumps(settings, default=str)]

    def result() -> ByRole:
        if process.wait(_TIME_LIMIT_SECONDS):
            raise RuntimeError(f"the job failed over {transport}; its standard error says why")
        output.seek(0)
        return dict(json.loads(output.readlines()[-1]))

    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, env=fedbus_environment(), start_new_session=True)
        try:
            yield result
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _sealed_settings(url: str, folder: Path) -> ByRole:
    session = _new_session()
    keys = {role: folder / f"{session}-{role}.key" for role in IDS}
    for file in keys.values():
        create_key_file(file)
    members = [{"role": role, "id": IDS[role], "public_key": str(read_key_file(keys[role]).public)} for role in IDS]
    shared = {"session": session, "parties": members, "state_dir": folder / "state", "broker": {"url": url}}
    return {role: {**shared, "party": party, "private_key": keys[role]} for role, party in PARTIES.items()}


def _new_session() -> str:
    return f"job{secrets.token_hex(4)}"


def _agree(one: ByRole, other: ByRole) -> bool:
    return all(
        one[role]["rows"] == other[role]["rows"]
        and math.dist(one[role]["weights"], other[role]["weights"]) <= WEIGHT_TOLERANCE
        for role in ("guest", "host")
    )


def _seconds(result: ByRole, clock: str = "seconds") -> float:
    """The slowest party's, until it has its model."""
    return float(max(party[clock] for party in result.values()))


def _report(results: Mapping[str, list[ByRole]]) -> None:
    for clock, title in _CLOCKS.items():
        seconds = {contender: [_seconds(result, clock) for result in runs] for contender, runs in results.items()}
        click.echo(f"\n| {title} | Median | Range | Share of FATE's time |\n|---|---|---|---|")
        for contender, runs in seconds.items():
            median = statistics.median(runs)
            share = median / statistics.median(seconds[_BASELINE])
            click.echo(f"| {contender} | {median:.1f} s | {min(runs):.1f} to {max(runs):.1f} s | {share:.0%} |")


if __name__ == "__main__":
    main()
