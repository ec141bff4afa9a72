"""How the threads of one site's program make their calls, and when they stop trying."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from federation import FederationError, Party
from tests.simulation.checks import Checks
from tests.simulation.scene import Scene
from tests.simulation.site import Site

_TRIES_WHEN_UNSOUND = 2


class Calls:
    def __init__(self, scene: Scene, site: Site, checks: Checks) -> None:
        self._scene, self._site, self._checks = scene, site, checks
        self._tries: dict[object, int] = {}

    @contextmanager
    def calling(self, thread: str, call: str, parties: tuple[Party, ...] = ()) -> Iterator[list[FederationError]]:
        """Yields a list, which takes the call's error. Any other kind of exception ends the run."""
        site = self._site
        errors: list[FederationError] = []
        calls, process, began = site.calls, site.process, self._scene.scheduler.now
        calls[thread] = call, began, parties
        try:
            yield errors
        except FederationError as error:
            process.check()
            errors.append(error)
            self._scene.trace(f"{site.party} {call}: {type(error).__name__}: {' '.join(str(error).split())}")
            self._checks.on_error(site, call, began, error)
            if (
                "the connection failed" in str(error)
                or "it was deleted" in str(error)
                or process in self._scene.failures
            ):
                site.leave_by = site.leave_by or "abort"
        finally:
            del calls[thread]

    def gives_up(self, task: object) -> bool:
        """Where records were damaged or never synced, trying again may never help."""
        if self._scene.is_unsound and self._scene.is_calm():
            self._tries[task] = self._tries.get(task, 0) + 1
        return self._tries.get(task, 0) > _TRIES_WHEN_UNSOUND

    def on_full_staging(self) -> None:
        site = self._site
        self._tries["room"] = tries = self._tries.get("room", 0) + 1
        if tries % 3 == 0:  # As the error advises.
            site.least_limit, site.leave_by = 10 * self._scene.job.smallest_limit(), site.leave_by or "abort"

    def progress(self) -> Callable[[Any], None] | None:
        return partial(self._checks.on_progress, self._site) if self._scene.chance.random() < 0.15 else None
