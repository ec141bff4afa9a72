"""A table from one party's Spark executors to another's, over the embedded bus, sealed.

Both parties use one cluster, and both connections are in this process, so its memory is that of both drivers.
"""

import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import federation
from federation import Federation, Table
from federation.config.key_file import create_key_file
from tests.testbed.memory import PeakGrowth
from tests.testbed.spark import driver_jvm_pid, local_cluster

_PARTIES = {"guest": "9999", "host": "10000"}
_WARM_UP_ROWS = 200_000
_FEATURES = 8


@click.command()
@click.option("--rows", "sizes", multiple=True, default=[2_000_000, 20_000_000], show_default=True)
@click.option("--partitions", default=16, show_default=True)
def main(sizes: list[int], partitions: int) -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        spark = stack.enter_context(local_cluster(Path(name, "spark")))
        guest, host = (stack.enter_context(federation.connect(each, engine=spark)) for each in _configs(Path(name)))
        click.echo(f"{'':10}{'rows':>12}{'MiB':>7}{'send s':>8}{'read s':>8}{'µs/row':>8}{'Python':>9}{'JVM':>6} MiB")
        for kind, (make, total) in _KINDS.items():
            for run, rows in enumerate([min(_WARM_UP_ROWS, *sizes), *sizes]):
                figures = _measure(spark, guest, host, make(spark, rows, partitions), total, rows, f"{kind}-{run}")
                if run:
                    click.echo(f"{kind:10}{rows:12,}{figures}")


def _measure(
    spark: Any, guest: Federation, host: Federation, data: Any, total: Callable[[Any], int], rows: int, tag: str
) -> str:
    """Sending lasts until `get` returns. Reading is a Spark job that decodes every row."""
    bytes_before, jvm_before = guest.stats()[host.party].bytes_sent, _jvm_private_mib(spark)
    with PeakGrowth() as growth:
        started = time.perf_counter()
        guest.remote(Table.from_spark(data), "rows", tag, host.party)
        (table,) = host.get("rows", tag, guest.party, engine=spark)
        sent = time.perf_counter()
        if total(table.to_spark()) != rows * (rows - 1) // 2:
            raise click.ClickException("the table arrived changed")
        read = time.perf_counter()
    table.release()
    mib = (guest.stats()[host.party].bytes_sent - bytes_before) / (1 << 20)
    times = f"{sent - started:8.1f}{read - sent:8.1f}{(read - started) / rows * 1e6:8.2f}"
    return f"{mib:7.0f}{times}{growth.mib:+9.0f}{_jvm_private_mib(spark) - jvm_before:+6.0f}"


def _jvm_private_mib(spark: Any) -> float:
    """A JVM seldom gives memory back, so the level after a run stands for its peak."""
    status = Path(f"/proc/{driver_jvm_pid(spark)}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) / 1024


def _configs(folder: Path) -> list[dict[str, Any]]:
    members = [
        {"role": role, "id": party_id, "public_key": str(create_key_file(folder / f"{role}.key").public)}
        for role, party_id in _PARTIES.items()
    ]
    shared = {"session": "benchmark", "parties": members, "broker": {"url": (folder / "bus").as_uri()}}
    return [
        shared | {"party": f"{role}:{party_id}", "private_key": folder / f"{role}.key", "state_dir": folder / role}
        for role, party_id in _PARTIES.items()
    ]


def _pairs(spark: Any, rows: int, partitions: int) -> Any:
    return spark.sparkContext.range(rows, numSlices=partitions).map(
        lambda key: (key, f"{key * 0x9E3779B97F4A7C15F39CC0605CEDC835 % (1 << 128):032x}")
    )


def _columns(spark: Any, rows: int, partitions: int) -> Any:
    features = [f"rand({index}) x{index}" for index in range(_FEATURES)]
    return spark.range(0, rows, 1, partitions).selectExpr("id", *features)


_KINDS: dict[str, tuple[Callable[[Any, int, int], Any], Callable[[Any], int]]] = {
    "RDD": (_pairs, lambda rdd: rdd.keys().sum()),
    "DataFrame": (_columns, lambda frame: frame.selectExpr("sum(id)").first()[0]),
}

if __name__ == "__main__":
    main()
