"""One attempt on its way in, from frames that come in any order, any number of times."""

from blake3 import blake3

from federation.protocol.rows import Received, ReceiveState, add_checksum
from federation.wire.frames import MAX_RANGES, Buffer, Closing, Header, Slice, Status
from federation.wire.ranges import Ranges
from federation.wire.statement import Proof

_EARLY_DIGESTS = 4096
_UNSIGNED = Proof()


class RefusalError(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Arrival:
    def __init__(self, peer: str, attempt: bytes, now: float) -> None:
        self.peer, self.attempt = peer, attempt
        self.name: str | None = None
        self.tag: str | None = None
        self.header: Header | None = None
        self.closing: Closing | None = None
        self.proof = _UNSIGNED
        self.stride = self.extent = self.checksum = self.bytes_staged = 0
        self.staged = Ranges()
        self.body: Buffer | None = None
        """The payload of a small value."""
        self.wanted = self.reserved = 0
        self.is_held = False
        """Whether its last slice was turned away."""
        self.is_checking = self.is_omitted = self.is_logged = False
        self.began = self.fitted_at = self.fed_at = now
        self.failing_since: float | None = None
        self._hash: blake3 | None = None
        self._hashed = 0
        self._early: dict[int, bytes] | None = {}
        """The digests of slices that came ahead of their turn. None once only reading the file can give the digest."""

    @classmethod
    def restored(cls, row: Received, now: float) -> "Arrival":
        arrival = cls(row.peer, row.attempt, now)
        arrival.name, arrival.tag, arrival.header, arrival.closing = row.name, row.tag, row.header, row.closing
        arrival.stride, arrival.extent, arrival.staged = row.stride, row.extent, Ranges(row.staged)
        arrival.proof, arrival.bytes_staged = row.proof or _UNSIGNED, row.bytes_staged()[0]
        arrival.wanted = max(row.space, row.header.at_least if row.header else 0)
        arrival.reserved = row.space
        if row.extent:
            arrival._early = None
        return arrival

    @property
    def unwritten(self) -> int:
        return max(0, self.reserved - self.bytes_staged)

    def row(self, state: ReceiveState = ReceiveState.PARTIAL, order: int = 0) -> Received:
        is_partial = state is ReceiveState.PARTIAL
        return Received(
            *(self.peer, self.attempt, state, self.name, self.tag, self.header, self.closing),
            *(self.stride, self.extent, self.reserved, self.checksum, self.body is not None and not is_partial, order),
            staged=tuple(self.staged.pairs()) if is_partial else (),
            proof=self.proof if is_partial else None,
        )

    def acknowledged(self) -> list[tuple[int, int]]:
        """A sender takes a receipt for every frame, with no verdict, as a sign that we lost some. So that omits one."""
        if self.closing and self.has_every_frame():
            return [(0, self.closing.position)]
        return self.staged.pairs()[:MAX_RANGES]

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
        self.staged.add(frame.position)
        self.extent, self.bytes_staged = max(self.extent, frame.offset + frame.size), self.bytes_staged + frame.size
        if self._early is None or crc is None or len(self._early) > _EARLY_DIGESTS:
            self._early = None
            return
        self.checksum = add_checksum(self.checksum, frame.position, crc)
        self._early[frame.position], self._hash = digest, self._hash or blake3()
        while self._hashed + 1 in self._early:
            self._hashed += 1
            self._hash.update(self._early.pop(self._hashed))

    def add_whole(self, only: Slice, body: Buffer, closing: Closing, proof: Proof) -> None:
        self.stride, self.extent, self.bytes_staged, self.body = only.stride, only.size, only.size, body
        self.staged, self.closing, self.proof, self._early = Ranges([(0, 3)]), closing, proof, None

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
        if self._early is None:
            return False
        if self.closing.digest != (self._hash or blake3()).digest():
            raise RefusalError(Status.CORRUPT, "the value does not match its digest")
        return True
