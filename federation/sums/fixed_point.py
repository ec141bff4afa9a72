"""Values as whole numbers, which can be masked, and whose sum does not depend on their order.

An array's numbers count in steps of its bound, which a small sum finds first. A single number has no bound, since that
would give it away. It takes a wide number, which holds any float times any weight exactly.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from federation.errors import CorruptDataError, LimitError
from federation.sums.layout import MOST_LEAVES, REALS, Array, Layout, Leaf, Number
from federation.sums.masks import BLOCK, WIDE_BYTES, Lengths, Pause, Vector
from federation.sums.results import LeafSum
from federation.sums.rounding import Rounder
from federation.sums.update import Update, reals_of

ONE = 1 << 1232
"""As a wide number. The last bit of a float is at least 2 ** -1074, and that of a weight at least 2 ** -152."""
_SHORT, _LONG, _WIDE = range(3)
_LARGEST = {_SHORT: (1 << 31) - (1 << 20), _LONG: (1 << 63) - (1 << 20)}
"""They leave room for the rounding of each site's numbers."""
_MOST_SITES_IF_SHORT = 128
"""The rounding of more would add up to more than float32's own."""
_MOST_WIDE, _MOST_BOUND = 2 * MOST_LEAVES, ONE << 1144


class Bounds(msgspec.Struct, array_like=True, frozen=True):
    """For each array of several numbers, something that its weighted sum cannot exceed."""

    wide: list[bytes]
    has_negatives: list[bool]
    has_whole_weights: bool
    sites: int = 1

    @classmethod
    def of(cls, update: Update) -> "Bounds":
        """Only powers of two, so that no difference of two sums shows more than that.

        The weight is rounded up apart. Otherwise arrays whose peaks the arbiter knows would narrow it down.
        """
        places = [place for place, leaf in enumerate(update.layout.leaves.values()) if _has_bound(leaf)]
        peaks = (update.peaks[place] for place in places)
        powers = (int(_next_power(peak) * _next_power(update.weight) * ONE) if peak else 0 for peak in peaks)
        has_negatives = [update.has_negatives[place] for place in places]
        return cls([each.to_bytes(WIDE_BYTES) for each in powers], has_negatives, update.has_whole_weight)

    @classmethod
    def summed(cls, total: Vector, sites: int) -> "Bounds":
        fractional, *numbers = total.wide(sites)
        if not all(0 <= each < _MOST_BOUND for each in numbers):
            raise CorruptDataError("a bound is impossible, so some site has not followed the protocol")
        return cls([each.to_bytes(WIDE_BYTES) for each in numbers], (total.short > 0).tolist(), not fractional, sites)

    @staticmethod
    def lengths(layout: Layout) -> Lengths:
        arrays = sum(map(_has_bound, layout.leaves.values()))
        return Lengths(arrays, 0, 1 + arrays)

    def numbers(self) -> list[int]:
        return list(map(int.from_bytes, self.wide))

    def vector(self) -> Vector:
        vector = Vector.zeros(Lengths(len(self.wide), 0, 1 + len(self.wide)))
        vector.short[:] = self.has_negatives
        vector.set_wide([not self.has_whole_weights, *self.numbers()])
        return vector

    def plus(self, other: "Bounds") -> "Bounds":
        wide = [sum(pair).to_bytes(WIDE_BYTES) for pair in zip(self.numbers(), other.numbers(), strict=True)]
        has_negatives = list(map(any, zip(self.has_negatives, other.has_negatives, strict=True)))
        return Bounds(wide, has_negatives, self.has_whole_weights and other.has_whole_weights, self.sites + other.sites)

    def covers(self, part: "Bounds") -> bool:
        is_alike = len(part.wide) == len(self.wide) and part.has_whole_weights >= self.has_whole_weights
        return is_alike and all(ours >= theirs for ours, theirs in zip(self.numbers(), part.numbers(), strict=True))


class _Field(NamedTuple):
    leaf: Leaf
    part: int
    place: slice
    step: Fraction
    is_whole: bool


class Scale:
    """Where each leaf lies in a vector, and in what steps. Every party works out the same."""

    def __init__(self, layout: Layout, bounds: Bounds) -> None:
        self._bounds, self._fields, each_bound = bounds, list[_Field](), iter(bounds.numbers())
        ends = [0, 0, 1]  # The first wide number is the weight.
        for leaf in layout.leaves.values():
            is_whole = bounds.has_whole_weights and (isinstance(leaf, Number) or leaf.is_integer)
            bound = Fraction(next(each_bound), ONE) if _has_bound(leaf) else None
            part, step = _place(leaf, bound, bounds.sites, is_whole=is_whole)
            size = leaf.size if isinstance(leaf, Array) else 2  # A number also says whether it was a float.
            self._fields.append(_Field(leaf, part, slice(ends[part], ends[part] + size), step, is_whole))
            ends[part] += size
        if ends[_WIDE] > 1 + _MOST_WIDE:
            raise LimitError(f"more than {_MOST_WIDE:,} integers may have a weighted sum of 2 ** 61 or more")
        self.lengths = Lengths(*ends)

    def encode(self, update: Update, party: str, pause: Pause) -> Vector:
        pairs = zip(self._fields, update.values, strict=True)
        arrays = (reals_of(field.leaf, value) for field, value in pairs if field.part != _WIDE)
        rounder = Rounder(party, update.weight, arrays, self._bounds.sites)
        vector, wide = Vector.zeros(self.lengths), [int(update.weight * ONE)]
        for field, value in zip(self._fields, update.values, strict=True):
            numbers = reals_of(field.leaf, value)
            if field.part == _WIDE:
                wide += wide_numbers(numbers, update.weight)
                wide += [isinstance(value, float)] * isinstance(field.leaf, Number)
                continue
            words, factor = _words(vector, field), update.weight / field.step
            for start in range(0, len(words), BLOCK):
                block, result = numbers[start : start + BLOCK], words[start : start + BLOCK]
                if field.is_whole:  # A weight that needs more bits has only zeros to weigh.
                    result[:] = block.astype(np.int64) * np.int64(int(update.weight) % (1 << 63))
                else:
                    rounder.round(block, factor, result)
                pause()
        vector.set_wide(wide)
        return vector

    def decode(self, total: Vector, sites: int) -> tuple[list[LeafSum], Fraction]:
        """With the weight."""
        wide, totals = total.wide(sites), []
        for field, has_negatives in zip(self._bounded(), self._bounds.has_negatives, strict=True):
            if field.part != _WIDE and not has_negatives:  # The dither must not make a variance negative.
                np.maximum(words := _words(total, field), 0, out=words)
        for field in self._fields:
            if field.part != _WIDE:
                totals.append(LeafSum(_words(total, field), field.step, field.is_whole))
            elif isinstance(field.leaf, Number):
                number, floats = wide[field.place]
                totals.append(wide_sum([number], is_whole=field.is_whole and not floats))
            else:
                totals.append(wide_sum(wide[field.place], is_whole=field.is_whole))
        if wide[0] <= 0:
            raise CorruptDataError("the weight is not above 0, so some site has not followed the protocol")
        return totals, Fraction(wide[0], ONE)

    def suits(self, rest: Bounds) -> bool:
        """Whether it is as exact as promised for the sites that are left, though lost ones have widened its bounds.

        Their rounding grows with the root of their number, so a few of them can do with a smaller share of a bound.
        """
        least = Fraction(min(math.sqrt(rest.sites) / 8, 1 / 2))
        triples = zip(self._bounded(), self._bounds.numbers(), rest.numbers(), strict=True)
        is_fine = all(field.is_whole or left >= least * bound for field, bound, left in triples)
        return is_fine and rest.has_whole_weights <= self._bounds.has_whole_weights

    def _bounded(self) -> Iterator[_Field]:
        return (field for field in self._fields if _has_bound(field.leaf))


def wide_numbers(numbers: NDArray[Any], weight: Fraction) -> list[int]:
    return [int(Fraction(each) * weight * ONE) for each in numbers.tolist()]


def wide_sum(numbers: Sequence[int], *, is_whole: bool) -> LeafSum:
    if is_whole:
        return LeafSum(np.array([each // ONE for each in numbers], object), Fraction(1), True)
    return LeafSum(np.array(numbers, object), Fraction(1, ONE), False)


def _has_bound(leaf: Leaf) -> bool:
    return isinstance(leaf, Array) and any(length != 1 for length in leaf.shape)


def _next_power(number: Fraction) -> Fraction:
    """For a float or an integer, whose denominator is a power of two."""
    return Fraction(1 << (number.numerator - 1).bit_length(), number.denominator)


def _place(leaf: Leaf, bound: Fraction | None, sites: int, *, is_whole: bool) -> tuple[int, Fraction]:
    """With its step."""
    if bound is None or not isinstance(leaf, Array):
        return _WIDE, Fraction(1, ONE)
    if is_whole:
        return next((part for part, largest in _LARGEST.items() if bound <= largest), _WIDE), Fraction(1)
    if REALS[leaf.dtype] == "float32" and sites <= _MOST_SITES_IF_SHORT:
        return _SHORT, (bound or Fraction(1)) / _LARGEST[_SHORT]
    return _LONG, _next_power(bound or Fraction(1)) / (1 << 62)


def _words(vector: Vector, field: _Field) -> NDArray[Any]:
    return (vector.short.view(np.int32) if field.part == _SHORT else vector.long.view(np.int64))[field.place]
