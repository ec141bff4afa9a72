"""The reduce operations."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

_COMBINERS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def operation_for(op: Any, dtype: torch.dtype) -> str:
    """Its name. Raises unless it works on that dtype."""
    operation: str = getattr(op, "op", op).name
    if not _works(operation, dtype):
        raise NotImplementedError(f"the fedbus backend has no ReduceOp.{operation} for {dtype}")
    return operation


def reduce(operation: str, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """In the order of the ranks. Narrow floats are rounded only once, at the end."""
    dtype = parts[0].dtype
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    total = parts[0].to(torch.float32 if is_narrow else dtype, copy=True)
    for part in parts[1:]:
        _COMBINERS[operation](total, part.to(total.dtype), out=total)
    if operation == "AVG":
        total /= len(parts)
    return total.to(dtype)


@cache
def _works(operation: str, dtype: torch.dtype) -> bool:
    try:
        reduce(operation, [torch.empty(1, dtype=dtype, device="cpu")] * 2)
    except (KeyError, RuntimeError):
        return False
    return True
