"""What several logs say of one run. Times are POSIX seconds, by the clock of the party that logged them."""

from collections.abc import Sequence
from dataclasses import dataclass

from federation.audit.reconciliation import reconcile
from federation.audit.report.incidents import Incident, find_incidents
from federation.audit.report.runs import Run, find_runs
from federation.audit.report.sums import Part, Sum, find_parts, find_sums
from federation.audit.report.transfers import Transfer, find_transfers
from federation.audit.report.waits import Wait, find_waits
from federation.audit.runs import choose_run, only_run
from federation.audit.verification import VerifiedLog
from federation.errors import ConfigError


@dataclass(frozen=True)
class History:
    logs: Sequence[VerifiedLog]
    transfers: list[Transfer]
    waits: list[Wait]
    sums: list[Sum]
    parts: list[Part]
    """Each party's part in each sum."""
    incidents: list[Incident]
    start: float
    seconds: float
    run: str
    runs: list[Run]
    """All of them, oldest first."""
    absent: list[str]
    """The parties whose logs have nothing of this run, and so are not among `logs`."""

    @property
    def other_runs(self) -> list[str]:
        return [each.id for each in self.runs if each.id != self.run]

    @property
    def has_runs(self) -> bool:
        return any(each.id for each in self.runs)


def read_history(logs: Sequence[VerifiedLog], wanted_run: str | None = None) -> History:
    """By default of the last run."""
    for log in logs:
        if not log.entries:
            raise ConfigError(f"{log.path} holds no records")
    runs = find_runs(logs)
    run = runs[-1].id if wanted_run is None else choose_run([each.id for each in runs], wanted_run)
    discrepancies = reconcile(logs) if len(logs) > 1 else []  # Only the whole logs show that a run was given up.
    logs = [only_run(log, run) for log in logs]
    logs, absent = [log for log in logs if log.entries], [log.party for log in logs if not log.entries]
    times = [entry.time.timestamp() for log in logs for entry in log.entries]
    parts = [part for log in logs for part in find_parts(log)]
    waits = [*(wait for log in logs for wait in find_waits(log)), *(wait for part in parts for wait in part.waits)]
    found = find_transfers(logs), waits, find_sums(parts), parts, find_incidents(logs, discrepancies)
    return History(logs, *found, min(times), max(times) - min(times), run, runs, absent)
