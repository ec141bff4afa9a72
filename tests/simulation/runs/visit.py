"""One process's time in a run. It makes the program's calls, and tells the checks of each."""

from typing import Any

from federation import Aggregate, Party
from federation.runs.joined import JoinedFederation
from tests.simulation.runs.checks import Checks, Value
from tests.simulation.runs.faults import Faults
from tests.simulation.runs.service import Service

_GATHER_SECONDS = 6


class Visit:
    def __init__(self, service: Service, fed: JoinedFederation, checks: Checks, faults: Faults) -> None:
        self._service, self._fed, self._process = service, fed, service.process
        self._faults, self._checks = faults, checks
        self.party, self.run, self.state = fed.party, fed.run_id, fed.state
        self._checks.on_state(service, self.state)

    def violate(self, problem: str) -> None:
        self._service.stage.scheduler.violate(problem)

    def pause(self, seconds: float) -> None:
        self._process.sleep(seconds)

    def save(self, state: Any) -> None:
        self._faults.maybe_raise(self._service)
        with self._faults.aiming_at(self._service, "save"):
            self._checks.on_saving(self._service, state)
            self._fed.save(state)
            self._process.check()
            self._service.say(f"has saved at {state[0]}")
            self._checks.on_saved(self._service)
        self._faults.maybe_raise(self._service)

    def remote(self, value: Value, name: str, tag: int | str, parties: list[Party], **options: Any) -> None:
        self._fed.remote(value, name, tag, parties, **options)
        self._faults.maybe_raise(self._service)

    def get(self, name: str, tag: int, parties: list[Party]) -> list[Value]:
        values = self._fed.get(name, tag, parties)
        self._on_fetched(name, str(tag), dict(zip(parties, values, strict=True)))
        return values

    def gather(self, name: str, tag: int, parties: list[Party], at_least: int) -> None:
        self._on_fetched(
            name, str(tag), self._fed.gather(name, tag, parties, at_least=at_least, timeout=_GATHER_SECONDS)
        )

    def contribute(self, value: Any, tag: str, to: Party, **options: Any) -> bool:
        with self._faults.aiming_at(self._service, "contribute"):
            is_counted = self._fed.contribute(value, "update", tag, to, **options)
            self._process.check()
        self._service.say(f"has contributed to {tag}, and was {'' if is_counted else 'not '}counted")
        return is_counted

    def aggregate(self, tag: int, parties: list[Party], **options: Any) -> Aggregate:
        with self._faults.aiming_at(self._service, "aggregate"):
            result = self._fed.aggregate("update", tag, parties, **options)
            self._process.check()
        self._service.say(f"has summed {tag} of {', '.join(map(str, result.parties))}")
        return result

    def latest(self, name: str, party: Party) -> str:
        tag, value = self._fed.latest(name, party)
        self._on_fetched(name, tag, {party: value})
        return tag

    def _on_fetched(self, name: str, tag: str, values: dict[Party, Value]) -> None:
        self._process.check()
        self._service.say(f"has fetched {name} {tag} of {', '.join(map(str, values))}")
        self._checks.on_fetched(self._service, name, tag, values)
        self._faults.maybe_raise(self._service)
