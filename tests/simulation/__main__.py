"""Runs one seed after another, and prints the faults that were injected."""

import time
import traceback
from collections import Counter
from itertools import count

import click

from tests.simulation.plants import PLANTS, PLANTS_IN_RUNS, PLANTS_IN_SUMS
from tests.simulation.runs.world import WorldOfRuns, WorldOfSums
from tests.simulation.tasks import Violation
from tests.simulation.world import World

_WORLDS: dict[str, type[World | WorldOfRuns]] = {"connect": World, "join": WorldOfRuns, "sums": WorldOfSums}
_PLANTS = PLANTS | PLANTS_IN_RUNS | PLANTS_IN_SUMS


@click.command()
@click.option("--seed", default=0, show_default=True, help="The first.")
@click.option("--runs", type=int, help="Stop after this many seeds. By default, once there were enough faults.")
@click.option("--faults", default=100_000, show_default=True)
@click.option("--world", type=click.Choice(list(_WORLDS)), help="Only this kind. By default each seed makes all.")
@click.option("--trace", is_flag=True, help="Print each fault, error and log line as it happens.")
@click.option("--plant", type=click.Choice(list(_PLANTS)), help="Put this fault into the product. The run should fail.")
def main(seed: int, runs: int | None, faults: int, world: str | None, trace: bool, plant: str | None) -> None:
    if plant:
        click.get_current_context().with_resource(_PLANTS[plant]())
        world = world or ("connect" if plant in PLANTS else "join" if plant in PLANTS_IN_RUNS else "sums")
    injected, began = Counter[str](), time.process_time()
    for done, current in enumerate(count(seed), 1):
        for kind in [world] if world else _WORLDS:
            try:
                injected += _WORLDS[kind](current, click.echo if trace else None).run()
            except (Violation, Exception) as error:
                click.echo(error if isinstance(error, Violation) else traceback.format_exc())
                replay = f'make simulate ARGS="--world {kind} --seed {current} --runs 1 --trace"'
                raise click.ClickException(
                    f"seed {current} failed after {time.process_time() - began:.1f} s: {replay}"
                ) from None
        if done == runs or (runs is None and injected.total() >= faults):
            break
    for kind, times in injected.most_common():
        click.echo(f"{times:8,} {kind}")
    click.echo(
        f"{injected.total():,} faults in {done:,} seeds and {time.process_time() - began:.0f} s, and no promise broken"
    )


main()
