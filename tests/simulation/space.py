"""The promises about space: on each disk, in each queue of the broker, and at the end of a run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from federation import FederationError, LimitError
from federation.protocol.rows import Received, ReceiveState, Row, Sent, Standing, StoredSlice, space_for
from federation.runtime.addressing import Topics
from federation.staging.area import staging_folder
from federation.staging.journal import read_rows
from federation.staging.values import slice_file, value_file
from federation.storage.store import Store
from federation.wire.frames import Lane
from tests.simulation.excuses import Excuses
from tests.simulation.job import ROGUE, SESSION, TIMEOUTS, Transfer
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.tasks import Process

_LOOK_EVERY = 4


class Space:
    def __init__(self, scene: Scene, excuses: Excuses) -> None:
        self._scene, self._violate, self._topics = scene, scene.scheduler.violate, Topics(SESSION)
        self._excuses = excuses
        self.cannot_remove: set[Site] = set()
        self.hoarded_at: dict[Site, float] = {}
        """When the rogue last took room in a site's staging."""
        self._hoards: set[str] = set()
        self._slices: defaultdict[tuple[Process, Site], dict[int, bytes]] = defaultdict(dict)
        """The messages with payloads that each process has published for each site, by identity."""

    def note_hoard(self, site: Site, attempt: bytes) -> None:
        self._hoards.add(value_file(Store(f"{staging_folder(site.config)}/in"), str(ROGUE), attempt).path)

    # The broker

    def on_payload(self, site: Site, reader: Site, message: bytes) -> None:
        """A sender that leaves may add a second window, and so may one whose messages overtake each other."""
        if site.leave_by or self._scene.is_unsound:
            return
        (ours := self._slices[site.process, reader])[id(message)] = message
        if len(ours) % _LOOK_EVERY == 0:
            queues = [self._scene.broker.queues.get(self._topics[reader.party, lane].name, ()) for lane in Lane]
            queued = sum(len(ours[key]) for key in {id(each) for queue in queues for each, _ in queue} & ours.keys())
            windows = 2 if self._excuses.may_reorder else 1
            if queued > windows * site.config.window + 3 * 8192 * self._scene.job.unit:
                self._violate(f"{site.party} has {queued} bytes queued for {reader.party}, past its window")

    # Disks

    def on_written(self, site: Site, path: str) -> None:
        scene = self._scene
        if path in self._hoards:
            self.hoarded_at[site] = scene.scheduler.now
        if not site.fed:  # It has yet to sweep what its last process left.
            return
        if scene.is_unsound or site in self.cannot_remove or site in self._excuses.has_damaged_values:
            return
        if "/in/" in path:
            if (used := sum(space_for(len(each.content)) for each in site.volume.under("/in/"))) > site.largest_limit:
                self._violate(f"{site.party} stages {used} bytes, past its limit of {site.largest_limit}")
        elif "/out/" in path and not scene.job.has_egress:
            limit = len(scene.sites) * (site.largest_share + 2 * 8192 * scene.job.unit) + scene.job.news_on_disk()
            if (used := sum(len(each.content) for each in site.volume.under("/out/"))) > limit:
                self._violate(f"the outbox of {site.party} holds {used} bytes, past its limit of {limit}")

    def on_remove(self, site: Site, path: str) -> None:
        """Forgotten for good, then removed."""
        side = path.rsplit("/", 2)[1]
        if side not in ("in", "out") or path not in site.volume.files or self._scene.is_unsound:
            return
        if path in self._files_of(site, self._rows(site, synced=self._scene.job.fsync is None)):
            self._violate(f"{site.party} removes {path}, which its journal still names")

    # Errors

    def on_error(self, site: Site, began: float, error: FederationError) -> None:
        if not isinstance(error, LimitError) or self._scene.is_unsound:
            return
        if "the disk under state_dir is full" in str(error):
            if any(row.is_kept and not row.is_inline and row.kept_since < began for row in self._received(site)):
                self._violate(f"{site.party} keeps fetched values, though it needs their disk: {error}")
        elif "staging is full" in str(error) and self.hoarded_at.get(site, began) < began - TIMEOUTS.peer:
            hoards = [row for row in self._received(site) if row.peer == str(ROGUE) and row.space > 8192]
            # Room is made when the sender asks for it, which one does not whose own lane is stuck.
            is_asking = not error.peer or not self._scene.broker.queues.get(self._topics[error.peer, Lane.CONTROL].name)
            if hoards and is_asking and site not in self._excuses.short_of_disk and began > self._scene.calm_at:
                self._violate(f"{site.party} holds room for a sender that is long gone: {error}")

    @contextmanager
    def gathering(self, site: Site, wanted: list[Transfer], at_least: int) -> Iterator[None]:
        try:
            yield
        except LimitError as error:
            if "staging is full" in str(error) and not self._scene.is_unsound:
                ready = {row.label for row in self._received(site) if row.state is ReceiveState.READY}
                # It also leaves out those that an earlier process went on without.
                has_enough = sum((str(each.sender), each.name, each.tag) in ready for each in wanted) >= at_least
                if has_enough and (at_least == 0 or site.connections <= 1):
                    self._violate(f"{site.party} had enough answers to go on: {error}")
            raise

    # The end

    def held_by(self, site: Site) -> list[object]:
        """What it holds once all is delivered, beyond the values that it keeps on purpose."""
        rows = self._rows(site)
        standing = {row.sent.header.attempt for row in rows if isinstance(row, Standing)}
        held: list[object] = [row for row in rows if isinstance(row, Sent)]
        held += [row for row in rows if isinstance(row, StoredSlice) and row.frame.attempt not in standing]
        partial = [row for row in self._received(site) if row.state is ReceiveState.PARTIAL]
        held += [row for row in partial if row.peer != str(ROGUE)]
        files = [path for path in site.volume.files if path.rsplit("/", 2)[1] in ("in", "out")]
        return [*held, *sorted(set(files) - self._files_of(site, rows))]

    def creditors_of(self, site: Site) -> set[str]:
        """Those to whom it owes a value."""
        return set() if self._scene.is_unsound else {row.peer for row in self._rows(site) if isinstance(row, Sent)}

    def on_destroyed(self, site: Site) -> None:
        if not self._scene.is_unsound and (left := [path for path in site.volume.files if "/staging/" in path]):
            self._violate(f"{site.party} has destroyed its session, and left {left[:3]}")

    def _rows(self, site: Site, *, synced: bool = False) -> list[Row]:
        folder, disk = str(staging_folder(site.config)), site.volume.reader(synced=synced)
        return read_rows(disk, folder) if disk.exists(f"{folder}/journal") else []

    def _received(self, site: Site) -> list[Received]:
        return [row for row in self._rows(site) if isinstance(row, Received)]

    def _files_of(self, site: Site, rows: list[Row]) -> set[str]:
        inbox, outbox = (Store(f"{staging_folder(site.config)}/{side}") for side in ("in", "out"))
        slices = [slice_file(outbox, row.frame) for row in rows if isinstance(row, StoredSlice) and not row.is_inline]
        received = [row for row in rows if isinstance(row, Received) and row.stride and not row.is_inline]
        return {file.path for file in [*slices, *(value_file(inbox, row.peer, row.attempt) for row in received)]}
