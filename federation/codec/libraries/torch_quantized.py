"""Quantized tensors, and the packed weights that a quantized recurrent layer has in its state dict.

torch's own ways of restoring them check next to nothing.
"""

import math
from typing import Any

import torch

from federation.codec.libraries import is_shape, require
from federation.codec.libraries.numpy import Shape
from federation.codec.libraries.torch_dense import CARRIERS, dtype_named, is_dense, is_quantized, name_of
from federation.errors import EncodingError, LimitError

_WHAT = "quantized tensor"
_PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}
_CHANNEL_DTYPES = (torch.float64, torch.int64), (torch.float32, torch.float32)
"""Of scales and zero points."""
_BLOCK = 32, 512
"""torch pads a packed weight to whole blocks of about this shape."""
_FREE_PADDED_BYTES, _MAX_GROWTH = 64 << 20, 64
_LINEAR = "__torch__.torch.classes.quantized.LinearPackedParamsBase"
_CELL = "__torch__.torch.classes.rnn.CellParamsBase"


def reduce_quantized(tensor: torch.Tensor) -> Any:
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        scheme = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()
    return build_quantized, (name_of(tensor.dtype), tuple(tensor.shape), _integers_of(tensor.cpu()), *scheme)


def _integers_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `int_repr`, this copies nothing and keeps the strides."""
    storage = _storage_of(tensor)
    if (bits := _PACKED_BITS.get(name_of(tensor.dtype))) is None:
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.storage_offset() or not tensor.is_contiguous():
        raise EncodingError(f"torch cannot read a view of a {tensor.dtype} tensor; send all of it")
    whole, rest = divmod(tensor.numel() * bits, 8)
    return torch.cat([storage[:whole], storage[whole : whole + 1] & (1 << rest) - 1]) if rest else storage[:whole]


def _storage_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=CARRIERS[tensor.element_size()], device="cpu").set_(tensor.untyped_storage())


def build_quantized(
    dtype_name: str, shape: Shape, integers: torch.Tensor, scale: Any, zero_point: Any, axis: int | None
) -> torch.Tensor:
    dtype, bits = dtype_named(dtype_name), _PACKED_BITS.get(dtype_name)
    require(is_quantized(dtype) and is_shape(shape), _WHAT)
    require(is_dense(integers) and integers.dtype == CARRIERS[dtype.itemsize], _WHAT)
    require(integers.shape == (shape if bits is None else (-(-math.prod(shape) * bits // 8),)), _WHAT)
    if axis is None:
        require(type(scale) is float and type(zero_point) is int, _WHAT)
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype, device="cpu")
    else:
        require(type(axis) is int and 0 <= axis < len(shape), _WHAT)
        require(all(is_dense(each) and each.shape == (shape[axis],) for each in (scale, zero_point)), _WHAT)
        require((scale.dtype, zero_point.dtype) in _CHANNEL_DTYPES, _WHAT)
        channels = {"scales": scale.detach().clone(), "zero_points": zero_point.clone(), "axis": axis}
        tensor = torch._empty_per_channel_affine_quantized(shape, dtype=dtype, device="cpu", **channels)
    if bits is None:
        return tensor.set_(integers.untyped_storage(), integers.storage_offset(), shape, integers.stride())
    _storage_of(tensor).zero_()[: len(integers)] = integers  # torch leaves room to pad each row.
    return tensor


def reduce_packed(packed: Any) -> Any:
    if _class_of(packed) == _LINEAR:
        return build_packed_linear, tuple(packed.__getstate__()[0])
    if _class_of(packed) == _CELL:
        kind, biases, _, options, weights = packed.__getstate__()[0]
        if kind in ("quantized_dynamic", "quantized_fp16"):
            return build_packed_cell, (weights, biases, bool(options and options[0]))
    return NotImplemented


def _class_of(packed: Any) -> str | None:
    return packed._type().qualified_name() if type(packed) is torch.ScriptObject else None


def build_packed_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    require(isinstance(weight, torch.Tensor) and weight.dim() == 2 and weight.numel(), _WHAT)
    require(bias is None or _is_bias(bias, weight), _WHAT)
    items = math.prod(size + -size % block for size, block in zip(weight.shape, _BLOCK, strict=True))
    if items * (1 if weight.is_quantized else 2) > max(_FREE_PADDED_BYTES, _MAX_GROWTH * weight.nbytes):
        raise LimitError(f"a quantized layer's weight would take over {_MAX_GROWTH} times its size once it is packed")
    if not weight.is_quantized:
        require(is_dense(weight) and weight.dtype == torch.float32, _WHAT)
        # A copy, since torch clips the numbers to float16's range where they lie.
        return torch.ops.quantized.linear_prepack_fp16(weight.detach().clone(), bias)
    by_row = weight.qscheme() == torch.per_channel_affine and weight.q_per_channel_axis() == 0
    require(weight.dtype == torch.qint8 and (by_row or weight.qscheme() == torch.per_tensor_affine), _WHAT)
    return torch.ops.quantized.linear_prepack(weight, bias)


def _is_bias(bias: Any, weight: torch.Tensor) -> bool:
    return is_dense(bias) and bias.dtype == torch.float32 and bias.shape == weight.shape[:1]


def build_packed_cell(weights: list[Any], biases: list[torch.Tensor], reduce_range: bool) -> Any:
    """For the input and for the hidden state. A cell of float16 has no biases but those of its weights."""
    require(type(weights) is type(biases) is list and list(map(_class_of, weights)) == [_LINEAR] * 2, _WHAT)
    first, second = (each.__getstate__()[0][0] for each in weights)
    require(len(first) == len(second) and first.is_quantized == second.is_quantized == bool(biases), _WHAT)
    if not biases:
        return torch.ops.quantized.make_quantized_cell_params_fp16(*weights)
    require(len(biases) == 2 and all(_is_bias(each, first) for each in biases) and type(reduce_range) is bool, _WHAT)
    return torch.ops.quantized.make_quantized_cell_params_dynamic(*weights, *biases, reduce_range)
