"""The promises of `join`, checked against a record of what each party has saved, fetched and finished."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from federation import CorruptDataError, DuplicateTransferError, FederationError, Party
from federation.audit.log import log_path
from federation.audit.verification import verify
from federation.protocol.rows import Checkpoint, Label, Received, Row, run_in
from federation.staging.area import look_at, staging_folder
from tests.simulation.runs.scene import Scene
from tests.simulation.runs.service import Service

Value = tuple[str, bytes]
"""The id of the run in which it was made, and its content."""


@dataclass
class _Part:
    """One party's in one run, since its disk was new."""

    run: str = ""
    state: Any = None
    saving: Any = None
    """The state of a `save` that has not returned."""
    unsaved: dict[Label, Value] = field(default_factory=dict)
    fetched: set[Label] = field(default_factory=set)
    """By its latest process, since it last saved."""
    spent: set[Label] = field(default_factory=set)
    may_have_left: bool = False
    """Since it last joined, it has begun to close or to start over."""
    is_finished: bool = False
    has_lost_power: bool = False


class Checks:
    def __init__(self, scene: Scene, can_do_without_disk_of: Callable[[Party], bool]) -> None:
        self._scene, self._violate = scene, scene.scheduler.violate
        self._can_do_without_disk_of = can_do_without_disk_of
        self.has_recovered = False
        """Whether everyone has finished a run that began after the last fault."""
        self.moments: Counter[str] = Counter()
        """At which processes were ended."""
        self._parts: defaultdict[Service, dict[str, _Part]] = defaultdict(dict)
        self._latest: defaultdict[Service, _Part] = defaultdict(_Part)
        self._began: dict[str, float] = {}
        self._models: defaultdict[str, dict[Party, bytes | None]] = defaultdict(dict)
        """Of those who have finished each run."""
        self._bereft: defaultdict[str, set[Party]] = defaultdict(set)
        """Those who have lost a disk that knew of each run."""
        self._forfeited: set[str] = set()
        self._were_full: set[Party] = set()

    # Faults

    def on_power_lost(self, service: Service) -> None:
        self._latest[service].has_lost_power = True

    def on_replacing_disk(self, service: Service) -> None:
        stored, _ = run_in(self._rows(service))  # It acknowledges values before its `join` returns.
        for run in [*self._parts.pop(service, ()), *([stored.id] if stored else [])]:
            self._bereft[run].add(service.party)
        self._latest.pop(service, None)

    def on_disk_filled(self, service: Service) -> None:
        self._were_full.add(service.party)

    def on_out_of_room(self, service: Service) -> None:
        """A job that never saves would fill any disk, so until its first save it gives up what it has fetched."""
        stored, _ = run_in(rows := self._rows(service))
        if stored and not any(isinstance(row, Checkpoint) for row in rows):
            self._forfeited.add(stored.id)

    def needs_fresh_start(self) -> bool:
        return self._is_broken(self._latest[self._scene.leader].run)

    # Entering and leaving

    def on_joining(self, service: Service) -> None:
        self._latest[service].may_have_left |= service.is_fresh

    def on_joined(self, service: Service, run: str) -> None:
        last, leaders = self._latest[service], self._latest[self._scene.leader]
        if service.is_fresh and run in self._began:
            self._violate(f"a fresh start went on with {run}")
        if last.run not in ("", run) and last.run == leaders.run and not (last.may_have_left or leaders.may_have_left):
            self._violate(f"{service.party} gave up {last.run}, which the leader has not")
        self._began.setdefault(run, self._scene.scheduler.now)
        part = self._latest[service] = self._parts[service].setdefault(run, _Part(run))
        if part.is_finished:
            self._violate(f"{service.party} entered {run}, which it had finished")
        part.may_have_left = False

    def on_closing(self, service: Service) -> None:
        self._latest[service].may_have_left = True

    def on_finished(self, service: Service, model: bytes | None) -> None:
        part, log = self._latest[service], log_path(service.config)
        part.is_finished, models = True, self._models[part.run]
        # A party that lost its disk draws its update anew, and one that took the old one may have finished by then.
        if any(each != model for each in models.values()) and not self._bereft[part.run]:
            self._violate(f"{service.party} finished {part.run} with another model than the others")
        models[service.party] = model
        if left := [path for path in service.volume.files if path != str(log)]:
            self._violate(f"{service.party} has finished {part.run}, and left {left[:3]}")
        verified = verify(log, disk=service.volume.reader())
        if not verified.is_closed or verified.entries[-1].finished != part.run:
            self._violate(f"the log of {service.party} does not say that it finished {part.run}")
        if len(models) == len(self._scene.services) and self._began[part.run] > self._scene.recovered_at:
            self.has_recovered = True

    def on_error(self, service: Service, error: FederationError) -> None:
        is_final = isinstance(error, CorruptDataError | DuplicateTransferError)
        if is_final and not (error.peer and self._is_broken(self._latest[service].run)):
            self._violate(f"{service.party} cannot go on, though no disk was lost: {error}")

    # Checkpoints

    def on_state(self, service: Service, state: Any) -> None:
        part = self._latest[service]
        if state != part.state and (state is None or state != part.saving):
            self._violate(f"the state of {service.party} in {part.run} is not what it last saved")
        elif state != part.state:
            self.on_saved(service)
        part.saving, part.fetched = None, set()
        self._check_released(service)

    def on_saving(self, service: Service, state: Any) -> None:
        self._latest[service].saving = state

    def on_saved(self, service: Service) -> None:
        part = self._latest[service]
        part.state, part.saving, part.spent = part.saving, None, part.spent | part.fetched
        part.unsaved = {label: value for label, value in part.unsaved.items() if label not in part.fetched}
        part.fetched = set()
        self._check_released(service)

    def on_fetched(self, service: Service, name: str, tag: str, values: dict[Party, Value]) -> None:
        part, labelled = self._latest[service], {(str(party), name, tag): value for party, value in values.items()}
        # Under the default durability a value can be fetched before it is synced, and so before it is acknowledged.
        is_sure = not part.has_lost_power or self._scene.job.fsync
        for label, value in labelled.items():
            if value[0] != part.run:
                self._violate(f"{service.party} got {label} of {value[0]} in another run, {part.run}")
            if label in part.spent:
                self._violate(f"{service.party} got {label} again, which it had fetched before a save")
            if part.unsaved.get(label, value) != value and is_sure:
                self._violate(f"{service.party} got another value for {label} than before its restart")
        if is_sure and (lost := [each for each in part.unsaved if each[1:] == (name, tag) and each not in labelled]):
            self._violate(f"{service.party} did not get {lost} again")
        part.unsaved |= labelled
        part.fetched |= labelled.keys()

    def _check_released(self, service: Service) -> None:
        spent = self._latest[service].spent
        if kept := [row.label for row in self._rows(service) if isinstance(row, Received) and row.label in spent]:
            self._violate(f"{service.party} still keeps {kept}, which it had fetched before a save")

    def _is_broken(self, run: str) -> bool:
        """An arbiter that is short of disk keeps no model for a client that loses its own."""
        bereft = self._bereft[run] and self._bereft[run] | self._were_full
        return run in self._forfeited or not all(map(self._can_do_without_disk_of, bereft))

    def _rows(self, service: Service) -> list[Row]:
        return look_at(staging_folder(service.config), service.volume.reader()) or []
