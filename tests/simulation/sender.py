"""The thread that sends a party's values until each is acknowledged, or cannot be."""

from collections import deque

from federation import (
    BrokerError,
    ConfigError,
    DuplicateTransferError,
    Federation,
    FederationError,
    Party,
    PeerLostError,
    TransferTimeoutError,
    UnsafePayloadError,
)
from tests.simulation.calls import Calls
from tests.simulation.checks import Checks
from tests.simulation.faults import Faults
from tests.simulation.job import GET_SECONDS, Kind, SourceError, Transfer
from tests.simulation.news import News
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.tasks import Process

_PASSING = BrokerError | ConfigError | PeerLostError | TransferTimeoutError | UnsafePayloadError
"""After these, the value is still on its way, or has arrived."""


class Sender:
    def __init__(self, scene: Scene, site: Site, calls: Calls, checks: Checks, faults: Faults, news: News) -> None:
        self._scene, self._site, self._calls = scene, site, calls
        self._checks, self._faults, self._news = checks, faults, news

    def run(self, fed: Federation, process: Process) -> None:
        site, scene, chance = self._site, self._scene, self._scene.chance
        mine = {(each.name, each.tag): each for each in scene.job.transfers if each.sender == site.party}
        unsent = deque((each, each.receivers) for each in mine.values())
        self._repeat_with_another_value(fed)
        self._news.publish(fed, process)
        while not site.leave_by:
            if unsent:
                transfer, receivers = unsent.popleft()
                if not (self._send(fed, transfer, receivers) or self._calls.gives_up(transfer)):
                    is_split = chance.random() < 0.3
                    unsent.extend([(transfer, (each,)) for each in receivers] if is_split else [(transfer, receivers)])
                    process.sleep(0.5)
                elif chance.random() < 0.5 and not (scene.is_calm() or transfer.name == "backlog"):
                    process.sleep(chance.random() * 4)
                continue
            is_last = scene.scheduler.now > scene.recovered_at  # A member that returns may be owed something.
            with self._calls.calling("sender", "flush") as errors:
                fed.flush(GET_SECONDS if scene.is_unsound else None, progress=self._calls.progress())
            if (is_last and not errors) or (errors and self._calls.gives_up("flush")):
                site.has_sent_all = not site.leave_by
                return
            for error in errors:
                is_refusal, failed = not isinstance(error, _PASSING), mine.get((error.name or "", error.tag or ""))
                if is_refusal and error.name == "news":
                    self._news.publish(fed, process)
                if is_refusal and error.peer and failed and not _is_final(failed, error):
                    unsent.append((failed, (error.peer,)))
            process.sleep(0.2 if errors else 2)

    def _send(self, fed: Federation, transfer: Transfer, receivers: tuple[Party, ...]) -> bool:
        scene = self._scene
        fails = transfer.kind is Kind.TABLE and not scene.is_calm() and scene.chance.random() < 0.2
        try:
            with self._calls.calling("sender", "remote", receivers) as errors:
                value = transfer.value(fails=fails)
                fed.remote(value, transfer.name, transfer.tag, receivers, progress=self._calls.progress())
        except SourceError:
            self._faults.count("a source raises")
            return False
        if not errors:
            self._checks.audits.on_sent(transfer, receivers)
        return not errors or (len(receivers) == 1 and _is_final(transfer, errors[0]))

    def _repeat_with_another_value(self, fed: Federation) -> None:
        """What a receiver has fetched was made by an earlier process, so this must send nothing."""
        site, scene = self._site, self._scene
        sent = [(each, other) for other in scene.sites for each in other.fetched if each.sender == site.party]
        if sent and not (scene.may_lose_data or scene.may_forget):
            transfer, other = scene.chance.choice(sent)
            for first_wins in True, False:
                with self._calls.calling("sender", "remote") as errors:
                    value = scene.chance.choice([0, print])
                    fed.remote(value, transfer.name, transfer.tag, other.party, first_wins=first_wins)
                is_refused = any(isinstance(error, DuplicateTransferError) for error in errors)
                if (is_refused if first_wins else not errors) and not self._checks.excuses.were_apart(
                    site.party, other.party
                ):
                    scene.scheduler.violate(f"another value for {transfer}, with {first_wins=}, raised {errors}")


def _is_final(transfer: Transfer, error: FederationError) -> bool:
    is_too_large = transfer.kind is Kind.OVERSIZED and "needs at least" in str(error)
    return is_too_large or isinstance(error, DuplicateTransferError)
