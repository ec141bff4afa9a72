"""A Flower app on Flower's own runtime and on fedbus, and an event loop beside a large transfer."""

import asyncio
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.setups import list_at_relay
from benchmarks.sites import ARBITER, Broker, open_sites
from federation import connect_async
from tests.testbed.flower import run_on_flower

_APP = Path(__file__).parent / "flower_app"
_SIZE = 256 << 20
_VALUES: dict[str, Callable[[], Any]] = {
    "an array": lambda: np.frombuffer(os.urandom(_SIZE), np.float32),
    "256 bytes objects": lambda: [os.urandom(1 << 20) for _ in range(256)],
    "one bytes object": lambda: os.urandom(_SIZE),
}


def flower(broker: Broker, runs: int) -> Iterator[str]:
    """One run of each, whose rounds after the first give the median."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, fedbus = Path(scratch), [sys.executable, "-m", "federation.cli"]
        run_on_flower(_APP, 2, f'out="{folder}/theirs"', folder / "flower")
        init = ["init", "job", "--parties", f"{ARBITER},client:1,client:2", "--broker", broker["url"]]
        run = ["run", "job", "--", *fedbus, "flower", str(_APP), "--server", ARBITER, "-c", f'out="{folder}/ours"']
        environment = os.environ | {"XDG_STATE_HOME": scratch}
        if "tls" in broker:
            environment["SSL_CERT_FILE"] = broker["tls"]["ca"]
        subprocess.run([*fedbus, *init], cwd=folder, env=environment, check=True, capture_output=True)
        list_at_relay(broker, yaml.safe_load((folder / "job/federation.yaml").read_text())["parties"])
        subprocess.run([*fedbus, *run], cwd=folder, env=environment, check=True, capture_output=True)
        ours, theirs = (np.median(np.diff(json.loads((folder / name).read_text()))[1:]) for name in ("ours", "theirs"))
    yield f"A Flower round with 256 MiB: {ours:.1f} s, and {theirs:.1f} s on Flower's runtime ({theirs / ours:.1f}x)"


def event_loop(broker: Broker, runs: int) -> Iterator[str]:
    for name in _VALUES:
        stalls = [_stalls(broker, name) for _ in range(runs)]
        sides = [f"{statistics.median(side):.0f} ms (at worst {max(side):.0f})" for side in zip(*stalls, strict=True)]
        yield f"The loop's longest stall for 256 MiB as {name}, sender / receiver: {' / '.join(sides)}"


def _stalls(broker: Broker, name: str) -> list[float]:
    with open_sites(broker, 1) as sites, multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.starmap(_play, [(sites.config(party), name) for party in (ARBITER, *sites.clients)], 1)


def _play(config: dict[str, Any], name: str) -> float:
    value = _VALUES[name]() if config["party"] == ARBITER else None

    async def transfer() -> Any:
        async with connect_async(config) as fed:
            await fed.barrier(0)
            if value is None:
                return await fed.get("value", 0, fed.parties())
            await fed.remote(value, "value", 0, fed.parties())
            return await fed.flush()

    async def longest_stall() -> float:
        task, longest = asyncio.create_task(transfer()), 0.0
        while not task.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - began)
        await task
        return longest * 1000

    return asyncio.run(longest_stall())


WORKLOADS = {"flower": flower, "asyncio": event_loop}
