"""The reference workloads, run between a guest and a host process over anything that can `put` and `get`.

FATE's environment imports this too, so it needs numpy alone.
"""

import itertools
import json
import multiprocessing
import queue
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tests.testbed.memory import PeakGrowth

ROUND_TRIPS, ARRAY_MIB, ROWS, COLUMNS, PARTITIONS = 500, 256, 200_000, 32, 4
BURST, TENSORS = 10_000, 1000
_SMALL = {"loss": 0.5}
_TIME_LIMIT_SECONDS = 600
_calls = itertools.count()


class Transport(Protocol):
    def put(self, name: str, step: int, value: Any) -> None: ...

    def get(self, name: str, step: int) -> Any: ...

    def table(self, rows: Any, *, columnar: bool) -> Any: ...

    def measure(self, value: Any) -> int:
        """The elements of a received array, or the rows of a received table, each of which it reads."""

    def close(self) -> None: ...


Opener = Callable[[str, str, str, Any], Transport]
"""Takes a session, a role, a scratch folder and the broker settings of each role."""


def main(open_transport: Opener) -> None:
    """Reads a workload and broker settings from the command line, and prints one line of JSON."""
    workload, brokers, session = sys.argv[1], json.loads(sys.argv[2]), f"bench{uuid.uuid4().hex[:8]}"
    reports: Any = multiprocessing.Queue()
    finished = multiprocessing.Barrier(2)
    processes = [
        multiprocessing.Process(
            target=_play, args=(open_transport, session, role, workload, brokers, reports, finished)
        )
        for role in ("guest", "host")
    ]
    for process in processes:
        process.start()
    results: list[dict[str, float]] = []
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    try:
        while len(results) < len(processes):
            try:
                results.append(reports.get(timeout=1))
            except queue.Empty:
                if any(process.exitcode for process in processes) or time.monotonic() > deadline:
                    sys.exit("a party failed or ran out of time")
        for process in processes:
            process.join(60)
    finally:
        for process in processes:
            process.kill()
    print(json.dumps(results[0] | results[1]))


def _play(opener: Opener, session: str, role: str, workload: str, brokers: Any, reports: Any, finished: Any) -> None:
    if workload == "calls":
        threading.setprofile(_count_call)
        sys.setprofile(_count_call)
    with tempfile.TemporaryDirectory() as folder:
        transport = opener(session, role, folder, brokers)
        reports.put((lead if role == "guest" else _follow)(transport, workload))
        finished.wait()
        transport.close()


def lead(transport: Transport, workload: str) -> dict[str, float]:
    """The guest's part."""
    if workload == "calls":
        return {"sender_calls": _calls_in(lambda step: _timed(transport, step, [_SMALL]))}
    if workload == "ping":
        return {"seconds": statistics.median(_timed(transport, step, [_SMALL])[0] for step in range(ROUND_TRIPS))}
    values, size = _values(transport, workload)
    with PeakGrowth() as growth:
        # The first pass creates the queues and is not counted.
        seconds, answer = [_timed(transport, step * len(values), values) for step in range(2)][-1]
    if answer != size:
        raise RuntimeError(f"the host received {answer} of {size}")
    return {"seconds": seconds, "sender_mib": growth.mib}


def _calls_in(round_trip: Callable[[int], object]) -> float:
    """Of Python functions on all threads, for each round trip. A first pass opens the way, and is not counted."""
    for step in range(ROUND_TRIPS):
        round_trip(step)
    before = next(_calls)
    for step in range(ROUND_TRIPS, 2 * ROUND_TRIPS):
        round_trip(step)
    return (next(_calls) - before) / ROUND_TRIPS


def _count_call(frame: Any, event: str, _argument: Any) -> None:
    if event == "call" and frame.f_globals.get("__package__") != __package__:  # The benchmark's own do not count.
        next(_calls)


def _values(transport: Transport, workload: str) -> tuple[list[Any], int]:
    """What one pass sends, and what the host must measure."""
    random = np.random.default_rng(0)
    if workload in ("array", "huge"):
        size = (ARRAY_MIB if workload == "array" else 10 * ARRAY_MIB) << 18
        return [random.random(size, dtype=np.float32)], size
    if workload == "burst":
        return [_SMALL] * BURST, BURST
    if workload == "tensors":
        import torch

        return [{f"layer{index}.weight": torch.rand(32, 32) for index in range(TENSORS)}], TENSORS
    return [transport.table(random.random((ROWS, COLUMNS)), columnar=workload == "arrow")], ROWS


def _timed(transport: Transport, first_step: int, values: list[Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    for step, value in enumerate(values, first_step):
        transport.put("value", step, value)
    answer = transport.get("answer", first_step)
    return time.perf_counter() - start, answer


def _follow(transport: Transport, workload: str) -> dict[str, float]:
    if workload == "calls":
        return {"receiver_calls": _calls_in(lambda step: transport.put("answer", step, transport.get("value", step)))}
    if workload == "ping":
        for step in range(ROUND_TRIPS):
            transport.put("answer", step, transport.get("value", step))
        return {}
    if workload == "tensors":
        import torch  # noqa: F401  Its import is no part of the transfer's memory.
    each = BURST if workload == "burst" else 1
    with PeakGrowth() as growth:
        for first in 0, each:
            values = (transport.get("value", step) for step in range(first, first + each))
            size = sum(len(value) if isinstance(value, dict) else transport.measure(value) for value in values)
            transport.put("answer", first, size)
    return {"receiver_mib": growth.mib}
