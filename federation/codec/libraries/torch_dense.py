"""What every kind of tensor is made of: a dense tensor, as a numpy array of its bits in the order of its memory."""

import math
from typing import Any

import numpy as np
import torch

from federation.codec.libraries import ONE_LAYOUT, is_shape, memo, require
from federation.codec.libraries.numpy import Array, Shape
from federation.codec.policy import not_found

Arrangement = tuple[Shape, Shape]
"""A shape and its strides."""

CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each item size, a dtype that numpy has too."""


def name_of(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


DTYPES = {name_of(each): each for each in vars(torch).values() if type(each) is torch.dtype}


def dtype_named(name: str) -> torch.dtype:
    require(type(name) is str, "dtype")
    if name not in DTYPES:  # The sender's release is newer.
        raise not_found("torch", name)
    return DTYPES[name]


def is_quantized(dtype: torch.dtype) -> bool:
    return name_of(dtype).startswith(("qint", "quint"))


def is_dense(tensor: Any) -> bool:
    """For a constructor's argument. Only the items of such a tensor all lie in memory."""
    is_strided = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def take_apart(tensor: torch.Tensor) -> tuple[Array, Arrangement | None]:
    """Tied weights get the very same array, which pickle then writes once and gives to both."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    if (place := (tensor.device, tensor.data_ptr(), layout)) not in (seen := memo.get({})):
        carrier = tensor.detach().cpu().resolve_conj().resolve_neg().view(CARRIERS[tensor.element_size()])
        bits, arrangement = carrier.numpy(), None
        if ONE_LAYOUT not in seen and (strides := _strides_of(carrier)):
            bits = bits.transpose(sorted(range(bits.ndim), key=strides.__getitem__, reverse=True))
            arrangement = tuple(tensor.shape), strides
        seen[place] = bits, arrangement, tensor  # The tensor is held, so that its address stays its own.
    return seen[place][0], seen[place][1]


def _strides_of(tensor: torch.Tensor) -> Shape | None:
    """Those of its clone, unless they are the usual ones. Even an axis of one item tells torch the memory format."""
    if not tensor.numel() or tensor.stride() == (usual := _usual_strides(tensor.shape)):
        return None
    strides = tuple(min(stride, tensor.numel()) for stride in torch.empty_like(tensor, device="meta").stride())
    return None if strides == usual else strides


def _usual_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def put_together(dtype: torch.dtype, bits: Array, arrangement: Arrangement | None) -> torch.Tensor:
    require(type(bits) is np.ndarray and bits.itemsize == dtype.itemsize and bits.flags.writeable, "tensor")
    require(not is_quantized(dtype), "tensor")
    require(dtype != torch.bool or bits.view(np.uint8).max(initial=0) <= 1, "tensor")
    tensor = torch.from_numpy(bits)
    if arrangement is not None:
        require(type(arrangement) is tuple and bits.flags.c_contiguous and _fills(*arrangement, bits.size), "tensor")
        tensor = tensor.as_strided(*arrangement)
    return tensor.view(dtype).detach()


def _fills(shape: Shape, strides: Shape, items: int) -> bool:
    """Whether it reaches each of that many items once."""
    if not (is_shape(shape) and is_shape(strides) and len(shape) == len(strides)):
        return False
    reached = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride > items or (size != 1 and stride != reached):
            return False
        reached *= size
    return reached == items > 0
