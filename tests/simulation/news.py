"""The first party sends editions with `supersede`, and the others follow the `latest` until they have the last."""

from typing import Any

from federation import Federation, FederationError, PolicyError, Table, TransferTimeoutError
from tests.simulation.calls import Calls
from tests.simulation.excuses import Excuses
from tests.simulation.faults import Faults
from tests.simulation.job import GET_SECONDS, NEWS_BYTES
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.tasks import Process


class News:
    def __init__(self, scene: Scene, site: Site, calls: Calls, excuses: Excuses, faults: Faults) -> None:
        self._scene, self._site, self._calls, self._excuses, self._faults = scene, site, calls, excuses, faults
        self._job, self._is_publisher = scene.job, site is scene.sites[0]

    def publish(self, fed: Federation, process: Process) -> None:
        """Any edition from the last planned one on is the end. A new process sends one, in case that one was lost."""
        site, job, chance = self._site, self._job, self._scene.chance
        if job.editions and self._is_publisher:
            last = max(job.editions, site.edition + 1)
            while site.edition < last and not site.leave_by:
                site.edition += 1
                news = job.news(site.edition)
                with self._calls.calling("sender", "remote") as errors:
                    fed.remote(news.value(), news.name, news.tag, news.receivers, supersede=True)
                last += bool(errors) and site.edition == last and not self._calls.gives_up("news")
                if job.has_egress and chance.random() < 0.5:
                    self._publish_forbidden(fed)
                process.sleep(chance.random() * 12 / job.editions)

    def follow(self, fed: Federation, process: Process) -> None:
        site, job, last = self._site, self._job, 0
        while not (self._is_publisher or site.edition >= job.editions or site.leave_by):
            with self._calls.calling("news", "latest") as errors:
                tag, value = fed.latest("news", job.parties[0], timeout=GET_SECONDS)
                if int(tag) <= last and not self._scene.is_unsound:
                    self._scene.scheduler.violate(f"latest gave {site.party} tag {tag} after tag {last}")
                last = int(tag)
                self._faults.strike_follower(site, is_last=last >= job.editions)
                process.sleep(self._scene.chance.random() * 3)  # A kill may come before the checkpoint.
                self.on_edition(tag, value)
            if errors and (self._calls.gives_up("news") or self._is_final(errors[0])):
                site.edition = job.editions
            elif errors:
                process.sleep(1)

    def on_edition(self, tag: str, value: Any) -> None:
        if not self._job.news(int(tag)).is_value(value):
            self._scene.scheduler.violate(f"{self._site.party} got a wrong edition {tag}")
        self._site.edition = max(self._site.edition, int(tag))

    def _publish_forbidden(self, fed: Federation) -> None:
        """It is found too large only while it is encoded, and must then have withdrawn nothing."""
        rows = ((number, self._scene.chance.randbytes(NEWS_BYTES // 4)) for number in range(12))
        with self._calls.calling("sender", "remote") as errors:
            fed.remote(Table.from_pairs(rows), "news", "forbidden", self._job.parties[1:], supersede=True)
        if not errors:
            self._scene.scheduler.violate("egress let a forbidden edition through")
        elif isinstance(errors[0], PolicyError):
            self._faults.count("refused by egress", self._site)

    def _is_final(self, error: FederationError) -> bool:
        """An error may say that the last edition is gone. Where its sender keeps it, that takes a further fault."""
        excuses, publisher = self._excuses, self._scene.sites[0]
        if "the staged value was" in str(error):
            return True
        if isinstance(error, TransferTimeoutError):
            return self._site in excuses.replaced and excuses.were_apart(self._site.party, publisher.party)
        if not (error.tag or "").isdigit():
            return False
        if int(error.tag or 0) < self._job.editions:  # It may have lost the word that later ones were given up.
            return publisher.has_sent_all and self._site in excuses.replaced
        is_gone = "state_dir has lost it" in str(error) or "no longer staged" in str(error)
        if is_gone and excuses.could_keep_news(self._site):
            self._scene.scheduler.violate(f"{self._site.party} was not sent the newest edition again: {error}")
        return is_gone or publisher.has_sent_all
