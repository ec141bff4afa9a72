"""Accounts for staging space, and keeps complete values until they are fetched and a little longer."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from federation.config.schema import Staging
from federation.protocol.clock import Clock
from federation.protocol.ledger import Ledger
from federation.protocol.receive.shelf import Shelf
from federation.protocol.rows import Label, Newest, Omitted, Received, ReceiveState
from federation.wire.frames import Header, Status

MOST_EXPENDABLE = LEAST_UNFETCHED = 32768
_LIMIT_PER_UNFETCHED = 128 << 10
"""Each value takes memory, however small it is, so `staging.limit` bounds their number too."""
_AMPLE_BYTES = 256 << 20
"""While the disk has less than this free, kept values may take no more than is free. Others need the disk too."""
_OUT_OF_ROOM = "there is no room to keep all that was fetched since the last checkpoint, so a crash may end this run"


class Reservation(Struct):
    """The room of a value that is on its way."""

    size: int = 0
    written: int = 0


class Claimant(Protocol):
    """A `get` in progress."""

    @property
    def result(self) -> object: ...

    def on_discarded(self, label: Label) -> None: ...


class Space:
    def __init__(self, staging: Staging, clock: Clock, ledger: Ledger, free_disk: int, keeps_unsaved: bool) -> None:
        """With `keeps_unsaved`, what was fetched stays until a checkpoint, however many tags that makes."""
        self._keeps_unsaved, self._has_warned = keeps_unsaved, False
        self._has_checkpoint = False
        """Then a full disk, which may be what ends this process, does not cost what the run needs to go on."""
        self._staging, self._clock, self._ledger = staging, clock, ledger
        self.limit, self.used = staging.limit, 0
        self.most_unfetched = max(LEAST_UNFETCHED, self.limit // _LIMIT_PER_UNFETCHED)
        self._reservations = 0
        self._free, self._unwritten, self._kept_bytes = free_disk, 0, 0
        """On the disk, as the driver last said; how much of that is reserved; and what could be released."""
        self.values: dict[Label, Received] = {}
        self._labels: dict[tuple[str, bytes], Label] = {}
        """Of those values, by peer and attempt."""
        self._spared: set[Label] = set()
        self.claimed: dict[Label, tuple[Claimant, bool]] = {}
        """What a `get` in progress reads is not released. With each, whether its fetch may be recorded ahead."""
        self._recorded_ahead: dict[Label, Received] = {}
        self._newest: dict[tuple[str, str], int] = {}
        """By peer and name, the serial of what `latest` last gave."""
        self._unfetched, self._fetched_before = Shelf(), Shelf()
        self._latest_files: dict[str, deque[Label]] = {}
        self._order, self.is_trim_due = 0, False
        """Small fetched values are left for the next tick, which costs less and keeps out of a reply's way."""
        self._expendable: dict[ReceiveState, OrderedDict[Label, None]] = {
            state: OrderedDict() for state in (ReceiveState.LATE, ReceiveState.FETCHED)
        }
        self._by_name: dict[tuple[ReceiveState, str, str], list[Label]] = {}
        self._untrimmed: dict[tuple[ReceiveState, str, str], None] = {}

    def restore(self, rows: Iterable[Received], newest: Iterable[Newest]) -> None:
        self._newest = {(row.peer, row.name): row.serial for row in newest}
        for row in sorted(rows, key=lambda row: row.order):
            if row.is_kept and not row.kept_since:
                self._ledger.put(row := replace(row, kept_since=int(self._clock.epoch + self._clock.now)))
            self.used, self._order = self.used + row.space, max(self._order, row.order)
            self._hold(row, is_new=True)
            if row.state is ReceiveState.FETCHED and row.process < self._ledger.process:
                self._fetched_before.add(row.label)
        self.trim()

    def on_reloaded(self, staging: Staging) -> None:
        self._staging = staging

    # Accounts

    def on_measured(self, free_disk: int) -> None:
        self._free = free_disk + self._ledger.leaving

    def capacity(self) -> int:
        """The largest value that could fit if all else were released."""
        return min(self.limit, self.used - self._unwritten + self._free)

    def is_crowded(self) -> bool:
        return self._unfetched.count + self._reservations >= self.most_unfetched

    def take(self, size: int, held: int = 0) -> bool:
        """For a value that has `held` bytes already. It releases late and fetched values if need be, oldest first."""
        if not held and self.is_crowded():
            return False
        while self.used + size > self.limit or size + self._unwritten > self._free:
            if not (self.would_fit(size) and self._release_oldest(for_disk=self.used + size <= self.limit)):
                return False
        self.used += size
        return True

    def would_fit(self, size: int, also_freed: int = 0) -> bool:
        """If all the late and fetched values were released."""
        return size - self._kept_bytes - also_freed <= self._vacant()

    def is_overdrawn(self) -> bool:
        """Whether room was taken that files still have, which the next sync removes."""
        leaving = self._ledger.leaving
        return leaving > 0 and leaving > self._vacant()

    def make_way(self, size: int) -> None:
        """For a value of our own, for which the disk has no room."""
        while self._free < size and self._release_oldest(for_disk=True):
            pass

    def reserve(self, reservation: Reservation, size: int) -> bool:
        """Let it grow to that size."""
        if size > reservation.size:
            if not self.take(size - reservation.size, reservation.size):
                return False
            self._reservations += not reservation.size
            self._change(reservation, size, reservation.written)
        return True

    def shrink(self, reservation: Reservation, size: int) -> None:
        self.used, self._reservations = self.used - reservation.size + size, self._reservations - (not size)
        self._change(reservation, size, reservation.written)

    def reserve_again(self, reservation: Reservation, size: int, written: int) -> None:
        """What an earlier process had."""
        self.used, self._reservations = self.used + size, self._reservations + bool(size)
        self._change(reservation, size, written)

    def on_written(self, reservation: Reservation, size: int) -> None:
        self._free -= size
        self._change(reservation, reservation.size, reservation.written + size)

    def settle(self, reservation: Reservation, *, is_kept: bool) -> None:
        self.used -= 0 if is_kept else reservation.size
        self._free += 0 if is_kept else reservation.written
        self._reservations -= bool(reservation.size)
        self._change(reservation, reservation.size, reservation.size)

    # Complete values

    def add(self, row: Received, body: bytes | None, *, is_omitted: bool, is_plain: bool) -> None:
        """A value that is on disk, or about to be, in the space that it took."""
        if is_late := is_omitted or (bool(self._newest) and self.is_outdated(row.peer, row.header)):
            stored = row = self._entering(row, ReceiveState.LATE)
        elif is_plain and row.label in self.claimed and self.claimed[row.label][1]:
            # A `get` is a few steps from returning it, and so needs no commit of its own. `unclaim` undoes this.
            stored = self._recorded_ahead[row.label] = self._entering(row, ReceiveState.FETCHED)
            row = replace(row, order=stored.order)
        else:
            stored = row = self._entering(row, ReceiveState.READY)
        self._ledger.put(stored, body)
        self._hold(row, is_new=True)
        if is_late:
            self.trim()

    def claim(self, labels: list[Label], claimant: Claimant, *, is_sure: bool) -> None:
        """With `is_sure`, the caller takes the value as soon as it comes, unless that cannot be decoded."""
        # A process that is killed just then must find the value again, as after any `get`.
        is_safe = self._staging.keep_tags > 0 and self._staging.keep_for is None
        self.claimed |= dict.fromkeys(labels, (claimant, is_sure and is_safe))

    def unclaim(self, labels: Iterable[Label]) -> None:
        for label in labels:
            self.claimed.pop(label, None)
            if self._recorded_ahead.pop(label, None):
                self._ledger.put(self.values[label])

    def recorded_ahead(self) -> list[Received]:
        """The values whose rows say that they were fetched, as they really are."""
        return [
            replace(row, state=ReceiveState.READY, process=0, kept_since=0) for row in self._recorded_ahead.values()
        ]

    def was_given(self, row: Received) -> bool:
        """To a caller, or it is being decoded for one."""
        return bool(row.process) or (row.label in self.claimed and self.claimed[row.label][0].result is not None)

    def discard(self, label: Label) -> None:
        """As if it had never come."""
        self._recorded_ahead.pop(label, None)
        self._release(label, state=ReceiveState.FAILED, status=Status.CANCELLED, reason="")
        if label in self.claimed:
            self.claimed[label][0].on_discarded(label)

    def fetched(self) -> list[Label]:
        """By this process. What an earlier one fetched since the last checkpoint may yet be asked for again."""
        labels = self._expendable[ReceiveState.FETCHED]
        return [label for label in labels if self.values[label].process == self._ledger.process]

    def on_saved(self, fetched: list[Label]) -> None:
        self._has_checkpoint = True
        for label in fetched:
            if label in self.values:
                self._release(label, is_spent=True)

    def spare(self, labels: Iterable[Label]) -> None:
        """Closing keeps these, since an error has advised coming back for them."""
        self._spared.update(labels)

    def find(self, peer: str, attempt: bytes) -> Received | None:
        label = self._labels.get((peer, attempt))
        return self.values[label] if label else None

    def unfetched(self, peer: str, name: str | None = None) -> Iterator[Received]:
        """In order of arrival."""
        return map(self.values.__getitem__, self._unfetched.of(peer, name))

    def fetched_before(self, peer: str, name: str | None = None) -> Iterator[Received]:
        """By an earlier process, and not again by this one."""
        return map(self.values.__getitem__, self._fetched_before.of(peer, name))

    def latest_files(self, peer: str) -> list[Received]:
        return [self.values[label] for label in self._latest_files.get(peer, ()) if label in self.values]

    def newest_serial(self, peer: str, name: str) -> int:
        return self._newest.get((peer, name), 0)

    def is_outdated(self, peer: str, header: Header | None) -> bool:
        return header is not None and 0 < header.serial < self._newest.get((peer, header.name), 0)

    def note_newest(self, newest: Received) -> None:
        """Older ones can still be fetched by their tags for a while, like values that `gather` went on without."""
        key = newest.label[:2]
        self._newest[key] = newest.serial
        self._ledger.put(Newest(*key, newest.serial))
        for label in set(self._fetched_before.of(*key)) - {newest.label}:
            self._fetched_before.discard(label)
        for row in [row for row in self.unfetched(*key) if row.age() < newest.age()]:
            self.note_late(row.label)

    def note_fetched(self, label: Label) -> None:
        self._unlist(label)
        self.claimed.pop(label, None)
        if (row := self._recorded_ahead.get(label)) is None:
            self._ledger.put(row := self._entering(self.values[label], ReceiveState.FETCHED))
        self._hold(row)
        self._recorded_ahead.pop(label, None)  # Last, so that it is still undone if Ctrl-C lands here.

    def note_late(self, label: Label, damage: str = "") -> None:
        """A damaged one stays while there is room, in case its file can be restored."""
        if (row := self.values.get(label)) and row.state is ReceiveState.READY:
            self._unlist(label)
            self._recorded_ahead.pop(label, None)
            self._ledger.put(row := self._entering(replace(row, reason=damage), ReceiveState.LATE))
            self._hold(row)

    def note_used(self, label: Label) -> None:
        """It was fetched, and nobody wants it again. It stays a little, as a base for its sender's next value."""
        self.unclaim([label])
        self.note_late(label) if self._staging.keep_for is None else self._release(label)

    def omit(self, labels: Iterable[Label]) -> None:
        """Nobody is going to wait for these values, so they must not hold their space for good."""
        for label in labels:
            self._ledger.finish(Omitted(label, self._ledger.process))
            self.note_late(label)

    def keep(self, row: Received) -> bool:
        """A file of our own, which stands in for values that were used. It is kept as they would be, if it fits."""
        if has_room := self.take(row.space):
            self._ledger.put(row := self._entering(row, ReceiveState.FETCHED))
            self._hold(row)
        return has_room

    def forget(self, peer: str, name: str) -> None:
        """No more values of that name are going to be fetched."""
        kept = [label for state in self._expendable for label in self._by_name.get((state, peer, name), ())]
        self._release_all([*kept, *self._unfetched.of(peer, name)])
        if serial := self._newest.pop((peer, name), 0):
            self._ledger.drop(Newest(peer, name, serial))

    def trim(self) -> None:
        """Release all but the last `keep_tags` of each name, and fetched ones that are past `keep_for`."""
        untrimmed, self._untrimmed, self.is_trim_due = self._untrimmed, {}, False
        for key in untrimmed:
            alike = self._by_name.get(key, [])
            if self._keeps_unsaved and key[0] is ReceiveState.FETCHED and key[1:] not in self._newest:
                continue
            older = alike[: max(0, len(alike) - self._staging.keep_tags)]
            self._release_all([label for label in older if not self._is_unsaved(label)])
        most = self.most_unfetched if self._keeps_unsaved else MOST_EXPENDABLE
        while sum(map(len, self._expendable.values())) > most and self._release_oldest():
            pass
        fetched = self._expendable[ReceiveState.FETCHED]
        if self._free < _AMPLE_BYTES and fetched:
            newest = self.values[next(reversed(fetched))].space
            while self._free < min(_AMPLE_BYTES, self._kept_bytes - newest) and self._release_oldest(for_disk=True):
                pass
        if self._staging.keep_for is not None:
            date = int(self._clock.epoch + self._clock.now) - self._staging.keep_for
            self._release_all(list(takewhile(lambda label: self.values[label].kept_since <= date, fetched)))

    def close(self, *, is_job_over: bool) -> None:
        """If so, nobody is going to ask for the kept values."""
        self.unclaim(list(self._recorded_ahead))
        self.trim()
        for labels in self._expendable.values() if is_job_over else ():
            for label in list(labels):
                if label not in self._spared and self.values[label].ends_with_job(self._staging.keep_for):
                    self._release(label)

    def _vacant(self) -> int:
        return min(self.limit - self.used, self._free - self._unwritten)

    def _change(self, reservation: Reservation, size: int, written: int) -> None:
        self._unwritten += max(0, size - written) - max(0, reservation.size - reservation.written)
        reservation.size, reservation.written = size, written

    def _entering(self, row: Received, state: ReceiveState) -> Received:
        self._order += 1
        since = 0 if state is ReceiveState.READY else int(self._clock.epoch + self._clock.now)
        process = self._ledger.process if state is ReceiveState.FETCHED else 0
        return replace(row, state=state, process=process, order=self._order, kept_since=since)

    def _hold(self, row: Received, *, is_new: bool = False) -> None:
        label = self._labels[row.peer, row.attempt] = row.label
        self.values[label] = row
        if is_new and not row.is_inline:
            self._latest_files.setdefault(row.peer, deque(maxlen=2)).append(label)
        if row.state is ReceiveState.READY:
            self._unfetched.add(label)
        else:
            self._kept_bytes += row.space
            self._expendable[row.state][label] = self._untrimmed[key := (row.state, *label[:2])] = None
            self._by_name.setdefault(key, []).append(label)
            self.is_trim_due |= not row.is_inline or row.state is ReceiveState.LATE

    def _unlist(self, label: Label) -> None:
        if (state := self.values[label].state) is ReceiveState.READY:
            self._unfetched.discard(label)
        else:
            if self._fetched_before.count:
                self._fetched_before.discard(label)
            self._kept_bytes -= self.values[label].space
            del self._expendable[state][label]
            (alike := self._by_name[key := (state, *label[:2])]).remove(label)
            if not alike:
                del self._by_name[key]

    def _release_all(self, labels: list[Label]) -> None:
        for label in labels:
            if label not in self.claimed:
                self._release(label)

    def _release_oldest(self, *, for_disk: bool = False) -> bool:
        labels = (label for state in self._expendable.values() for label in state if label not in self.claimed)
        if for_disk and self._has_checkpoint:
            labels = (label for label in labels if not self._is_unsaved(label))
        if oldest := next(labels, None):
            if self._is_unsaved(oldest) and not self._has_warned:
                self._has_warned = True
                self._ledger.log(f"{_OUT_OF_ROOM}; call save() more often, or raise staging.limit")
            self._release(oldest)
        return oldest is not None

    def _is_unsaved(self, label: Label) -> bool:
        """Whether a run that goes on from its checkpoint would fetch it again. `latest` gives only the newest."""
        row = self.values[label]
        return self._keeps_unsaved and row.state is ReceiveState.FETCHED and not self.is_outdated(row.peer, row.header)

    def _release(self, label: Label, state: ReceiveState = ReceiveState.RELEASED, **changes: Any) -> None:
        self._unlist(label)
        row = self.values.pop(label)
        del self._labels[row.peer, row.attempt]
        self._ledger.finish(replace(row, state=state, **changes))
        self.used -= row.space
        if not row.is_inline:
            self._ledger.dispose(row)
        self._free += row.space  # A small one's comes back when the journal is compacted.
