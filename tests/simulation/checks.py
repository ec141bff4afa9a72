"""The promises of docs/guarantees.md, checked as things happen. `space` and `audits` check the others."""

import math
import re
from collections import Counter, defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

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
from federation.runtime.addressing import Topics
from federation.wire.frames import Closing, Header, Lane, NoBase, Patch, Receipt, Shared, Slice, Small, Status
from federation.wire.notices import is_notice
from federation.wire.sharing import is_shared
from mq_backends import Topic
from tests.simulation.job import GET_SECONDS, NEWS_BYTES, TIMEOUTS, Kind, Transfer
from tests.simulation.site import Site

if TYPE_CHECKING:
    from tests.simulation.world import World

_RECONNECTING_SECONDS = 4.0


class Checks:
    def __init__(self, world: "World") -> None:
        self._world, self._violate = world, world.scheduler.violate
        topics = Topics(world.sites[0].config.session)
        self._readers = {topics[site.party, lane].name: site for site in world.sites for lane in Lane}
        self._envelopes = {site: world.operators.envelopes_of(site.party, bytes(16)) for site in world.sites}
        self.has_damaged_values: set[Site] = set()
        self._absent_until = {site.party: math.inf for site in world.sites}
        self._line_troubled_until: defaultdict[Party, float] = defaultdict(float)
        self._interfered_at: defaultdict[frozenset[str], float] = defaultdict(float)
        self.replaced: set[Site] = set()
        self.lost_power: set[Site] = set()
        """Under the default durability, so that their last records may be gone."""
        self.short_of_disk: set[Site] = set()
        self._full_at: defaultdict[Party, float] = defaultdict(float)
        self._apart: set[frozenset[Party]] = set()
        self._forfeited_news: set[str] = set()
        self._starts: Counter[Party] = Counter()
        self._keys_changed_at = -math.inf
        self._ways: defaultdict[bytes, list[set[Party]]] = defaultdict(list)
        self._turned_away_by: defaultdict[Site, set[Site]] = defaultdict(set)
        """The peers that have told each site that they have no room."""

    @property
    def _now(self) -> float:
        return self._world.scheduler.now

    # What excuses an error

    def note_absence(self, party: Party) -> None:
        self._absent_until[party] = math.inf

    def note_presence(self, party: Party) -> None:
        self._absent_until[party] = self._now
        self._starts[party] += 1

    def has_restarted(self, site: Site) -> bool:
        return self._starts[site.party] > 1

    def note_removal(self, owner: Party, member: Party, seconds: float) -> None:
        self._apart.add(frozenset([owner, member]))
        pair = frozenset([str(owner), str(member)])
        self._interfered_at[pair] = max(self._interfered_at[pair], self._now + seconds + TIMEOUTS.peer)

    def were_apart(self, one: Party, other: Party) -> bool:
        return frozenset([one, other]) in self._apart

    def note_new_keys(self) -> None:
        """The runbook's wait for receipts is skipped, so messages under a retired key are lost."""
        self._keys_changed_at = self._now

    def on_log(self, line: str) -> None:
        self._forfeited_news.update(re.findall(r"forfeited the value \[peer (\S+), name 'news'", line))

    def could_keep_news(self, follower: Site) -> bool:
        publisher = self._world.sites[0]
        has_suffered = publisher in self.replaced | self.lost_power | self.short_of_disk or self._world.is_unsound
        has_room = publisher.smallest_limit > 5 * NEWS_BYTES and str(follower.party) not in self._forfeited_news
        return has_room and not (has_suffered or self.were_apart(publisher.party, follower.party))

    def note_line_trouble(self, site: Site, seconds: float) -> None:
        until = self._now + seconds + _RECONNECTING_SECONDS
        self._line_troubled_until[site.party] = max(self._line_troubled_until[site.party], until)

    def were_lines_sound(self, since: float) -> bool:
        return all(until < since for until in self._line_troubled_until.values())

    def note_interference(self, sender: str, topic: Topic) -> None:
        if reader := self._readers.get(topic.name):
            pair = frozenset([sender, str(reader.party)])
            self._interfered_at[pair] = max(self._interfered_at[pair], self._now)

    # Calls

    def on_value(self, site: Site, transfer: Transfer, value: Any) -> None:
        if not transfer.is_value(value):
            self._violate(f"{site.party} got a wrong value for {transfer}")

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
        world.space.on_error(site, began, error)
        if isinstance(error, LimitError) and "fetch those first" in str(error):
            self._full_at[site.party] = self._now
        is_mismatch = "the keys do not match" in error.args[0].partition(";")[0] and not world.is_unsound
        if is_mismatch and began > world.recovered_at + TIMEOUTS.peer:
            self._violate(f"{site.party} cannot talk to a peer that has followed the runbook: {error}")
        if (
            isinstance(error, PeerLostError)
            and "removed from" not in str(error)
            and not self._has_ended_on_damage(peer)
        ):
            interfered_at = max(self._interfered_at[frozenset([str(site.party), str(peer)])], self._keys_changed_at)
            excused_until = max(self._absent_until[peer], self._line_troubled_until[peer], interfered_at)
            if "went silent" not in str(error):  # One whose full staging holds up our first ping cannot know of us.
                excused_until = max(excused_until, self._full_at[peer])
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
            interfered_at = max(self._interfered_at[frozenset([str(site.party)])], self._keys_changed_at)
            if max(self._line_troubled_until[site.party], interfered_at) < self._now - 2 * TIMEOUTS.broker:
                self._violate(f"{site.party} blamed a broker that works: {error}")
        is_timeout = isinstance(error, TransferTimeoutError) and self._now - began > GET_SECONDS - 1
        if is_timeout and call == "get" and began > world.recovered_at:
            sender = next(each for each in world.sites if each.party == peer)
            what, since, parties = sender.calls.get("sender", ("", math.inf, ()))
            is_held_by_us = (what, parties) == ("remote", (site.party,)) and sender not in self.short_of_disk
            if is_held_by_us and since < self._now - GET_SECONDS + 1:
                self._violate(f"{site.party} hung in get while it kept the sender waiting: {error}")

    def _has_ended_on_damage(self, party: Party | None) -> bool:
        """Damaged records end a connection, also while its program makes no call that would tell it so."""
        world = self._world
        return world.is_unsound and any(site.process in world.failures for site in world.sites if site.party == party)

    def on_contested(self, site: Site, transfer: Transfer | None, error: FederationError) -> None:
        """Senders repeat equal values. Only a table is compared by a digest that depends on `max_message_size`."""
        has_forgotten = any(each.party == error.peer for each in self.replaced | self.lost_power)
        if not (self._world.is_unsound or (has_forgotten and transfer and transfer.kind is Kind.TABLE)):
            self._violate(f"{site.party} took an equal value for another: {error}")

    def is_final(self, site: Site, transfer: Transfer, error: FederationError) -> bool:
        """Whether this error is the right last word on a value."""
        if isinstance(error, DuplicateTransferError):
            may_have_had_it = transfer in site.receiver.maybe_fetched or (
                site in self.has_damaged_values and "already has a value" in str(error)
            )
            if not (may_have_had_it or self._world.is_unsound):
                self._violate(f"{site.party} never fetched a value, and cannot: {error}")
            has_room = site.is_roomy and site not in self.short_of_disk | self.has_damaged_values
            if "went on without" in str(error) and has_room and not self._world.is_unsound:
                self._violate(f"{site.party} let a value expire that it had not fetched: {error}")
            return True
        if isinstance(error, CorruptDataError) and "state_dir has lost it" in str(error):
            if site not in self.replaced | self.has_damaged_values and not self._world.is_unsound:
                self._violate(f"{site.party} lost a value that it had acknowledged: {error}")
            return True
        is_given_up = isinstance(error, PeerAbortedError) or error.args[0].startswith("the value was refused")
        if is_given_up and self.were_apart(site.party, transfer.sender):  # Its sender may have discarded it.
            return True
        if isinstance(error, TransferTimeoutError) and site in self.replaced:  # It has lost the refusal itself.
            was_repeat = any(each.party == transfer.sender for each in self.replaced | self.lost_power)
            return was_repeat or transfer.kind is Kind.OVERSIZED or self.were_apart(site.party, transfer.sender)
        if isinstance(error, CorruptDataError) and "the staged value was" in str(error):
            if site not in self.has_damaged_values and not self._world.is_unsound:
                self._violate(f"{site.party} lost a value from a sound disk: {error}")
            return True
        if "it stopped halfway" in str(error) and site in self.has_damaged_values:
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
        if is_notice(message) or (reader := self._readers.get(topic.name)) is None:
            return
        if is_shared(message):
            return self._world.space.on_payload(site, reader, message)
        fsync = self._world.job.fsync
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
                self._world.space.on_payload(site, reader, message)
                self._world.audits.published.add((site.party, reader.party, frame.attempt.hex()))
                if not self._holds(site, "/audit/", frame.attempt.hex().encode(), is_synced=bool(fsync)):
                    self._violate(f"{site.party} published a slice that its audit log does not know of")
            if isinstance(frame, Receipt) and frame.status is Status.COMPLETE:
                holds = partial(self._holds, site, is_synced=fsync is not False)
                is_stored = any(holds(name, frame.attempt) for name in ("/journal", "/archive"))
                if not (is_stored and holds("/audit/", frame.attempt.hex().encode())):
                    self._violate(f"{site.party} acknowledged a value that it had not synced and logged")

    def _check_patch(self, site: Site, reader: Site, patch: Patch) -> None:
        self._world.faults.seen["Patch against a base" if patch.base else "Patch"] += 1
        if patch.base and {site.party, reader.party} not in self._ways[patch.base]:
            self._violate(f"{site.party} refers {reader.party} to a value that did not pass between them")

    def _holds(self, site: Site, part: str, text: bytes, *, is_synced: bool) -> bool:
        return any(text in (each.synced if is_synced else each.content) for each in site.volume.under(part))
