"""The thread that sends a party's values until each is acknowledged, or cannot be."""

from collections import deque
from typing import TYPE_CHECKING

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
from tests.simulation.job import GET_SECONDS, Kind, SourceError, Transfer
from tests.simulation.tasks import Process

if TYPE_CHECKING:
    from tests.simulation.site import Site

_PASSING = BrokerError | ConfigError | PeerLostError | TransferTimeoutError | UnsafePayloadError
"""After these, the value is still on its way, or has arrived."""


class Sender:
    def __init__(self, site: "Site") -> None:
        self._site, self._world = site, site.world
        self.is_done = False

    def run(self, fed: Federation, process: Process) -> None:
        site, world, chance = self._site, self._world, self._world.chance
        mine = {(each.name, each.tag): each for each in world.job.transfers if each.sender == site.party}
        unsent = deque((each, each.receivers) for each in mine.values())
        self._repeat_with_another_value(fed)
        site.news.publish(fed, process)
        while not site.leave_by:
            if unsent:
                transfer, receivers = unsent.popleft()
                if not (self._send(fed, transfer, receivers) or site.gives_up(transfer)):
                    is_split = chance.random() < 0.3
                    unsent.extend([(transfer, (each,)) for each in receivers] if is_split else [(transfer, receivers)])
                    process.sleep(0.5)
                elif chance.random() < 0.5 and not (world.is_calm() or transfer.name == "backlog"):
                    process.sleep(chance.random() * 4)
                continue
            is_last = world.scheduler.now > world.recovered_at  # A member that returns may be owed something.
            with site.calling("sender", "flush") as errors:
                fed.flush(GET_SECONDS if world.is_unsound else None, progress=site.progress())
            if (is_last and not errors) or (errors and site.gives_up("flush")):
                self.is_done = not site.leave_by
                return
            for error in errors:
                is_refusal, failed = not isinstance(error, _PASSING), mine.get((error.name or "", error.tag or ""))
                if is_refusal and error.name == "news":
                    site.news.publish(fed, process)
                if is_refusal and error.peer and failed and not _is_final(failed, error):
                    unsent.append((failed, (error.peer,)))
            process.sleep(0.2 if errors else 2)

    def _send(self, fed: Federation, transfer: Transfer, receivers: tuple[Party, ...]) -> bool:
        site, world = self._site, self._world
        fails = transfer.kind is Kind.TABLE and not world.is_calm() and world.chance.random() < 0.2
        try:
            with site.calling("sender", "remote", receivers) as errors:
                value = transfer.value(fails=fails)
                fed.remote(value, transfer.name, transfer.tag, receivers, progress=site.progress())
        except SourceError:
            world.faults.count("a source raises")
            return False
        if not errors:
            world.audits.on_sent(transfer, receivers)
        return not errors or (len(receivers) == 1 and _is_final(transfer, errors[0]))

    def _repeat_with_another_value(self, fed: Federation) -> None:
        """What a receiver has fetched was made by an earlier process, so this must send nothing."""
        site, world = self._site, self._world
        sent = [(each, other) for other in world.sites for each in other.receiver.fetched if each.sender == site.party]
        if sent and not (world.may_lose_data or world.may_forget):
            transfer, other = world.chance.choice(sent)
            for first_wins in True, False:
                with site.calling("sender", "remote") as errors:
                    value = world.chance.choice([0, print])
                    fed.remote(value, transfer.name, transfer.tag, other.party, first_wins=first_wins)
                is_refused = any(isinstance(error, DuplicateTransferError) for error in errors)
                if (is_refused if first_wins else not errors) and not world.checks.were_apart(site.party, other.party):
                    world.scheduler.violate(f"another value for {transfer}, with {first_wins=}, raised {errors}")


def _is_final(transfer: Transfer, error: FederationError) -> bool:
    is_too_large = transfer.kind is Kind.OVERSIZED and "needs at least" in str(error)
    return is_too_large or isinstance(error, DuplicateTransferError)
