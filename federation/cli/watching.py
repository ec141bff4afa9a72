"""`fedbus status --watch`. It reads the job's small report, and the journal only once the job has stopped."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from federation.audit.log import log_path
from federation.audit.runs import run_name
from federation.cli.board import Board, render
from federation.cli.options import NO_SESSION
from federation.cli.rates import Rates
from federation.cli.status_text import describe_party, describe_run, describe_transfers
from federation.cli.text import say, say_json
from federation.config import Config
from federation.errors import FederationError
from federation.protocol.rows import LOBBY
from federation.runtime.observing import Condition, Observer, look
from federation.runtime.sessions import running_sessions
from federation.runtime.status import JobStatus, add_report, read_status
from federation.staging.area import is_held, staging_folder
from federation.staging.journal import JOURNAL

_LOOKING_SECONDS, _LOGGING_SECONDS = 0.5, 5.0


def watch(config: Config, *, follows: bool, as_json: bool) -> None:
    """Until it is interrupted. With `follows`, it turns to a session that `fedbus run` makes up."""
    watcher, console = _Watcher(config, follows), Console(color_system=None)
    if as_json or not sys.stdout.isatty() or console.is_dumb_terminal:
        return _log(watcher, as_json)
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for board in watcher:
            live.update(Text("\n".join(render(board, datetime.now(UTC), *console.size))), refresh=True)


def _log(watcher: "_Watcher", as_json: bool) -> None:
    """A change of state is printed at once, other news every few seconds, and nothing while there is none."""
    printed, printed_at = None, -math.inf
    for board in watcher:
        states = board.heading, [(peer.party, peer.state) for peer in board.peers]
        progress = [(each.peer, each.name, each.tag, each.bytes, not each.stalled_seconds) for each in board.transfers]
        news = states, board.waits, progress, [peer.waits_for for peer in board.peers]
        is_due = time.monotonic() - printed_at >= _LOGGING_SECONDS
        if printed and (news == printed or (states == printed[0] and not is_due)):
            continue
        printed, printed_at, now = news, time.monotonic(), datetime.now(UTC)
        if as_json:
            say_json(msgspec.to_builtins({"time": now, **watcher.facts(), **board._asdict()}))
        else:
            for line in f"{now:%Y-%m-%d %H:%M:%S} UTC", *render(board, now), "":
                say(line)


class _Watcher:
    def __init__(self, config: Config, follows: bool) -> None:
        self._given, self._follows = config, follows
        self._turn_to(config.session)

    def __iter__(self) -> Iterator[Board]:
        while True:
            yield self._board()
            time.sleep(_LOOKING_SECONDS)

    def facts(self) -> dict[str, object]:
        session = None if self._config.session == NO_SESSION else self._config.session
        states = {"is_running": self._found.is_running, "is_responding": self._found.is_responding}
        return {"party": str(self._config.party), "session": session, **states}

    def _turn_to(self, session: str) -> None:
        self._config, self._observer, self._rates = replace(self._given, session=session), Observer(), Rates()
        self._folder, self._found = staging_folder(self._config), JobStatus()
        self._remains: tuple[list[int], list[str]] | None = None

    def _follow(self) -> None:
        given = self._given.session
        for session in running_sessions(self._given):
            if given in (session, NO_SESSION) or session.startswith(f"{given}-"):
                return self._turn_to(session)

    def _board(self) -> Board:
        if self._follows and not is_held(self._folder):
            self._follow()
        sight, found = look(self._observer, self._folder), JobStatus()
        self._found = found
        if (pulse := sight.report.pulse) is None:
            self._rates = Rates()
        if sight.condition is Condition.STOPPED:
            return Board(self._describe_remains(), [], [], [])
        found.is_running, found.is_responding = True, sight.is_responding
        add_report(found, self._config, sight.report)
        heading = list(describe_party(self._config, found))
        if pulse is None:
            return Board(heading, found.peers, [], [])
        if pulse.run:
            heading.append(
                "It is waiting to enter a run." if pulse.run == LOBBY else f"It is in run {run_name(pulse.run)}."
            )
        moving = self._rates.measure(pulse.activity.transfers, pulse.now)
        return Board(heading, found.peers, found.waits, moving, pulse.activity.more_transfers)

    def _describe_remains(self) -> list[str]:
        """It is read again only if a job has been at work since, however briefly."""
        if self._config.session == NO_SESSION:
            return [f"{self._config.party} is not running."]
        stamps = []
        for file in self._folder / JOURNAL, log_path(self._config):
            with suppress(FileNotFoundError):
                stamps.append(file.stat().st_mtime_ns)
        if self._remains is None or self._remains[0] != stamps:
            lines = [f"{self._config.party} is not running in session {self._config.session}."]
            try:
                (found := read_status(self._config)).is_running = False
                lines += [*describe_run(found), *describe_transfers(found)]
            except FederationError as error:
                lines.append(str(error))
            self._remains = stamps, lines
        return self._remains[1]
