"""One party's service manager, which starts the program again however it has ended."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from federation import Aggregate, FederationError, Party
from federation.config import Config
from federation.config.broker import Broker
from federation.config.schema import Staging
from federation.runs.entering import Entrance
from federation.runs.joined import JoinedFederation
from federation.runtime.system import Caller
from tests.simulation.job import SESSION, TIMEOUTS
from tests.simulation.machine import Machine, SimulatedSystem
from tests.simulation.runs.programs import Value
from tests.simulation.tasks import Process

if TYPE_CHECKING:
    from tests.simulation.runs.world import WorldOfRuns

_GATHER_SECONDS = 6
_FAILURES_BEFORE_FRESH = 2


class ProgramError(Exception):
    pass


class _PausingCaller(Caller):
    def __init__(self, on_pause: Callable[[], None]) -> None:
        self._on_pause = on_pause

    def pause(self) -> None:
        self._on_pause()


class Service(Machine):
    def __init__(self, world: "WorldOfRuns", party: Party) -> None:
        super().__init__(world, party)
        self.world, self.last_words = world, ""
        broker = Broker(url=("file:///simulated",))
        config = Config(SESSION, party, (), state_dir=Path("/state"), broker=broker, timeouts=TIMEOUTS)
        self.config = world.operators.applied_to(config)
        self.is_fresh = False
        """Its operator asks for that until a `join` has returned."""
        self._failures = 0

    def start(self) -> None:
        chance = self.world.chance
        staging = Staging(keep_tags=chance.choice([0, 1, 2]), fsync=self.world.job.fsync)
        sizes: dict[str, Any] = {"max_message_size": 16_384, "window": chance.choice([16_384, 1 << 20])}
        self.config, self.process = replace(self.config, staging=staging, **sizes), Process(self.world.scheduler)
        self.process.spawn(partial(self._main, self.process))

    def say(self, words: str) -> None:
        self.last_words = " ".join(words.split())
        self.world.trace(f"{self.party} {self.last_words}")

    def _main(self, process: Process) -> None:
        world = self.world
        try:
            self._play(process)
            self._failures = 0
        except (FederationError, ProgramError) as error:
            process.check()
            self.say(f"{type(error).__name__}: {error}")
            if isinstance(error, FederationError):
                world.checks.on_error(self, error)
            self._failures += 1
            if self._failures >= _FAILURES_BEFORE_FRESH and world.checks.needs_fresh_start():
                self.say("is started over by its operator")
                world.leader.is_fresh = True
                world.leader.kill(away=0.1)
        self.kill(away=world.chance.choice([0.01, 0.5, 3]))

    def _play(self, process: Process) -> None:
        world, faults = self.world, self.world.faults
        hooks = partial(faults.before_disk, self, process), partial(faults.before_publish, self, process)
        entrance = Entrance(world.leader.party, Event(), is_fresh=self.is_fresh)
        world.checks.on_joining(self)
        with faults.aiming_at(self, "join"):
            system = SimulatedSystem(self, world.broker, *hooks)
            system.caller = partial(_PausingCaller, partial(faults.at_pause, self))
            fed = JoinedFederation(self.config, entrance, None, system)
            process.check()
            self.say(f"has joined {fed.run_id}")
            world.checks.on_joined(self, fed.run_id)
            self.is_fresh = False
        faults.maybe_replay(self)
        try:
            model = world.program.play(Visit(self, fed))
        except (FederationError, ProgramError) as error:  # As `with` does.
            fed.abort(type(error).__name__)
            raise
        with faults.aiming_at(self, "close"):
            world.checks.on_closing(self)
            fed.close()
            process.check()
            self.say(f"has finished {fed.run_id}")
            world.checks.on_finished(self, model)


class Visit:
    """One process's time in a run. It makes the program's calls, and tells the checks of each."""

    def __init__(self, service: Service, fed: JoinedFederation) -> None:
        self._service, self._fed, self._process = service, fed, service.process
        self._faults, self._checks = service.world.faults, service.world.checks
        self.party, self.run, self.state = fed.party, fed.run_id, fed.state
        self._checks.on_state(service, self.state)

    def violate(self, problem: str) -> None:
        self._service.world.scheduler.violate(problem)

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
