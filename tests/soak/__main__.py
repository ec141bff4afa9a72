"""Starts the broker and the parties, injects the faults, and judges the outcome."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import click
import yaml

from federation.config.key_file import create_key_file
from tests.soak.brokers import CHOICES, Brokers
from tests.testbed.servers import wait_until

_FAULT_WEIGHTS = {"party killed": 85, "connections reset": 12, "broker killed": 1.5, "broker wiped": 1.5}
_RELAY_FAULT_WEIGHTS = _FAULT_WEIGHTS | {"relay killed": 30}
_MAY_GROW_BY = {"memory MiB": 16, "descriptors": 8, "threads": 2, "staged files": 8}
_ARBITER = "arbiter:0"


class Soak:
    def __init__(self, folder: Path, broker: str, size: int, seconds: float, stack: ExitStack) -> None:
        self._folder, self._deadline = folder, time.monotonic() + seconds
        self.parties = [_ARBITER, *(f"host:{number}" for number in range(1, size))]
        members = [
            {"role": role, "id": number, "public_key": str(create_key_file(folder / f"{role}:{number}.key").public)}
            for role, number in (party.split(":") for party in self.parties)
        ]
        job = {"session": "soak", "parties": members, "max_message_size": "256KiB", "window": "1MiB"}
        self.brokers = Brokers(folder, broker, members, stack)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        for number, party in enumerate(self.parties):
            (folder / f"{party}.yaml").write_text(yaml.safe_dump(job | {"broker": self.brokers.settings(number)}))
            self._start(party)
            stack.callback(self._kill, party)

    def rounds(self) -> int:
        """Also fails the soak if a party has failed, or time is up."""
        for party, process in self._processes.items():
            if process.poll():
                raise click.ClickException(f"{party} failed:\n{(self._folder / f'{party}.log').read_text()[-3000:]}")
        if time.monotonic() > self._deadline:
            raise click.ClickException(f"out of time:\n{(self._folder / f'{_ARBITER}.log').read_text()[-3000:]}")
        checkpoint = self._folder / f"{_ARBITER}.round"
        return int(checkpoint.read_text()) if checkpoint.exists() else 0

    def await_round(self, number: int) -> None:
        wait_until(lambda: self.rounds() >= number, f"round {number}", seconds=float("inf"))

    def inject(self, fault: str, chance: random.Random) -> None:
        if fault == "party killed":
            party = _ARBITER if chance.random() < 0.1 else chance.choice(self.parties)
            self._kill(party)
            self._start(party)
        else:
            self.brokers.inject(fault, chance)

    def finish(self) -> None:
        (self._folder / "stop").touch()
        processes = self._processes.values()
        wait_until(lambda: self.rounds() and all(each.poll() == 0 for each in processes), "the end", float("inf"))

    def samples(self) -> list[dict[str, float]]:
        file = self._folder / f"{_ARBITER}.samples"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def _start(self, party: str) -> None:
        with (self._folder / f"{party}.log").open("ab") as log:
            command = [sys.executable, "-m", "tests.soak.party", str(self._folder), party]
            self._processes[party] = subprocess.Popen(command, stdout=log, stderr=log)

    def _kill(self, party: str) -> None:
        self._processes[party].kill()
        self._processes[party].wait()


@click.command()
@click.option("--broker", type=click.Choice(CHOICES), default="rabbitmq", show_default=True)
@click.option("--parties", type=click.IntRange(2), default=10, show_default=True)
@click.option("--faults", default=1000, show_default=True, help="With 0, check that nothing grows instead.")
@click.option("--rounds", default=1, show_default=True, help="The fewest rounds to run.")
@click.option("--seconds", default=3600, show_default=True, help="Fail if the job takes longer.")
@click.option("--seed", default=0, show_default=True)
def main(broker: str, parties: int, faults: int, rounds: int, seconds: int, seed: int) -> None:
    chance, began = random.Random(seed), time.monotonic()
    weights = _RELAY_FAULT_WEIGHTS if "relay" in broker else _FAULT_WEIGHTS
    plan = chance.choices(list(weights), list(weights.values()), k=faults)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        soak = Soak(Path(folder), broker, parties, seconds, stack)
        for number, fault in enumerate(plan):
            # Faults come in threes, so that they overlap; between them the job must get on.
            if number % 3 == 0:
                soak.await_round(soak.rounds() + 1)
            time.sleep(chance.random() / 5)
            soak.inject(fault, chance)
        soak.await_round(max(rounds, soak.rounds() + 2))
        topics = [topic for topic in soak.brokers.node.topics() if "soak" in topic]
        soak.finish()
        click.echo(f"{soak.rounds()} rounds of {parties} parties in {time.monotonic() - began:.0f} s")
        click.echo(f"{soak.rounds() * (parties - 1) * 2} values, each with the right digest")
        click.echo(f"faults: {dict(Counter(plan))}; topics before the last rounds: {len(topics)}")
        if not faults:
            _check_flat(soak.samples())


def _check_flat(samples: list[dict[str, float]]) -> None:
    if len(samples) < 4:
        raise click.ClickException("run 2,000 rounds or more to see whether anything grows")
    warm, last = samples[1], samples[-1]
    for each in warm, samples[len(samples) // 2], last:
        click.echo(f"the arbiter: {each}")
    if grown := [what for what, slack in _MAY_GROW_BY.items() if last[what] > warm[what] + slack]:
        raise click.ClickException(f"these grew: {', '.join(grown)}")


main()
