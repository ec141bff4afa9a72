"""The promises of docs/guarantees.md, checked as things happen and at the end of a run."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from federation import (
    BrokerError,
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    Party,
    PeerLostError,
    Progress,
    TransferTimeoutError,
    UnsafePayloadError,
)
from federation.audit.entries import Entry
from federation.audit.log import log_path
from federation.audit.verification import verify
from federation.protocol.rows import Received, StoredSlice, space_for
from federation.runtime.addressing import Topics
from federation.staging.journal import read_rows
from federation.staging.store import Store
from federation.staging.values import slice_file, value_file
from federation.wire.frames import Closing, Header, Lane, NoBase, Patch, Receipt, Shared, Slice, Small, Status
from federation.wire.notices import is_notice
from federation.wire.sharing import is_shared
from mq_backends import Topic
from simulation.disk import SimulatedDisk
from simulation.job import TIMEOUTS, Kind, Transfer
from simulation.site import GET_SECONDS, Site
from simulation.tasks import Process

if TYPE_CHECKING:
    from simulation.world import World

_RECONNECTING_SECONDS = 4.0


class Checks:
    def __init__(self, world: "World") -> None:
        self._world, self._violate = world, world.scheduler.violate
        topics = Topics(world.sites[0].config.session)
        self._readers = {topics[site.party, lane].name: site for site in world.sites for lane in Lane}
        self._envelopes = {site: world.envelopes_of(site.party, bytes(16)) for site in world.sites}
        self.has_damaged_values: set[Site] = set()
        self._absent_until = {site.party: math.inf for site in world.sites}
        self._line_troubled_until: defaultdict[Party, float] = defaultdict(float)
        self._interfered_at: defaultdict[frozenset[str], float] = defaultdict(float)
        self._cannot_remove: set[Site] = set()
        self._published: set[tuple[Party, Party, str]] = set()
        self._ways: defaultdict[bytes, list[set[Party]]] = defaultdict(list)
        self._turned_away_by: defaultdict[Site, set[Site]] = defaultdict(set)
        """The peers that have told each site that they have no room."""
        self._sent_at: dict[tuple[Transfer, Party], float] = {}

    @property
    def _now(self) -> float:
        return self._world.scheduler.now

    # What excuses an error

    def note_absence(self, party: Party) -> None:
        self._absent_until[party] = math.inf

    def note_presence(self, party: Party) -> None:
        self._absent_until[party] = self._now

    def note_line_trouble(self, site: Site, seconds: float) -> None:
        until = self._now + seconds + _RECONNECTING_SECONDS
        self._line_troubled_until[site.party] = max(self._line_troubled_until[site.party], until)

    def note_interference(self, sender: str, topic: Topic) -> None:
        if reader := self._readers.get(topic.name):
            self._interfered_at[frozenset([sender, str(reader.party)])] = self._now

    def note_disk_failure(self, site: Site, operation: str) -> None:
        if operation == "remove":
            self._cannot_remove.add(site)

    # Calls

    def on_value(self, site: Site, transfer: Transfer, value: Any) -> None:
        if not transfer.is_value(value):
            self._violate(f"{site.party} got a wrong value for {transfer}")

    def on_sent(self, site: Site, transfer: Transfer, receivers: tuple[Party, ...]) -> None:
        for receiver in receivers:
            self._sent_at.setdefault((transfer, receiver), self._now)

    def on_news(self, site: Site, last: int, tag: str, value: Any) -> None:
        """`last` is the tag that `latest` last gave this process."""
        if not self._world.job.news(int(tag)).is_value(value):
            self._violate(f"{site.party} got a wrong value from latest, for tag {tag}")
        if int(tag) <= last and not self._world.is_unsound:
            self._violate(f"latest gave {site.party} tag {tag} after tag {last}")

    def on_progress(self, site: Site, progress: Progress) -> None:
        if progress.done < 0 or (progress.total is not None and progress.done > progress.total):
            self._violate(f"{site.party} reported {progress}")

    def on_connect_error(self, site: Site, error: FederationError) -> None:
        self._world.trace(f"{site.party} connect: {error}")
        if isinstance(error, CorruptDataError) and not self._world.is_unsound:
            self._violate(f"{site.party} cannot open the state of a sound disk: {error}")

    def on_error(self, site: Site, call: str, began: float, error: FederationError) -> None:
        world, peer = self._world, error.peer
        if (failure := world.failures.get(site.process)) and not world.is_unsound:
            self._violate(f"the connection of {site.party} ended for good: {failure}")
        if isinstance(error, PeerLostError) and not self._has_ended_on_damage(peer):
            interfered_at = self._interfered_at[frozenset([str(site.party), str(peer)])]
            excused_until = max(self._absent_until[peer], self._line_troubled_until[peer], interfered_at)
            # A `remote` leaves a lost receiver behind, and says so only once the others are served.
            if excused_until < (began if call == "remote" else self._now) - 2 * TIMEOUTS.peer:
                self._violate(f"{site.party} called a live peer lost: {error}")
        if (
            str(error).startswith("cannot ")
            and began > max(world.calm_at, world.recovered_at) + 3
            and not world.is_unsound
        ):
            self._violate(f"{site.party} blamed a disk that works: {error}")
        if isinstance(error, BrokerError):
            interfered_at = self._interfered_at[frozenset([str(site.party)])]
            if max(self._line_troubled_until[site.party], interfered_at) < self._now - 2 * TIMEOUTS.broker:
                self._violate(f"{site.party} blamed a broker that works: {error}")
        if isinstance(error, TransferTimeoutError) and call == "get" and began > world.recovered_at and world.is_calm():
            sender = next(each for each in world.sites if each.party == peer)
            what, since, parties = sender.calls.get("sender", ("", math.inf, ()))
            if (what, parties) == ("remote", (site.party,)) and since < self._now - GET_SECONDS + 1:
                self._violate(f"{site.party} hung in get while it kept the sender waiting: {error}")

    def _has_ended_on_damage(self, party: Party | None) -> bool:
        """Damaged records end a connection, also while its program makes no call that would tell it so."""
        world = self._world
        return world.is_unsound and any(site.process in world.failures for site in world.sites if site.party == party)

    def is_final(self, site: Site, transfer: Transfer, error: FederationError) -> bool:
        """Whether this error is the right last word on a value."""
        if isinstance(error, DuplicateTransferError):
            if transfer not in site.maybe_fetched and not self._world.is_unsound:
                self._violate(f"{site.party} never fetched a value, and cannot: {error}")
            return True
        if isinstance(error, CorruptDataError) and "the staged value was" in str(error):
            if site not in self.has_damaged_values and not self._world.is_unsound:
                self._violate(f"{site.party} lost a value from a sound disk: {error}")
            return True
        if transfer.kind is Kind.OVERSIZED:
            return isinstance(error, LimitError) and "needs at least" in str(error)
        return transfer.kind is Kind.UNSAFE and isinstance(error, UnsafePayloadError)

    def on_refusals_ending(self, site: Site, began: float) -> None:
        what, since, _ = site.calls.get("main", ("", math.inf, ()))
        if self._now - max(since, began) > 2 * (TIMEOUTS.broker + TIMEOUTS.peer) and site.line.refuses_from == 0:
            self._violate(f"{site.party} hung in {what} while the broker refused its messages")
        if self._now - max(since, began) > 4 * TIMEOUTS.broker and not self._turned_away_by[site]:
            self._violate(f"{site.party} hung in {what} while the broker refused its larger messages")

    # Effects

    def on_publish(self, site: Site, topic: Topic, message: bytes) -> None:
        """Logged, then sent; and stored, then acknowledged."""
        has_frames = not (is_shared(message) or is_notice(message))
        if not has_frames or (reader := self._readers.get(topic.name)) is None:
            return
        for frame, _ in self._envelopes[reader].unwrap(message).frames:
            if isinstance(frame, Receipt) and frame.status is Status.NO_ROOM:
                self._turned_away_by[reader].add(site)
            if self._world.is_unsound:
                continue
            if isinstance(frame, Small):
                frame = Slice(frame.header.attempt, 1, frame.stride, frame.size)
            if isinstance(frame, Slice | Patch | Header | Closing | Receipt):
                self._ways[frame.attempt].append({site.party, reader.party})
            if isinstance(frame, Patch):
                self._check_patch(site, reader, frame)
            if isinstance(frame, Shared | NoBase):
                self._world.faults.seen[type(frame).__name__] += 1
            if isinstance(frame, Slice | Patch):
                self._published.add((site.party, reader.party, frame.attempt.hex()))
                if not self._holds(site, "/audit/", frame.attempt.hex().encode()):
                    self._violate(f"{site.party} published a slice that its audit log does not know of")
            if isinstance(frame, Receipt) and frame.status is Status.COMPLETE:
                is_stored = any(self._holds(site, name, frame.attempt) for name in ("/journal", "/archive"))
                if not (is_stored and self._holds(site, "/audit/", frame.attempt.hex().encode())):
                    self._violate(f"{site.party} acknowledged a value that it had not stored and logged")

    def _check_patch(self, site: Site, reader: Site, patch: Patch) -> None:
        self._world.faults.seen["Patch against a base" if patch.base else "Patch"] += 1
        if patch.base and {site.party, reader.party} not in self._ways[patch.base]:
            self._violate(f"{site.party} refers {reader.party} to a value that did not pass between them")

    def on_written(self, site: Site, path: str) -> None:
        if self._world.is_unsound or site in self._cannot_remove or site in self.has_damaged_values:
            return
        if "/in/" in path:
            if (used := sum(space_for(len(each.content)) for each in site.volume.under("/in/"))) > site.largest_limit:
                self._violate(f"{site.party} stages {used} bytes, past its limit of {site.largest_limit}")
        elif "/out/" in path:
            limit = len(self._world.sites) * (site.largest_share + 2 * 8192 * self._world.job.unit)
            if (used := sum(len(each.content) for each in site.volume.under("/out/"))) > limit:
                self._violate(f"the outbox of {site.party} holds {used} bytes, past its limit of {limit}")

    def on_remove(self, site: Site, path: str) -> None:
        """Forgotten, then removed."""
        folder, side, _ = path.rsplit("/", 2)
        files = site.volume.files
        if side in ("in", "out") and path in files and f"{folder}/journal" in files and not self._world.is_unsound:
            store = Store(f"{folder}/{side}")
            for row in read_rows(self._disk_of(site), folder):
                is_slice = isinstance(row, StoredSlice) and slice_file(store, row.frame).path == path
                is_value = isinstance(row, Received) and value_file(store, row.peer, row.attempt).path == path
                if (is_slice or is_value) and not getattr(row, "is_inline", False):
                    self._violate(f"{site.party} removes a file that its journal still names: {row}")

    def _disk_of(self, site: Site) -> SimulatedDisk:
        return SimulatedDisk(site.volume, Process(self._world.scheduler), lambda operation, path: None)

    def _holds(self, site: Site, part: str, text: bytes) -> bool:
        return any(text in (each.synced if self._world.job.fsync else each.content) for each in site.volume.under(part))

    # The end

    def audit_logs(self) -> None:
        if self._world.is_unsound:
            return
        logs = {site.party: self._entries(site) for site in self._world.sites}
        for site in self._world.sites:
            entries = logs[site.party]
            outcomes = {(each.peer, _attempt(each)) for each in entries if each.kind in ("send", "incomplete")}
            for sender, receiver, attempt in sorted(self._published):
                if sender == site.party and (str(receiver), attempt) not in outcomes:
                    self._violate(f"the log of {sender} does not say what became of its slices for {receiver}")
            for transfer in site.fetched:
                self._check_transfer(transfer, site.party, logs)

    def _check_transfer(self, transfer: Transfer, receiver: Party, logs: dict[Party, list[Entry]]) -> None:
        def about(log: list[Entry], peer: Party, *kinds: str) -> list[Entry]:
            named = [each for each in log if each.kind in kinds and each.peer == str(peer)]
            return [each for each in named if ((each.transfer or each).name, (each.transfer or each).tag) == label]

        label, senders_log = (transfer.name, transfer.tag), logs[transfer.sender]
        received = {entry.transfer for entry in about(logs[receiver], transfer.sender, "receive")}
        if not received or not received <= {entry.transfer for entry in about(senders_log, receiver, "send")}:
            self._violate(f"the logs do not show that {receiver} received {transfer}")
        if not about(senders_log, receiver, "receipt", "refusal"):
            self._violate(f"{transfer.sender} has no receipt for {transfer}")
        sent_at = self._sent_at.get((transfer, receiver), math.inf)
        is_sent_again = any(each.time.timestamp() > sent_at + 0.001 for each in about(senders_log, receiver, "send"))
        if is_sent_again and not about(senders_log, receiver, "refusal"):
            self._violate(f"{transfer} was lost after remote had returned, and nobody was told")

    def _entries(self, site: Site) -> list[Entry]:
        return verify(log_path(site.config), disk=self._disk_of(site)).entries


def _attempt(entry: Entry) -> str | None:
    return entry.transfer.attempt if entry.transfer else entry.attempt
