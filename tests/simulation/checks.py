"""The promises of docs/guarantees.md, checked as things happen. `space` and `audits` check the others."""

import math
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from federation import (
    BrokerError,
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    Party,
    PeerAbortedError,
    PeerLostError,
    Progress,
    TransferTimeoutError,
    UnsafePayloadError,
)
from federation.wire.frames import Closing, Header, NoBase, Patch, Receipt, Shared, Slice, Small, Status
from federation.wire.notices import is_notice
from federation.wire.sharing import is_shared
from mq_backends import Topic
from tests.simulation.audits import Audits
from tests.simulation.excuses import Excuses
from tests.simulation.job import GET_SECONDS, TIMEOUTS, Kind, Transfer
from tests.simulation.scene import Scene
from tests.simulation.site import Site
from tests.simulation.space import Space


class Checks:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._violate = scene, scene.scheduler.violate
        self.excuses = excuses = Excuses(scene)
        self.space, self.audits = Space(scene, excuses), Audits(scene, excuses)
        self.seen: Counter[str] = Counter()
        """The frames that show whether the run reached sharing and patches."""
        self._full_at: defaultdict[Party, float] = defaultdict(float)
        self._envelopes = {site: scene.operators.envelopes_of(site.party, bytes(16)) for site in scene.sites}
        self._ways: defaultdict[bytes, list[set[Party]]] = defaultdict(list)
        self._turned_away_by: defaultdict[Site, set[Site]] = defaultdict(set)
        """The peers that have told each site that they have no room."""

    @property
    def _now(self) -> float:
        return self._scene.scheduler.now

    def is_job_done(self) -> bool:
        """That takes all space to be free again, too."""
        scene = self._scene
        if not scene.has_done_job and self._now > scene.recovered_at and all(map(scene.is_done, scene.sites)):
            scene.has_done_job = scene.is_unsound or not any(map(self.space.held_by, scene.sites))
            scene.done_at = self._now
        return scene.has_done_job

    # Calls

    def on_value(self, site: Site, transfer: Transfer, value: Any) -> None:
        if not transfer.is_value(value):
            self._violate(f"{site.party} got a wrong value for {transfer}")

    def on_progress(self, site: Site, progress: Progress) -> None:
        if progress.done < 0 or (progress.total is not None and progress.done > progress.total):
            self._violate(f"{site.party} reported {progress}")

    def on_connect_error(self, site: Site, error: FederationError) -> None:
        self._scene.trace(f"{site.party} connect: {error}")
        if isinstance(error, CorruptDataError) and not self._scene.is_unsound:
            self._violate(f"{site.party} cannot open the state of a sound disk: {error}")

    def on_error(self, site: Site, call: str, began: float, error: FederationError) -> None:
        scene, peer = self._scene, error.peer
        if (failure := scene.failures.get(site.process)) and not scene.is_unsound:
            self._violate(f"the connection of {site.party} ended for good: {failure}")
        self.space.on_error(site, began, error)
        if isinstance(error, LimitError) and "fetch those first" in str(error):
            self._full_at[site.party] = self._now
        is_mismatch = "the keys do not match" in error.args[0].partition(";")[0] and not scene.is_unsound
        if is_mismatch and began > scene.recovered_at + TIMEOUTS.peer:
            self._violate(f"{site.party} cannot talk to a peer that has followed the runbook: {error}")
        if (
            isinstance(error, PeerLostError)
            and "removed from" not in str(error)
            and not self._has_ended_on_damage(peer)
        ):
            interfered_at = max(
                self.excuses.interfered_at[frozenset([str(site.party), str(peer)])], self.excuses.keys_changed_at
            )
            excused_until = max(scene.site_of(peer).absent_until, self.excuses.line_troubled_until[peer], interfered_at)
            if "went silent" not in str(error):  # One whose full staging holds up our first ping cannot know of us.
                excused_until = max(excused_until, self._full_at[peer])
            # A `remote` leaves a lost receiver behind, and says so only once the others are served.
            if excused_until < (began if call == "remote" else self._now) - 2 * TIMEOUTS.peer:
                self._violate(f"{site.party} called a live peer lost: {error}")
        if (
            str(error).startswith("cannot ")
            and began > max(scene.calm_at, scene.recovered_at) + 3
            and not scene.is_unsound
        ):
            self._violate(f"{site.party} blamed a disk that works: {error}")
        if isinstance(error, BrokerError):
            interfered_at = max(self.excuses.interfered_at[frozenset([str(site.party)])], self.excuses.keys_changed_at)
            if max(self.excuses.line_troubled_until[site.party], interfered_at) < self._now - 2 * TIMEOUTS.broker:
                self._violate(f"{site.party} blamed a broker that works: {error}")
        is_timeout = isinstance(error, TransferTimeoutError) and self._now - began > GET_SECONDS - 1
        if is_timeout and call == "get" and began > scene.recovered_at:
            sender = scene.site_of(peer)
            what, since, parties = sender.calls.get("sender", ("", math.inf, ()))
            is_held_by_us = (what, parties) == ("remote", (site.party,)) and sender not in self.excuses.short_of_disk
            if is_held_by_us and since < self._now - GET_SECONDS + 1:
                self._violate(f"{site.party} hung in get while it kept the sender waiting: {error}")

    def _has_ended_on_damage(self, party: Party | None) -> bool:
        """Damaged records end a connection, also while its program makes no call that would tell it so."""
        scene = self._scene
        return scene.is_unsound and any(site.process in scene.failures for site in scene.sites if site.party == party)

    def on_contested(self, site: Site, transfer: Transfer | None, error: FederationError) -> None:
        """Senders repeat equal values. Only a table is compared by a digest that depends on `max_message_size`."""
        has_forgotten = any(each.party == error.peer for each in self.excuses.replaced | self.excuses.lost_power)
        if not (self._scene.is_unsound or (has_forgotten and transfer and transfer.kind is Kind.TABLE)):
            self._violate(f"{site.party} took an equal value for another: {error}")

    def is_final(self, site: Site, transfer: Transfer, error: FederationError) -> bool:
        """Whether this error is the right last word on a value."""
        if isinstance(error, DuplicateTransferError):
            may_have_had_it = transfer in site.maybe_fetched or (
                site in self.excuses.has_damaged_values and "already has a value" in str(error)
            )
            if not (may_have_had_it or self._scene.is_unsound):
                self._violate(f"{site.party} never fetched a value, and cannot: {error}")
            has_room = site.is_roomy and site not in self.excuses.short_of_disk | self.excuses.has_damaged_values
            if "went on without" in str(error) and has_room and not self._scene.is_unsound:
                self._violate(f"{site.party} let a value expire that it had not fetched: {error}")
            return True
        if isinstance(error, CorruptDataError) and "state_dir has lost it" in str(error):
            if site not in self.excuses.replaced | self.excuses.has_damaged_values and not self._scene.is_unsound:
                self._violate(f"{site.party} lost a value that it had acknowledged: {error}")
            return True
        is_given_up = isinstance(error, PeerAbortedError) or error.args[0].startswith("the value was refused")
        if is_given_up and self.excuses.were_apart(site.party, transfer.sender):  # Its sender may have discarded it.
            return True
        if isinstance(error, TransferTimeoutError) and site in self.excuses.replaced:  # It has lost the refusal itself.
            was_repeat = any(each.party == transfer.sender for each in self.excuses.replaced | self.excuses.lost_power)
            return was_repeat or transfer.kind is Kind.OVERSIZED or self.excuses.were_apart(site.party, transfer.sender)
        if isinstance(error, CorruptDataError) and "the staged value was" in str(error):
            if site not in self.excuses.has_damaged_values and not self._scene.is_unsound:
                self._violate(f"{site.party} lost a value from a sound disk: {error}")
            return True
        if "it stopped halfway" in str(error) and site in self.excuses.has_damaged_values:
            return True  # A restart takes the damage for a torn write, and its sender may have had a receipt.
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
        if is_notice(message) or (reader := self._scene.readers.get(topic.name)) is None:
            return
        if is_shared(message):
            return self.space.on_payload(site, reader, message)
        fsync = self._scene.job.fsync
        for frame, _ in self._envelopes[reader].unwrap(message).frames:
            if isinstance(frame, Receipt) and frame.status is Status.NO_ROOM:
                self._turned_away_by[reader].add(site)
            if self._scene.is_unsound:
                continue
            if isinstance(frame, Small):
                frame = Slice(frame.header.attempt, 1, frame.stride, frame.size)
            if isinstance(frame, Slice | Patch | Header | Closing | Receipt):
                self._ways[frame.attempt].append({site.party, reader.party})
            if isinstance(frame, Patch):
                self._check_patch(site, reader, frame)
            if isinstance(frame, Shared | NoBase):
                self.seen[type(frame).__name__] += 1
            if isinstance(frame, Slice | Patch):
                self.space.on_payload(site, reader, message)
                self.audits.published.add((site.party, reader.party, frame.attempt.hex()))
                if not self._holds(site, "/audit/", frame.attempt.hex().encode(), is_synced=bool(fsync)):
                    self._violate(f"{site.party} published a slice that its audit log does not know of")
            if isinstance(frame, Receipt) and frame.status is Status.COMPLETE:
                holds = partial(self._holds, site, is_synced=fsync is not False)
                is_stored = any(holds(name, frame.attempt) for name in ("/journal", "/archive"))
                if not (is_stored and holds("/audit/", frame.attempt.hex().encode())):
                    self._violate(f"{site.party} acknowledged a value that it had not synced and logged")

    def _check_patch(self, site: Site, reader: Site, patch: Patch) -> None:
        self.seen["Patch against a base" if patch.base else "Patch"] += 1
        if patch.base and {site.party, reader.party} not in self._ways[patch.base]:
            self._violate(f"{site.party} refers {reader.party} to a value that did not pass between them")

    def _holds(self, site: Site, part: str, text: bytes, *, is_synced: bool) -> bool:
        return any(text in (each.synced if is_synced else each.content) for each in site.volume.under(part))
