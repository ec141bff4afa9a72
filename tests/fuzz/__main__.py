"""`python -m tests.fuzz [--seconds N] [TARGET...]` runs each target in turn, and fails if any finds a fault."""

import re
import subprocess
import sys
from pathlib import Path

import click

from tests.fuzz import TARGETS

_OUTPUT = Path("build/fuzz")
_LIMITS = ["-max_len=16384", "-timeout=10", "-rss_limit_mb=1024"]


@click.command()
@click.option("--seconds", default=30, type=click.IntRange(1), show_default=True, help="For each target.")
@click.argument("targets", nargs=-1, type=click.Choice(TARGETS))
def main(seconds: int, targets: tuple[str, ...]) -> None:
    passed = [_run(target, seconds) for target in targets or TARGETS]
    sys.exit(not all(passed))


def _run(target: str, seconds: int) -> bool:
    corpus, log = _OUTPUT / target, _OUTPUT / f"{target}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    options = [*_LIMITS, f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-print_final_stats=1"]
    with log.open("wb") as output:
        command = [sys.executable, "-m", "tests.fuzz.harness", target, str(corpus), *options]
        passed = subprocess.run(command, stdout=output, stderr=output).returncode == 0
    executions = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    count = f"{int(executions[1]):,}" if executions else "uncounted"
    click.echo(f"{target}: {count} executions, {'no findings' if passed else f'FAILED, see {log}'}")
    return passed


main()
