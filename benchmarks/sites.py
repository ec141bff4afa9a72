"""An arbiter with many clients, of which some are dead or behind slow lines. Everything is sealed and audited."""

import multiprocessing
import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import federation
from benchmarks.setups import list_at_relay
from federation import Federation
from federation.config.key_file import create_key_file
from mq_backends import find_backend
from tests.testbed.proxy import Proxy

ARBITER = "arbiter:0"
_MIB = 1 << 20
_ROUNDS = 3
_PATIENCE_SECONDS = 900

Broker = dict[str, Any]
_processes = multiprocessing.get_context("fork")


class Sites:
    """The clients are processes of their own, which are forked before this one connects."""

    def __init__(self, folder: Path, broker: Broker, clients: int, stack: ExitStack, **settings: Any) -> None:
        self.clients = [f"client:{number}" for number in range(1, clients + 1)]
        keys = {party: create_key_file(folder / f"{party}.key").public for party in [ARBITER, *self.clients]}
        members = [
            {"role": each.split(":")[0], "id": each.split(":")[1], "public_key": str(keys[each])} for each in keys
        ]
        list_at_relay(broker, members)
        self._shared = {"session": secrets.token_hex(4), "parties": members, "state_dir": folder, **settings}
        self._folder, self._broker, self._stack = folder, broker, stack
        self.processes: dict[str, Any] = {}

    def connect(self, party: str, bytes_per_second: float | None = None) -> Federation:
        broker = self._broker
        if bytes_per_second:
            self.line = self._stack.enter_context(closing(Proxy(broker["url"], bytes_per_second)))
            broker = broker | {"url": self.line.url}
        return federation.connect(self.config(party), broker=broker)

    def config(self, party: str) -> dict[str, Any]:
        return self._shared | {"party": party, "private_key": self._folder / f"{party}.key", "broker": self._broker}

    def start(self, client: str, play: Callable[[Federation], None], bytes_per_second: float | None = None) -> None:
        def run() -> None:
            with self.connect(client, bytes_per_second) as fed:
                play(fed)

        self.processes[client] = process = _processes.Process(target=run)
        process.start()
        self._stack.callback(process.join)
        self._stack.callback(process.kill)


@contextmanager
def open_sites(broker: Broker, clients: int, **settings: Any) -> Iterator[Sites]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield Sites(Path(folder), broker, clients, stack, **settings)


def noise(size: int) -> Any:
    return np.frombuffer(os.urandom(size), np.uint8)


def _answer(rounds: int) -> Callable[[Federation], None]:
    def play(fed: Federation) -> None:
        fed.remote(None, "hello", 0, ARBITER)
        for round_ in range(rounds):
            fed.remote(len(fed.get("model", round_, ARBITER)[0]), "answer", round_, ARBITER)

    return play


def _round(fed: Federation, round_: int, model: Any, to: list[str], awaited: list[str]) -> float:
    began = time.perf_counter()
    fed.remote(model, "model", round_, to)
    if fed.get("answer", round_, awaited) != [len(model)] * len(awaited):
        raise RuntimeError("a client received something else")
    return time.perf_counter() - began


def healthy_seconds(broker: Broker, fifth: str) -> float:
    """The median round of 32 MiB to five clients through a window of 8 MiB, until four of them have answered."""
    with open_sites(broker, 5, window="8MiB") as sites:
        *healthy, last = sites.clients
        for client in sites.clients:
            sites.start(client, _answer(5), 1e6 if (client, fifth) == (last, "slow") else None)
        fed, model = sites.connect(ARBITER), noise(32 * _MIB)
        fed.get("hello", 0, sites.clients)
        if fifth == "dead":
            sites.processes[last].kill()
        seconds = [_round(fed, round_, model, sites.clients, healthy) for round_ in range(5)]
        fed.abort("it is measured")
        return statistics.median(seconds)


def overtaking_seconds(broker: Broker, slow_end: str) -> float:
    """How long 1.1 MB takes right behind 30 MiB, when the line of the sender or of the receiver carries 1 MB/s."""
    with open_sites(broker, 1) as sites:
        sites.start(client := sites.clients[0], _answer(1), 1e6 if slow_end == "receiver" else None)
        fed = sites.connect(ARBITER, 1e6 if slow_end == "sender" else None)
        fed.get("hello", 0, client)
        fed.remote(noise(30 * _MIB), "earlier", 0, client)
        seconds = _round(fed, 0, noise(1_100_000), [client], [client])
        fed.abort("it is measured")
        return seconds


def thin_line_seconds(broker: Broker) -> float:
    """2 MiB to 16 clients over the arbiter's 100 KB/s, at default timeouts. Raises if anyone is taken for lost."""
    with open_sites(broker, 16) as sites:
        for client in sites.clients:
            sites.start(client, _answer(1))
        with sites.connect(ARBITER, 1e5) as fed:
            fed.get("hello", 0, sites.clients)
            return _round(fed, 0, noise(2 * _MIB), sites.clients, sites.clients)


def crowd(broker: Broker, clients: int) -> tuple[int, float]:
    """Three small rounds: all parties' messages, and the arbiter's processor seconds, from connecting to closing."""
    messages, everyone = _processes.Value("q", 0), _processes.Barrier(clients + 1)
    backend = find_backend(broker["url"].partition(":")[0])
    publish = backend.publish

    def counted(*arguments: Any, **options: Any) -> None:
        with messages.get_lock():
            messages.value += 1
        publish(*arguments, **options)

    def play(fed: Federation) -> None:
        everyone.wait(_PATIENCE_SECONDS)
        _answer(_ROUNDS)(fed)

    with open_sites(broker, clients) as sites, ExitStack() as stack:
        setattr(backend, "publish", counted)  # noqa: B010
        stack.callback(setattr, backend, "publish", publish)
        for client in sites.clients:
            sites.start(client, play)
        everyone.wait(_PATIENCE_SECONDS)
        began = time.process_time()
        with sites.connect(ARBITER) as fed:
            fed.get("hello", 0, sites.clients)
            for round_ in range(_ROUNDS):
                _round(fed, round_, noise(1000), sites.clients, sites.clients)
        seconds = time.process_time() - began
        for process in sites.processes.values():
            process.join(_PATIENCE_SECONDS)
            if process.exitcode != 0:
                raise RuntimeError("a client failed")
        return messages.value, seconds


def stragglers(broker: Broker, runs: int) -> Iterator[str]:
    cases = "healthy", "dead", "slow"
    results = [[healthy_seconds(broker, fifth) for fifth in cases] for _ in range(runs)]
    medians = [statistics.median(each) for each in zip(*results, strict=True)]
    for fifth, seconds in zip(cases, medians, strict=True):
        yield f"Four healthy receivers, with a {fifth} fifth: {seconds:.2f} s ({seconds / medians[0]:.2f}x)"
    for slow_end in "sender", "receiver":
        yield f"1.1 MB behind 30 MiB, with 1 MB/s at the {slow_end}: {overtaking_seconds(broker, slow_end):.1f} s"


def scale(broker: Broker, runs: int) -> Iterator[str]:
    results = [(*crowd(broker, 30), *crowd(broker, 300)) for _ in range(runs)]
    few, few_seconds, many, many_seconds = (statistics.median(each) for each in zip(*results, strict=True))
    yield f"Messages with 30 and 300 clients: {few:,.0f} and {many:,.0f} ({many / few:.1f}x)"
    ratio = many_seconds / few_seconds
    yield f"The arbiter's processor time: {few_seconds:.2f} s and {many_seconds:.2f} s ({ratio:.1f}x)"


def thin_line(broker: Broker, runs: int) -> Iterator[str]:
    yield f"2 MiB to 16 clients over 100 KB/s, with nobody taken for lost: {thin_line_seconds(broker):.0f} s"


WORKLOADS = {"stragglers": stragglers, "scale": scale, "thin-line": thin_line}
