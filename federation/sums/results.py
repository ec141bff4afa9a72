"""From a sum's numbers to a mean and a sum that are shaped like the values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from federation.errors import ConfigError
from federation.party import Party
from federation.sums.layout import REALS, Array, Layout, Leaf, Number
from federation.sums.masks import BLOCK, Pause

_INT64 = range(-(1 << 63), 1 << 63)
_SAFE_EXPONENT = 900


@dataclass(frozen=True, eq=False)
class Aggregate:
    mean: Any = field(repr=False)
    sum: Any = field(repr=False)
    """Of the values times their weights."""
    weight: int | float
    parties: list[Party]
    """Those that were counted, in the order given."""


class LeafSum(NamedTuple):
    """One leaf's weighted sum."""

    numbers: NDArray[Any]
    """They may be overwritten."""
    unit: Fraction
    is_whole: bool
    """Whether it is a sum of integers with whole weights. The unit is then 1."""


def check_libraries(layout: Layout) -> None:
    if any(isinstance(leaf, Array) and leaf.library == "torch" for leaf in layout.leaves.values()):
        try:
            import_module("torch")
        except ImportError:
            raise ConfigError("the values hold torch's tensors, and torch is not installed here") from None


def aggregate_of(
    layout: Layout, totals: Iterable[LeafSum], weight: Fraction, parties: list[Party], pause: Pause
) -> Aggregate:
    pairs = [_mean_and_sum(*each, weight, pause) for each in zip(layout.leaves.values(), totals, strict=True)]
    mean, total = map(layout.build, zip(*pairs, strict=True))
    return Aggregate(mean, total, int(weight) if weight.denominator == 1 else float(weight), parties)


def scaled(numbers: NDArray[Any], ratio: Fraction) -> NDArray[Any]:
    """As float64, or wider. The ratio itself may be beyond a float's range."""
    kind, shift = np.result_type(numbers, np.float64), ratio.numerator.bit_length() - ratio.denominator.bit_length() + 1
    if abs(shift) < _SAFE_EXPONENT:
        product = np.multiply(numbers, float(ratio), dtype=kind)
    elif shift > 0:
        product = np.ldexp(numbers.astype(kind), shift - 2) * float(ratio / Fraction(2) ** (shift - 2))
    else:
        product = np.ldexp(numbers.astype(kind) * float(ratio / Fraction(2) ** shift), shift)
    return np.asarray(product)


def _mean_and_sum(leaf: Leaf, total: LeafSum, weight: Fraction, pause: Pause) -> tuple[Any, Any]:
    numbers, unit, is_whole = total
    if isinstance(leaf, Number):
        return _as_float(numbers[0] * unit / weight), numbers[0] if is_whole else _as_float(numbers[0] * unit)
    if is_whole:
        mean, summed = _rounded_quotients(numbers, int(weight)).astype(leaf.dtype), _as_integers(numbers)
    else:
        kind = np.dtype("float64" if leaf.is_integer else REALS[leaf.dtype])
        mean = _as_floats(numbers, unit / weight, np.empty(len(numbers), kind), pause)
        is_reusable = numbers.itemsize == kind.itemsize and numbers.dtype != object
        summed = _as_floats(numbers, unit, numbers.view(kind) if is_reusable else np.empty_like(mean), pause)
        if leaf.is_integer:
            mean = _nearest_integers(mean, np.dtype(leaf.dtype))
    return _shaped(leaf, mean, leaf.dtype), _shaped(leaf, summed, None)


def _as_float(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _as_floats(numbers: NDArray[Any], ratio: Fraction, result: NDArray[Any], pause: Pause) -> NDArray[Any]:
    with np.errstate(over="ignore", under="ignore"):
        for start in range(0, len(numbers), BLOCK):
            block = numbers[start : start + BLOCK]
            is_exact = block.dtype == object
            result[start : start + BLOCK] = [_as_float(x * ratio) for x in block] if is_exact else scaled(block, ratio)
            pause()
    return result


def _rounded_quotients(numbers: NDArray[Any], divisor: int) -> NDArray[Any]:
    numbers = numbers.astype(np.int64 if divisor in _INT64 and numbers.dtype != object else object)
    rest = numbers % divisor
    quotients: NDArray[Any] = numbers // divisor + (rest >= divisor - rest)
    return quotients


def _as_integers(numbers: NDArray[Any]) -> NDArray[Any]:
    """Python's own, if they outgrow int64."""
    return numbers if numbers.dtype == object and not all(x in _INT64 for x in numbers) else numbers.astype(np.int64)


def _nearest_integers(floats: NDArray[Any], kind: np.dtype[Any]) -> NDArray[Any]:
    low, high = (0, 1) if kind == np.bool_ else (np.iinfo(kind).min, np.iinfo(kind).max)
    nearest: NDArray[Any] = np.rint(floats).clip(low, high if float(high) == high else np.nextafter(float(high), 0))
    return nearest.astype(kind)


def _shaped(leaf: Array, numbers: NDArray[Any], dtype: str | None) -> Any:
    array = (numbers.view(leaf.dtype) if leaf.dtype.startswith("complex") else numbers).reshape(leaf.shape)
    if leaf.library == "numpy" or array.dtype == object:
        return array.astype(dtype or array.dtype, copy=False)
    tensor = (torch := import_module("torch")).from_numpy(array)
    return tensor.to(getattr(torch, dtype)) if dtype else tensor
