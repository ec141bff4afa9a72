"""One process sends a set of Parquet files, and another writes it out: time and private memory, by size."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import federation
from federation import Table
from tests.testbed.memory import PeakGrowth, private_mib

_SENDER, _RECEIVER = "guest:9999", "host:10000"
_FILE_MB = 100
_FEATURES = 20
_ROW_BYTES = 186  # On disk. Random features do not compress.
_processes = multiprocessing.get_context("spawn")


@click.command()
@click.option("--mb", "sizes", multiple=True, type=click.IntRange(1), default=[500, 5000], show_default=True)
@click.option("--broker", metavar="URL", help="By default, the embedded bus.")
@click.option(
    "--folder", type=click.Path(exists=True, file_okay=False), help="Needs room for three times the largest size."
)
def main(sizes: list[int], broker: str | None, folder: str | None) -> None:
    click.echo("Parquet MB        rows  sender s  receiver s  sender MiB  receiver MiB")
    for mb in sizes:
        with tempfile.TemporaryDirectory(prefix="fedbus-", dir=folder) as scratch:
            click.echo(_measure(Path(scratch).absolute(), mb, broker))


def _measure(folder: Path, mb: int, broker: str | None) -> str:
    _make_files(folder / "in", mb)
    config = {
        "session": folder.name,
        "parties": [_SENDER, _RECEIVER],
        "unsealed": True,
        "state_dir": folder / "state",
        "broker": {"url": broker or (folder / "bus").as_uri()},
    }
    with ProcessPoolExecutor(2, _processes, max_tasks_per_child=1) as pool:
        sides = [pool.submit(_play, config, party, folder) for party in (_SENDER, _RECEIVER)]
        (send_seconds, send_mib), (receive_seconds, receive_mib) = [side.result() for side in sides]
    rows = _compare(folder / "in", folder / "out")
    size = sum(file.stat().st_size for file in (folder / "in").iterdir()) / 1e6
    return f"{size:10.0f} {rows:11,} {send_seconds:9.1f} {receive_seconds:11.1f} {send_mib:11.0f} {receive_mib:13.0f}"


def _make_files(folder: Path, mb: int) -> None:
    """Each file is one row group, so a reader that loads whole groups shows up."""
    folder.mkdir()
    random, first_id = np.random.default_rng(0), 0
    for start in range(0, mb, _FILE_MB):
        rows = min(_FILE_MB, mb - start) * 1_000_000 // _ROW_BYTES
        columns = {
            "id": pa.array(np.arange(first_id, first_id + rows)).cast(pa.string()),
            "tags": pa.ListArray.from_arrays(np.arange(rows + 1) * 3, random.integers(0, 1 << 20, rows * 3)),
            **{f"x{index}": random.random(rows) for index in range(_FEATURES)},
        }
        pq.write_table(pa.table(columns), folder / f"{start:08}.parquet", row_group_size=rows, use_dictionary=False)
        first_id += rows


def _play(config: dict[str, Any], party: str, folder: Path) -> tuple[float, float]:
    """Returns seconds, and the peak of the whole process's private memory."""
    with federation.connect(config, party=party) as fed:
        fed.remote(None, "ready", 0, fed.parties())
        fed.get("ready", 0, fed.parties())
        base, started = private_mib(), time.perf_counter()
        with PeakGrowth() as growth:
            if party == _SENDER:
                fed.remote(Table.read(folder / "in"), "table", 0, _RECEIVER)
                fed.flush()
            else:
                fed.get("table", 0, _SENDER)[0].write(folder / "out")
        seconds = time.perf_counter() - started
        fed.destroy()
    return seconds, base + growth.mib


def _compare(sent: Path, written: Path) -> int:
    rows = 0
    copies = sorted(written.iterdir())
    originals = sorted(sent.iterdir())
    # A lone file travels as four partitions.
    pairs = zip(originals, copies, strict=True) if len(originals) > 1 else [(originals[0], written)]
    for original, copy in pairs:
        if not (table := pq.read_table(original)).equals(pq.read_table(copy)):
            raise click.ClickException(f"{original.name} arrived changed")
        rows += table.num_rows
    return rows


if __name__ == "__main__":
    main()
