"""The thread that fetches a party's values, by `get`, `gather`, `as_completed` and `incoming`."""

from typing import Any

from federation import Federation, FederationError, LimitError, Party
from tests.simulation.calls import Calls
from tests.simulation.checks import Checks
from tests.simulation.job import GET_SECONDS, Kind, Transfer
from tests.simulation.news import News
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.tasks import Process


class Receiver:
    def __init__(self, scene: Scene, site: Site, calls: Calls, checks: Checks, news: News) -> None:
        self._scene, self._site, self._calls, self._checks, self._news = scene, site, calls, checks, news
        self._by_label: dict[object, Transfer] = {(each.sender, each.name, each.tag): each for each in site.unfetched}
        self._has_restarted_to_serve = False

    def run(self, fed: Federation, process: Process) -> None:
        site, scene, chance = self._site, self._scene, self._scene.chance
        while site.unfetched and not site.leave_by:
            if not scene.is_calm() and chance.random() < (0.02 if site.unfetched[0].name == "backlog" else 0.3):
                site.unfetched.rotate(-chance.randrange(4))
                process.sleep(chance.random() * 4)
                if site.fetched:
                    self._fetch_again(fed)
            if chance.random() < 0.1:
                self._take_any(fed, chance.choice([0, 2]))
            else:
                self._fetch_next(fed, process)
        if not site.leave_by:
            with self._calls.calling("receiver", "barrier"):
                fed.barrier("end", scene.job.parties, timeout=2)
        while not (site.leave_by or scene.has_done_job):  # What it has given up on may still come, and need room.
            self._take_any(fed, 0)
            process.sleep(3)

    def serve_to_the_end(self, fed: Federation, process: Process) -> None:
        """It is killed after the others have closed, and must still know that they have."""
        site, others = self._site, [each for each in self._scene.sites if each is not self._site]
        while not all(each.is_finished and each.process.is_dead for each in others):
            self._take_any(fed, 0, "main")
            process.sleep(1)
        process.sleep(3)
        if not self._has_restarted_to_serve:
            self._has_restarted_to_serve = True
            site.kill(away=1)
        process.check()
        with self._calls.calling("main", "incoming") as errors:
            for arrived in fed.incoming([each.party for each in others]):
                self._on_arrived(*arrived)
        if errors and self._checks.excuses.were_lines_sound(self._scene.done_at):
            self._scene.scheduler.violate(f"{site.party} does not know that its clients have closed: {errors[0]}")

    def _fetch_next(self, fed: Federation, process: Process) -> None:
        site, first = self._site, self._site.unfetched[0]
        alike = [each for each in site.unfetched if (each.name, each.tag) == (first.name, first.tag)]
        wanted = {each.sender: each for each in alike[: self._scene.chance.choice([1, 5])]}
        were_uncertain = site.maybe_fetched & set(wanted.values())
        site.maybe_fetched.update(wanted.values())
        with self._calls.calling("receiver", "get", tuple(wanted)) as errors:
            self._fetch(fed, first.name, first.tag, wanted)
        if errors:
            site.maybe_fetched -= set(wanted.values()) - were_uncertain
            self._on_error(wanted, errors[0])
            process.sleep(0.2)

    def _fetch(self, fed: Federation, name: str, tag: str, wanted: dict[Party, Transfer]) -> None:
        chance, senders = self._scene.chance, list(wanted)
        options: Any = {"timeout": GET_SECONDS, "progress": self._calls.progress()}
        if (method := chance.random()) < 0.15:
            for sender, value in fed.as_completed(name, tag, senders, **options):
                self._on_value(wanted[sender], value)
        elif method < 0.35:
            at_least, options["timeout"] = chance.randint(0, len(senders)), chance.choice([0, 2, GET_SECONDS])
            with self._checks.space.gathering(self._site, list(wanted.values()), at_least):
                answers = fed.gather(name, tag, senders, at_least=at_least, **options)
            for sender, value in answers.items():
                self._on_value(wanted[sender], value)
        else:
            for sender, value in zip(senders, fed.get(name, tag, senders, **options), strict=True):
                self._on_value(wanted[sender], value)

    def _fetch_again(self, fed: Federation) -> None:
        transfer = self._scene.chance.choice(self._site.fetched)
        with self._calls.calling("receiver", "get again"):
            (value,) = fed.get(transfer.name, transfer.tag, transfer.sender, timeout=0)
            self._checks.on_value(self._site, transfer, value)

    def _take_any(self, fed: Federation, timeout: float, thread: str = "receiver") -> None:
        """A value that cannot be decoded is passed over, and a kill may come just as one is returned."""
        site, were_uncertain = self._site, set(self._site.maybe_fetched)
        site.maybe_fetched.update(site.unfetched)
        with self._calls.calling(thread, "incoming"):
            for arrived in fed.incoming(self._scene.job.parties, timeout=timeout):
                self._on_arrived(*arrived)
        if site not in self._checks.excuses.has_damaged_values:
            site.maybe_fetched = were_uncertain | {each for each in site.unfetched if each.kind is Kind.UNSAFE}

    def _on_arrived(self, sender: Party, name: str, tag: str, value: Any) -> None:
        if name == "news":
            self._news.on_edition(tag, value)
        else:
            self._on_value(self._by_label[sender, name, tag], value)

    def _on_value(self, transfer: Transfer, value: Any) -> None:
        self._checks.on_value(site := self._site, transfer, value)
        if transfer in site.unfetched:
            site.fetched.append(transfer)
            site.unfetched.remove(transfer)

    def _on_error(self, wanted: dict[Party, Transfer], error: FederationError) -> None:
        site = self._site
        site.unfetched.rotate(-1)
        if "before its sender began again" in str(error):  # It is about an earlier call's value.
            return self._checks.on_contested(site, self._by_label.get((error.peer, error.name, error.tag)), error)
        transfer = wanted.get(error.peer) or next(iter(wanted.values()))
        if transfer in site.unfetched and (
            self._checks.is_final(site, transfer, error) or self._calls.gives_up(transfer)
        ):
            site.unfetched.remove(transfer)
        elif isinstance(error, LimitError) and "staging is full" in str(error):
            self._calls.on_full_staging()
