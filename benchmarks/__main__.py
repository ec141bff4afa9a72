"""Runs every contender in turn, several times over, and prints medians and ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks import apps, collectives, relay, rounds, sites, sums
from benchmarks.chart import draw
from benchmarks.setups import SETUPS, Brokers
from tests.testbed.fate import fate_python, fedbus_dependencies
from tests.testbed.flare import flare_python

REFERENCE = ["ping", "burst", "array", "pairs", "arrow"]
WORKLOADS = [*REFERENCE, "tensors", "huge"]
_FURTHER = {
    "rabbitmq": ["calls", "huge", "stragglers", "scale", "round", "flower", "asyncio", "sums", "torch"],
    "embedded": ["backlog"],
    "relay": ["flower", "relay-costs"],
}
"""By setup. Others run them only if they are asked for by name."""
_COMPARED = [
    ("relay", "ping", "rabbitmq"),
    ("relay", "array", "rabbitmq"),
    ("relay-50ms", "array", "relay"),
    ("relay-50ms-up", "array", "relay"),
]
"""A setup, a workload, and the earlier setup whose speed it is given as a share of."""
_REPORTS = sites.WORKLOADS | apps.WORKLOADS | relay.WORKLOADS | sums.WORKLOADS | collectives.WORKLOADS
_CAN_RUN = {
    "fedbus": WORKLOADS,
    "fate": ["ping", "array", "pairs", "tensors"],
    "flare": ["ping", "array"],
    "bare": ["ping", "burst", "array"],
}
_LABELS = {"fedbus": "fedbus", "fate": "FATE", "flare": "FLARE", "bare": "bare client"}

Results = dict[tuple[str, str], list[dict[str, float]]]


@click.command()
@click.option("--setup", "setups", multiple=True, default=list(SETUPS), type=click.Choice(list(SETUPS)))
@click.option("--workload", "named", multiple=True, type=click.Choice([*WORKLOADS, *_REPORTS, "calls", "round"]))
@click.option("--contender", "contenders", multiple=True, default=list(_CAN_RUN), type=click.Choice(list(_CAN_RUN)))
@click.option("--runs", default=3, show_default=True)
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the figures on RabbitMQ into this SVG file.")
@click.option("--weights", default=400_000, show_default=True, help="For `round`: the most to take of each tensor.")
def main(
    setups: list[str], named: list[str], contenders: list[str], runs: int, chart: Path | None, weights: int
) -> None:
    ours: dict[tuple[str, str], float] = {}
    for setup in setups:
        results: Results = defaultdict(list)
        chosen = named or REFERENCE + _FURTHER.get(setup, [])
        workloads = [name for name in chosen if name in WORKLOADS]
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            brokers = SETUPS[setup](Path(folder), stack)
            for workload in workloads * runs:
                for contender in contenders:
                    if workload in _CAN_RUN[contender] and _runs_on(contender, setup):
                        results[workload, contender].append(_run(contender, workload, brokers))
                        click.echo(f"{setup} {workload} {contender} {results[workload, contender][-1]}", err=True)
            medians = {workload: _medians(workload, results) for workload in workloads}
            _report(setup, medians, results)
            ours |= {(setup, workload): each["fedbus"] for workload, each in medians.items() if "fedbus" in each}
            for name, workload, other in _COMPARED:
                if name == setup and {(name, workload), (other, workload)} <= ours.keys():
                    share = ours[other, workload] / ours[name, workload]
                    click.echo(f"`{workload}` has {share:.0%} of its speed on {other}.")
            for name in [name for name in chosen if name in _REPORTS]:
                for line in _REPORTS[name](brokers["guest"]["broker"], runs):
                    click.echo(line)
            if "calls" in chosen:
                click.echo(f"A round trip takes {sum(_run('fedbus', 'calls', brokers).values()):,.0f} Python calls.")
            if "round" in chosen:
                rivals = [_LABELS[name] for name in ("fate", "flare") if name in contenders and _runs_on(name, setup)]
                for line in rounds.report(brokers["guest"]["broker"], weights, rivals):
                    click.echo(line)
        if chart and setup == "rabbitmq":
            chart.write_text(draw({name: medians[name] for name in medians if name in REFERENCE}))


def _runs_on(contender: str, setup: str) -> bool:
    return (
        contender == "fedbus"
        or setup == "rabbitmq"
        or (contender == "bare" and setup.startswith(("rabbitmq", "pulsar")))
    )


def _run(contender: str, workload: str, brokers: Brokers) -> dict[str, float]:
    python, environment = Path(sys.executable), dict(os.environ)
    if contender == "flare":
        python = flare_python()
    elif contender == "fate":
        python = fate_python()
    elif workload == "tensors":  # FATE's environment has PyTorch.
        python, environment["PYTHONPATH"] = fate_python(), str(fedbus_dependencies())
    command = [str(python), "-m", f"benchmarks.{contender}_peer", workload, json.dumps(brokers)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], env=environment)
    if run.returncode:
        raise click.ClickException(f"{contender} failed on {workload}:\n{run.stderr[-3000:]}")
    return dict(json.loads(run.stdout.splitlines()[-1]))


def _medians(workload: str, results: Results) -> dict[str, float]:
    """By label. FATE has one kind of table."""
    keys = {name: ("pairs" if (workload, name) == ("arrow", "fate") else workload, name) for name in _LABELS}
    return {
        _LABELS[name]: statistics.median(run["seconds"] for run in results[key])
        for name, key in keys.items()
        if key in results
    }


def _report(setup: str, medians: dict[str, dict[str, float]], results: Results) -> None:
    if not medians:
        return
    labels = [label for label in _LABELS.values() if any(label in seconds for seconds in medians.values())]
    click.echo(f"\n| {setup} | {' | '.join(labels)} | MiB, sender / receiver |\n{'|---' * (len(labels) + 2)}|")
    for workload, seconds in medians.items():
        cells = [_cell(label, seconds) for label in labels]
        runs = [run for run in results[workload, "fedbus"] if "sender_mib" in run]
        peaks = [f"{max(run[side] for run in runs):.0f}" for side in ("sender_mib", "receiver_mib") if runs]
        click.echo(f"| `{workload}` | {' | '.join(cells)} | {' / '.join(peaks)} |")
    if all("fedbus" in medians.get(name, ()) for name in ("array", "huge")):
        click.echo(f"`huge` takes {medians['huge']['fedbus'] / medians['array']['fedbus']:.1f}x the time of `array`.")


def _cell(label: str, seconds: dict[str, float]) -> str:
    if label not in seconds:
        return ""
    time = f"{seconds[label] * 1000:,.1f} ms" if seconds[label] < 0.1 else f"{seconds[label]:.2f} s"
    if label == "fedbus" or "fedbus" not in seconds:
        return time
    ratio = seconds[label] / seconds["fedbus"]
    return f"{time} ({ratio:.0%})" if label == _LABELS["bare"] else f"{time} ({ratio:.2f}x)"


main()
