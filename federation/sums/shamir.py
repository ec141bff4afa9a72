"""Shamir's secret sharing: any `threshold` of the shares give the secret, and fewer say nothing of it."""

import math
from collections.abc import Callable, Sequence

SECRET_BYTES, SHARE_BYTES = 32, 33
_PRIME = (1 << 256) + 297


def split(secret: bytes, threshold: int, holders: int, random_bytes: Callable[[int], bytes]) -> list[bytes]:
    """The share of the holder at each place, from 0."""
    # Twice the bytes that are needed, so that the remainder has no bias.
    coefficients = [int.from_bytes(random_bytes(2 * SECRET_BYTES)) % _PRIME for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in range(1, holders + 1):
        y = 0
        for coefficient in coefficients:
            y = y * x + coefficient
        shares.append((y % _PRIME).to_bytes(SHARE_BYTES))
    return shares


def joiner(places: Sequence[int]) -> Callable[[Sequence[bytes]], bytes]:
    """What gives a secret from the shares of the holders at these places."""
    factors = []
    for place in places:
        others = [other for other in places if other != place]
        divisor = math.prod(other - place for other in others)
        factors.append(math.prod(other + 1 for other in others) * pow(divisor, -1, _PRIME) % _PRIME)

    def join(shares: Sequence[bytes]) -> bytes:
        secret = sum(factor * int.from_bytes(share) for factor, share in zip(factors, shares, strict=True)) % _PRIME
        return secret.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]

    return join
