"""What a relay costs: bytes uploaded, its memory, and the time for a backlog on the bus behind it."""

import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.sites import ARBITER, Broker, noise, open_sites
from federation import Federation
from mq_backends import Settings, Topic
from mq_backends.local import LocalBackend

_MIB = 1 << 20


def _answer(size: int, fed: Federation) -> None:
    fed.remote(None, "hello", 0, ARBITER)
    fed.remote((len(fed.get("model", 0, ARBITER)[0]), noise(size)), "update", 0, ARBITER)


def _uploaded(broker: Broker, clients: int, model_bytes: int, update_bytes: int = 0) -> int:
    """A round in which all clients answer at once. Returns the bytes on the arbiter's line, TLS and HTTP included."""
    with open_sites(broker, clients) as sites:
        for client in sites.clients:
            sites.start(client, partial(_answer, update_bytes))
        with sites.connect(ARBITER, np.inf) as fed:
            fed.get("hello", 0, sites.clients)
            fed.remote(noise(model_bytes), "model", 0, sites.clients)
            answers = {(size, len(update)) for size, update in fed.get("update", 0, sites.clients)}
            if answers != {(model_bytes, update_bytes)}:
                raise RuntimeError("a party received something else")
        return sites.line.uploaded


def _peak_mib(broker: Broker, work: Callable[[], object]) -> float:
    """All that is resident, the interpreter included."""
    process = Path("/proc", broker["options"]["pid"])
    (process / "clear_refs").write_text("5")
    work()
    return int(re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())[0]) / 1024


def _backlog_seconds(messages: int) -> tuple[float, float]:
    """To read them all, and then for each of 1,000 messages that come one by one."""
    topic, taken, arrived = Topic("backlog"), count(1), threading.Semaphore(0)
    with tempfile.TemporaryDirectory() as folder, closing(LocalBackend(Settings(url=Path(folder).as_uri()))) as bus:

        def take(_: bytes) -> bool:
            if next(taken) >= messages:
                arrived.release()
            return True

        for _ in range(messages):
            bus.publish(topic, b"message", keep=True)
        began = time.perf_counter()
        bus.subscribe(topic, take)
        arrived.acquire()
        read = time.perf_counter()
        for _ in range(1000):
            bus.publish(topic, b"message", keep=True)
            arrived.acquire()
        return read - began, (time.perf_counter() - read) / 1000


def costs(broker: Broker, runs: int) -> Iterator[str]:
    one, ten = (_uploaded(broker, clients, 64 * _MIB) for clients in (1, 10))
    yield f"Bytes uploaded for ten receivers of 64 MiB, against one: {ten / one:.3f}x"
    peak = _peak_mib(broker, lambda: _uploaded(broker, 1, 2560 * _MIB))
    yield f"The relay's memory with a value of 2.5 GiB: {peak:.0f} MiB"
    peak = _peak_mib(broker, lambda: _uploaded(broker, 300, 4 * _MIB, 4 * _MIB))
    yield f"The relay's memory with 300 sites, which each get and send 4 MiB at once: {peak:.0f} MiB"


def backlog(broker: Broker, runs: int) -> Iterator[str]:
    for messages in 10_000, 100_000:
        seconds, later = _backlog_seconds(messages)
        yield f"A backlog of {messages:,} on the bus: {seconds:.2f} s, and {later * 1e6:.0f} us for a later one"


WORKLOADS = {"relay-costs": costs, "backlog": backlog}
