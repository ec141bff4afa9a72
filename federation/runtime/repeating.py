"""Whether a repeated `remote` has the value that was sent before, of which we have kept only digests."""

from functools import cache, partial
from typing import Any

from federation.codec.contents import Consent, Contents
from federation.codec.likeness import holds_set, likeness_of
from federation.codec.values import encode
from federation.protocol.rows import Sent
from federation.wire.slicing import StreamDigest


class Repeat:
    def __init__(self, value: Any, consent: Consent, earlier: list[Sent]) -> None:
        self._value, self._earlier = value, [(row, row.closing) for row in earlier if row.closing and row.stride]
        self._digest = cache(partial(_digest_of, value, consent))
        self.likeness = likeness_of(value, consent, max((closing.size for _, closing in self._earlier), default=0))

    def differing(self) -> list[tuple[Sent, bytes | None]]:
        """Each with the digest that this value would have had in its place."""
        unlike = [(row, each) for row, each in self._earlier if not (self.likeness and self.likeness == each.likeness)]
        return [(row, digest) for row, each in unlike if (digest := self._digest(row.stride)) != each.digest]

    def is_certain(self) -> bool:
        """Without two likenesses there are only the bytes, which differ for a set from one process to the next."""
        return bool(self.likeness and all(each.likeness for _, each in self._earlier)) or not holds_set(self._value)


def _digest_of(value: Any, consent: Consent, stride: int) -> bytes | None:
    try:
        encode(value, stream := StreamDigest(stride), contents=Contents(consent))
    except Exception:  # Whatever is wrong with it, the value that was sent was not like that.
        return None
    return stream.digest()
