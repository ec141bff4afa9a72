"""What the audit logs must show at the end of a run."""

import math

from federation import Party
from federation.audit.entries import Entry
from federation.audit.log import log_path
from federation.audit.verification import verify
from tests.simulation.excuses import Excuses
from tests.simulation.job import Transfer
from tests.simulation.scene import Scene
from tests.simulation.site import Site


class Audits:
    def __init__(self, scene: Scene, excuses: Excuses) -> None:
        self._scene, self._violate = scene, scene.scheduler.violate
        self._excuses = excuses
        self.published: set[tuple[Party, Party, str]] = set()
        """The sender, receiver and attempt of each slice."""
        self._sent_at: dict[tuple[Transfer, Party], float] = {}

    def on_sent(self, transfer: Transfer, receivers: tuple[Party, ...]) -> None:
        for receiver in receivers:
            self._sent_at.setdefault((transfer, receiver), self._scene.scheduler.now)

    def reloads_of(self, site: Site) -> int:
        return sum(each.content.count(b'"parties":') for each in site.volume.under("/audit/"))

    def check(self) -> None:
        scene = self._scene
        if scene.is_unsound:
            return
        logs = {site.party: verify(log_path(site.config), disk=site.volume.reader()).entries for site in scene.sites}
        whole = {site.party for site in scene.sites if site not in self._excuses.replaced | self._excuses.lost_power}
        outcomes = {
            (party, each.peer, each.transfer.attempt if each.transfer else each.attempt)
            for party, entries in logs.items()
            for each in entries
            if each.kind in ("send", "incomplete")
        }
        for sender, receiver, attempt in sorted(self.published):
            if sender in whole and (sender, str(receiver), attempt) not in outcomes:
                self._violate(f"the log of {sender} does not say what became of its slices for {receiver}")
        for site in scene.sites:
            for transfer in site.fetched if site not in self._excuses.replaced else ():
                if transfer.sender in whole:
                    self._check_transfer(transfer, site, logs)

    def _check_transfer(self, transfer: Transfer, site: Site, logs: dict[Party, list[Entry]]) -> None:
        def about(log: list[Entry], peer: Party, *kinds: str) -> list[Entry]:
            named = [each for each in log if each.kind in kinds and each.peer == str(peer)]
            return [each for each in named if ((each.transfer or each).name, (each.transfer or each).tag) == label]

        label, receiver, senders_log = (transfer.name, transfer.tag), site.party, logs[transfer.sender]
        received = {entry.transfer for entry in about(logs[receiver], transfer.sender, "receive")}
        receipts = {entry.transfer for entry in about(senders_log, receiver, "receipt")}
        if not receipts <= received or not (received or site in self._excuses.lost_power):
            self._violate(f"the log of {receiver} does not show that it received {transfer}")
        if not received <= {entry.transfer for entry in about(senders_log, receiver, "send")}:
            self._violate(f"the log of {transfer.sender} does not show that it sent {transfer}")
        if self._excuses.were_apart(transfer.sender, receiver):
            return
        if not about(senders_log, receiver, "receipt", "refusal"):
            self._violate(f"{transfer.sender} has no receipt for {transfer}")
        sent_at = self._sent_at.get((transfer, receiver), math.inf)
        is_sent_again = any(each.time.timestamp() > sent_at + 0.001 for each in about(senders_log, receiver, "send"))
        if is_sent_again and not about(senders_log, receiver, "refusal"):
            self._violate(f"{transfer} was lost after remote had returned, and nobody was told")
