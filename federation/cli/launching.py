"""Runs several parties on this machine, and stops them all when one fails.

Each party leads a process group, so that its children are stopped with it.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import IO, NamedTuple

from federation.cli.failures import Failure, interrupts_deferred

_PATIENCE_SECONDS, _WAKING_SECONDS = 5.0, 0.2
_LONGEST_LINE_BYTES = 1 << 20

_Outcomes = queue.SimpleQueue[Exception | None]


class Launch(NamedTuple):
    party: str
    command: Sequence[str]
    environment: Mapping[str, str]


def run_together(launches: Sequence[Launch], latecomers: Callable[[], Sequence[Launch]] = list) -> None:
    """`latecomers` is asked a few times a second for more to start."""
    outcomes: _Outcomes = queue.SimpleQueue()
    width, printing = max(len(launch.party) for launch in launches), threading.Lock()
    players: list[_Player] = []
    ended = 0
    try:
        while launches or ended < len(players):
            for launch in launches:
                with interrupts_deferred():  # Or a process could be started and not be on the list.
                    players.append(_Player(launch, width, outcomes, printing))
                    players[-1].follow()
            ended += _has_one_ended(outcomes, players)
            launches = latecomers()
    finally:
        _stop(players, printing)


def _has_one_ended(outcomes: _Outcomes, players: Sequence["_Player"]) -> bool:
    """Raises if it has failed. The wait is short, since a signal that lands on another thread does not end it."""
    for player in players:
        player.signal(0)
    try:
        error = outcomes.get(timeout=_WAKING_SECONDS)
    except queue.Empty:
        return False
    if error:
        raise error
    return True


class _Player:
    def __init__(self, launch: Launch, label_width: int, outcomes: _Outcomes, printing: threading.Lock) -> None:
        self._party, self._outcomes, self._printing = launch.party, outcomes, printing
        self._label = f"{launch.party:{label_width}} | ".encode()
        self._has_group = True
        self.process = subprocess.Popen(
            launch.command,
            env={"PYTHONUNBUFFERED": "1", **launch.environment},  # Python holds back what it prints to a pipe.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        self.relays = [
            threading.Thread(target=self._relay, args=(pipe, ours.fileno()), daemon=True)
            for pipe, ours in [(self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr)]
        ]

    def follow(self) -> None:
        for thread in [self.watcher, *self.relays]:
            thread.start()

    def signal(self, number: int) -> None:
        """Once a group is seen empty it gets no more signals, since its id may pass to a stranger."""
        try:
            if self._has_group:
                os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):  # The latter is what macOS says of processes that have ended.
            self._has_group = False

    def _watch(self) -> None:
        status = self.process.wait()
        how = "exited with status" if status > 0 else "was killed by signal"
        self._outcomes.put(Failure(f"{self._party} {how} {abs(status)}") if status else None)

    def _relay(self, pipe: IO[bytes], descriptor: int) -> None:
        try:
            with open(descriptor, "wb", closefd=False) as ours:
                for line in iter(partial(pipe.readline, _LONGEST_LINE_BYTES), b""):
                    with self._printing:
                        ours.write(self._label + line.removesuffix(b"\n") + b"\n")
                        ours.flush()
        except OSError as error:
            self._outcomes.put(error)


def _stop(players: Sequence[_Player], printing: threading.Lock) -> None:
    relays = [relay for player in players for relay in player.relays]
    try:
        for player in players:
            player.signal(signal.SIGTERM)
        _join([*(player.watcher for player in players), *relays])
    finally:  # A second Ctrl-C skips the wait.
        with interrupts_deferred():
            for player in players:
                player.signal(signal.SIGKILL)
                player.process.wait()
    # A daemon that left its group may hold a pipe for ever. A pager that holds up our own output is waited for.
    while _join(relays) and printing.locked():
        pass


def _join(threads: Sequence[threading.Thread]) -> list[threading.Thread]:
    """Wait a while, and return the threads that have yet to end."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in filter(threading.Thread.is_alive, threads):  # One may never have started.
        thread.join(max(0, deadline - time.monotonic()))
    return [thread for thread in threads if thread.is_alive()]
