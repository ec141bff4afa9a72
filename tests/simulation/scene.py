"""What a world of `connect` consists of. The programs and the faults change it, and the checks read it."""

import math
from collections.abc import Callable

from federation import Party
from federation.runtime.addressing import Topics
from federation.wire.frames import Lane
from tests.simulation.job import SESSION, Job
from tests.simulation.operators import Operators
from tests.simulation.site import Site
from tests.simulation.stage import Stage
from tests.simulation.tasks import Process


class Scene(Stage):
    def __init__(self, seed: int, on_trace: Callable[[str], None] | None) -> None:
        super().__init__(seed, on_trace)
        self.job = Job.draw(self.chance)
        self.may_lose_data = self.chance.random() < 0.2
        self.may_forget = self.chance.random() < 0.7
        """Whether a party may lose its disk, or its last records to a power cut."""
        self.is_unsound = False
        """Whether a party's records were damaged, or lost under `fsync: false`. Few promises hold after that."""
        self.calm_at = self.recovered_at = self.scheduler.now + self.chance.choice([10, 20, 40])
        self.failures: dict[Process, str] = {}
        """The processes whose connections have ended for good, with what they logged."""
        self.operators = Operators(self.job)
        self.sites = [Site(self, party, self.job) for party in self.job.parties]
        topics = Topics(SESSION)
        self.readers = {topics[site.party, lane].name: site for site in self.sites for lane in Lane}
        self.has_done_job, self.done_at = False, math.inf

    def site_of(self, party: Party | None) -> Site:
        return next(site for site in self.sites if site.party == party)

    def is_done(self, site: Site) -> bool:
        # A receiver that has given up on a lost value may hold its senders back for good.
        has_sent_all = site.has_sent_all or (self.is_unsound and site.fed is not None)
        return has_sent_all and not (site.unfetched or site.leave_by) and site.edition >= self.job.editions
