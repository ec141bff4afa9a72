"""Rounds weighted floats to whole steps, so that what is rounded away says nothing of the weight.

An arbiter often knows some of the floats, such as those of a frozen layer. If each site rounded to the nearest step,
their sum would show every site's weight. So a little noise is added first, called dither. It is drawn from the
site's other floats, so the same values always give the same sum.
"""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from federation.sums.results import scaled

_FEW_SITES = 20
"""The noise of more sites hides each one's rounding better, so each adds less."""
_SAMPLED, _LEAST_VARIETY = 4096, 32
_SPLITTER = float((1 << 27) + 1)


class Rounder:
    def __init__(self, party: str, weight: Fraction, arrays: Iterable[NDArray[Any]], sites: int) -> None:
        digest = blake3(f"{party} {weight}".encode(), derive_key_context="fedbus sum dither 1")
        for array in filter(_is_varied, arrays):
            digest.update(array.view(np.uint8).data)
        self._stream = Cipher(algorithms.AES(digest.digest()), modes.CTR(bytes(16))).encryptor()
        self._draws = 4 if sites <= _FEW_SITES else 2

    def round(self, numbers: NDArray[Any], factor: Fraction, result: NDArray[Any]) -> None:
        """Each number times the factor. For results of 8 bytes, the factor must have at most 53 bits."""
        if result.itemsize == 4:
            product = scaled(numbers, factor)
            np.rint(product + self._dither(numbers), out=result, casting="unsafe")
        else:  # A float64 has fewer bits than the result, and its own rounding would show the weight too.
            power = Fraction(2) ** (factor.numerator.bit_length() - factor.denominator.bit_length())
            product, error = _exact_product(scaled(numbers, power), float(factor / power))
            np.rint(product, out=result, casting="unsafe")
            result += np.rint(product - np.rint(product) + error + self._dither(numbers)).astype(np.int64)

    def _dither(self, numbers: NDArray[Any]) -> NDArray[np.float32]:
        """The sum of a few draws, each even between -1/2 and 1/2. A zero needs none."""
        draws = np.frombuffer(self._stream.update(bytes(2 * self._draws * len(numbers))), "<i2")
        noise: NDArray[np.float32] = draws.reshape(self._draws, -1).sum(axis=0, dtype=np.float32)
        noise *= np.float32(2**-16)
        noise[numbers == 0] = 0
        return noise


def _is_varied(array: NDArray[Any]) -> bool:
    """The noise would confirm a guess at what it is drawn from, so counts, flags and short arrays stay out."""
    return array.dtype.kind == "f" and len(np.unique(array[:: 1 + len(array) // _SAMPLED])) >= _LEAST_VARIETY


def _exact_product(numbers: NDArray[Any], factor: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """As the rounded product and what it lacks, by Dekker's method."""
    (high, low), (factor_high, factor_low), product = _halves(numbers), _halves(factor), numbers * factor
    return product, high * factor_high - product + high * factor_low + low * factor_high + low * factor_low


def _halves(number: Any) -> tuple[Any, Any]:
    high = (spread := number * _SPLITTER) - (spread - number)
    return high, number - high
