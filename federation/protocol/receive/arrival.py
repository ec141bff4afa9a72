"""One attempt on its way in. Its frames come in any order, and any number of times."""

from blake3 import blake3

from federation.protocol.receive.space import Reservation
from federation.protocol.rows import Received, ReceiveState, add_checksum, space_for
from federation.wire.frames import MAX_RANGES, Closing, Header, Slice, Status
from federation.wire.ranges import Ranges
from federation.wire.statement import Proof

_EARLY_DIGESTS = 4096


class RefusalError(Exception):
    def __init__(self, status: Status, reason: str, *, is_superseded: bool = False, serial: int = 0) -> None:
        """`serial` is the value's, in case its header has not come."""
        super().__init__(reason)
        self.status, self.reason, self.is_superseded, self.serial = status, reason, is_superseded, serial


class Arrival:
    def __init__(self, row: Received, now: float) -> None:
        """The row is an earlier process's, or else blank."""
        self.peer, self.attempt, self.name, self.tag = row.peer, row.attempt, row.name, row.tag
        self.header, self.closing, self.proof = row.header, row.closing, row.proof or Proof()
        self.stride, self.extent, self.staged = row.stride, row.extent, Ranges(row.staged)
        self.bytes_staged, self.checksum = row.bytes_staged()[0], row.checksum
        self.wanted, self.room = max(row.space, row.header.at_least if row.header else 0), Reservation()
        self.reach = row.extent
        """How long its file may be. A write that failed may have gone beyond the `extent`."""
        self.began = self.fed_at = self.fitted_at = now
        """The last is when it was last seen not to be too large for the disk."""
        self.failing_since: float | None = None
        self.is_checking = False
        self._hash, self._hashed = blake3(), 0
        self._early: dict[int, bytes] | None = None if row.extent else {}
        """The digests of slices that came ahead of their turn. None once only reading the file can give the digest."""

    def row(self) -> Received:
        facts = self.name, self.tag, self.header, self.closing, self.stride, self.extent, self.room.size, self.checksum
        staged = tuple(self.staged.pairs())
        return Received(self.peer, self.attempt, ReceiveState.PARTIAL, *facts, staged=staged, proof=self.proof)

    def acknowledged(self) -> list[tuple[int, int]]:
        """A sender takes a receipt for every frame, with no verdict, as a sign that we lost some. So that omits one."""
        if self.closing and self.has_every_frame():
            return [(0, self.closing.position)]
        return self.staged.pairs()[:MAX_RANGES]

    def on_fed(self, now: float) -> None:
        self.fed_at = now

    def on_fitted(self, now: float) -> None:
        self.fitted_at = now

    def on_disk(self, failing_since: float | None) -> None:
        self.failing_since = failing_since

    def on_checking(self, is_checking: bool) -> None:
        self.is_checking = is_checking

    def on_named(self, name: str, tag: str) -> None:
        self.name, self.tag = name, tag

    def want(self, size: int, *, is_inline: bool = False) -> None:
        """Room for at least that much of the stream, or for a small value's payload."""
        self.wanted = space_for(size if is_inline else max(self.wanted, size), is_inline=is_inline)

    def on_writing(self, frame: Slice) -> None:
        self.reach = max(self.reach, frame.offset + frame.size)

    def admit(self, frame: Slice) -> None:
        if frame.size > frame.stride or self.stride not in (0, frame.stride):
            raise RefusalError(Status.CORRUPT, "the value's slices disagree on their size")
        if self.closing and frame.position >= self.closing.position:
            raise RefusalError(Status.CORRUPT, "the value has a slice beyond its closing frame")
        self.stride = frame.stride

    def add_header(self, header: Header) -> None:
        self.header = header
        self.staged.add(0)
        # Room is taken only when slices come, or a later value could hold it while they queue behind this one.
        self.wanted = max(self.wanted, header.at_least)

    def add_slice(self, frame: Slice, digest: bytes, crc: int | None) -> None:
        self.admit(frame)
        self.staged.add(frame.position)
        self.extent, self.bytes_staged = max(self.extent, frame.offset + frame.size), self.bytes_staged + frame.size
        self.checksum = add_checksum(self.checksum, frame.position, crc or 0)
        if self._early is None or crc is None or len(self._early) > _EARLY_DIGESTS:
            self._early = None
            return
        self._early[frame.position] = digest
        while self._hashed + 1 in self._early:
            self._hashed += 1
            self._hash.update(self._early.pop(self._hashed))

    def add_closing(self, closing: Closing, proof: Proof) -> None:
        if self.closing is None:
            if self.extent > (closing.position - 1) * self.stride:
                raise RefusalError(Status.CORRUPT, "the value has a slice beyond its closing frame")
            self.closing, self.proof = closing, proof
            self.staged.add(closing.position)
        elif closing != self.closing:
            raise RefusalError(Status.CORRUPT, "the value has two closing frames")

    def has_every_frame(self) -> bool:
        return self.closing is not None and self.staged.pairs() == [(0, self.closing.position + 1)]

    def is_digest_checked(self) -> bool:
        """For one that has every frame. False if its content must be read to tell; raises if it is wrong."""
        assert self.closing is not None
        if not self.closing.size == self.extent == self.bytes_staged:
            raise RefusalError(Status.CORRUPT, "the value's slices do not add up to its size")
        if self._early is not None and self.closing.digest != self._hash.digest():
            raise RefusalError(Status.CORRUPT, "the value does not match its digest")
        return self._early is not None
