"""A running sum of values that are not masked, in types that are wider than theirs."""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from federation.sums.fixed_point import wide_numbers, wide_sum
from federation.sums.layout import REALS, Array, Layout, Leaf
from federation.sums.masks import BLOCK, Pause
from federation.sums.results import LeafSum
from federation.sums.update import Update, reals_of


class PlainSum:
    def __init__(self, layout: Layout) -> None:
        self._leaves = list(layout.leaves.values())
        self._sums = [np.zeros(*_room_for(leaf)) for leaf in self._leaves]
        self._bounds = [Fraction(0)] * len(self._leaves)
        self._is_whole = [not isinstance(leaf, Array) or leaf.is_integer for leaf in self._leaves]
        self.weight = Fraction(0)

    def add(self, update: Update, pause: Pause) -> None:
        self.weight += update.weight
        for index, (leaf, value) in enumerate(zip(update.layout.leaves.values(), update.values, strict=True)):
            self._is_whole[index] &= update.has_whole_weight and not isinstance(value, float)
            self._bounds[index] += update.peaks[index] * update.weight
            numbers = reals_of(leaf, value)
            if not isinstance(leaf, Array):
                self._sums[index][0] += wide_numbers(numbers, update.weight)[0]
                continue
            total = self._widened(index) if leaf.is_integer else self._sums[index]
            weight = total.dtype.type(update.plain_weight())
            for start in range(0, len(total), BLOCK):
                total[start : start + BLOCK] += np.multiply(
                    numbers[start : start + BLOCK], weight, dtype=total.dtype, casting="unsafe"
                )
                pause()

    def numbers(self) -> tuple[list[tuple[Any, ...]], Fraction]:
        """The fields of each leaf's `LeafSum`, and the weight. They may be stored, and so name no class of ours."""
        totals = [
            LeafSum(total, Fraction(1), is_whole)
            if isinstance(leaf, Array)
            else wide_sum(list(total), is_whole=is_whole)
            for leaf, total, is_whole in zip(self._leaves, self._sums, self._is_whole, strict=True)
        ]
        return list(map(tuple, totals)), self.weight

    def _widened(self, index: int) -> NDArray[Any]:
        """For integers, which must stay exact for as long as the weights are whole."""
        fits = max(self._bounds[index], self.weight) < 1 << 63
        kind = np.longdouble if not self._is_whole[index] else np.int64 if fits else object
        self._sums[index] = self._sums[index].astype(kind, copy=False)
        return self._sums[index]


def _room_for(leaf: Leaf) -> tuple[int, Any]:
    if not isinstance(leaf, Array):
        return 1, object
    return leaf.size, np.int64 if leaf.is_integer else np.float64 if REALS[leaf.dtype] == "float32" else np.longdouble
