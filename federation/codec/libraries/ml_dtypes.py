"""The dtypes that ml_dtypes adds to numpy, such as bfloat16. They go by name, since they share type codes."""

from typing import Any

import ml_dtypes
import numpy as np

from federation.codec.libraries import require
from federation.codec.policy import not_found

_TYPES = {
    name: each for name, each in vars(ml_dtypes).items() if isinstance(each, type) and issubclass(each, np.generic)
}


def reduce_dtype(dtype: np.dtype[Any]) -> Any:
    return build_dtype, (dtype.type.__name__, dtype.str[0], None if dtype.metadata is None else dict(dtype.metadata))


def build_dtype(name: str, byte_order: Any, metadata: dict[str, Any] | None) -> np.dtype[Any]:
    require(type(name) is type(byte_order) is str and byte_order in ("<", ">", "|"), "dtype")
    if name not in _TYPES:  # The sender's release is newer.
        raise not_found("ml_dtypes", name)
    dtype = np.dtype(_TYPES[name])
    if dtype.str[0] != byte_order:
        dtype = dtype.newbyteorder(byte_order)
    return dtype if metadata is None else np.dtype(dtype, metadata=metadata)
