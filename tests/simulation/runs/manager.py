"""One party's service manager, which starts the program again however it has ended."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from federation import FederationError
from federation.config.schema import Staging
from federation.runs.entering import Entrance
from federation.runs.joined import JoinedFederation
from federation.runtime.system import Caller
from tests.simulation.machine import SimulatedSystem
from tests.simulation.runs.checks import Checks
from tests.simulation.runs.faults import Faults, ProgramError
from tests.simulation.runs.programs import Program
from tests.simulation.runs.scene import Scene
from tests.simulation.runs.service import Service
from tests.simulation.runs.visit import Visit
from tests.simulation.tasks import Process

_FAILURES_BEFORE_FRESH = 2


class _PausingCaller(Caller):
    def __init__(self, on_pause: Callable[[], None]) -> None:
        self._on_pause = on_pause

    def pause(self) -> None:
        self._on_pause()


class Manager:
    def __init__(self, scene: Scene, service: Service, program: Program, checks: Checks, faults: Faults) -> None:
        self._scene, self._service, self._program = scene, service, program
        self._checks, self._faults = checks, faults
        self._failures = 0

    def start(self) -> None:
        service, chance = self._service, self._scene.chance
        staging = Staging(keep_tags=chance.choice([0, 1, 2]), fsync=self._scene.job.fsync)
        sizes: dict[str, Any] = {"max_message_size": 16_384, "window": chance.choice([16_384, 1 << 20])}
        service.config = replace(service.config, staging=staging, **sizes)
        service.process = Process(self._scene.scheduler)
        service.process.spawn(partial(self._main, service.process))

    def _main(self, process: Process) -> None:
        scene, service = self._scene, self._service
        try:
            self._play(process)
            self._failures = 0
        except (FederationError, ProgramError) as error:
            process.check()
            service.say(f"{type(error).__name__}: {error}")
            if isinstance(error, FederationError):
                self._checks.on_error(service, error)
            self._failures += 1
            if self._failures >= _FAILURES_BEFORE_FRESH and self._checks.needs_fresh_start():
                service.say("is started over by its operator")
                scene.leader.is_fresh = True
                scene.leader.kill(away=0.1)
        service.kill(away=scene.chance.choice([0.01, 0.5, 3]))

    def _play(self, process: Process) -> None:
        scene, service, faults = self._scene, self._service, self._faults
        hooks = partial(faults.before_disk, service, process), partial(faults.before_publish, service, process)
        entrance = Entrance(scene.leader.party, Event(), is_fresh=service.is_fresh)
        self._checks.on_joining(service)
        with faults.aiming_at(service, "join"):
            system = SimulatedSystem(service, *hooks)
            system.caller = partial(_PausingCaller, partial(faults.at_pause, service))
            fed = JoinedFederation(service.config, entrance, None, system)
            process.check()
            service.say(f"has joined {fed.run_id}")
            self._checks.on_joined(service, fed.run_id)
            service.is_fresh = False
        faults.maybe_replay(service)
        try:
            model = self._program.play(Visit(service, fed, self._checks, faults))
        except (FederationError, ProgramError) as error:  # As `with` does.
            fed.abort(type(error).__name__)
            raise
        with faults.aiming_at(service, "close"):
            self._checks.on_closing(service)
            fed.close()
            process.check()
            service.say(f"has finished {fed.run_id}")
            self._checks.on_finished(service, model)
