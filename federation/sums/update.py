"""One party's value and weight, checked."""

import math
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from federation.errors import ConfigError, LimitError
from federation.sums.layout import REALS, Array, Leaf, Number, name_of, take_apart

LEAST_WEIGHT, MOST_WEIGHT = 1e-30, 1e30
_LARGEST = 1 << 1024
"""No float is as large."""


class Update:
    def __init__(self, value: Any, weight: object) -> None:
        self.weight = _as_weight(weight)
        self.layout, self.values = take_apart(value)
        self.peaks: list[Fraction] = []
        """Each leaf's largest magnitude."""
        self.has_negatives: list[bool] = []
        self.size = len(self.layout.encoded)
        """In bytes."""
        for (path, leaf), each in zip(self.layout.leaves.items(), self.values, strict=True):
            numbers = reals_of(leaf, each)
            ends = (
                [each] if isinstance(leaf, Number) else [numbers.min(initial=0).item(), numbers.max(initial=0).item()]
            )
            if isinstance(each, int) and abs(each) >= _LARGEST:
                raise LimitError(f"{name_of(path)} is larger than any float")
            if not all(-_LARGEST < end < _LARGEST for end in ends):
                raise ConfigError(f"{name_of(path)} holds NaN or infinity, which would spoil the sum")
            self.peaks.append(max(abs(Fraction(end)) for end in ends))
            self.has_negatives.append(ends[0] < 0)
            self.size += getattr(each, "nbytes", 8)

    @property
    def has_whole_weight(self) -> bool:
        return self.weight.denominator == 1

    def copy(self) -> "Update":
        values = [np.copy(each) if isinstance(each, np.ndarray) else _cloned(each) for each in self.values]
        return Update(self.layout.build(values), self.plain_weight())

    def plain_weight(self) -> int | float:
        return int(self.weight) if self.has_whole_weight else float(self.weight)


def reals_of(leaf: Leaf, value: Any) -> NDArray[Any]:
    """Flat, and if possible without a copy."""
    if not isinstance(leaf, Array):
        return np.array([value], object)
    if leaf.library == "torch":
        tensor = value.cpu().resolve_conj().resolve_neg()
        value = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    if leaf.dtype.startswith("complex"):
        value = np.ascontiguousarray(value, leaf.dtype).reshape(-1).view(REALS[leaf.dtype])
    return np.ascontiguousarray(value, REALS[leaf.dtype]).reshape(-1)


def _cloned(value: Any) -> Any:
    return value if isinstance(value, int | float) else value.clone()


def _as_weight(weight: Any) -> Fraction:
    number = math.nan
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        weight = weight.item() if hasattr(weight, "item") else weight
        number = weight if isinstance(weight, int) else math.nan if isinstance(weight, str | bytes) else float(weight)
    if not LEAST_WEIGHT <= number <= MOST_WEIGHT:
        # With a weight of 0 among two sites, the sum would be the other's value.
        raise ConfigError(f"the weight must be a number above 0, from {LEAST_WEIGHT:g} to {MOST_WEIGHT:g}")
    return Fraction(number)
