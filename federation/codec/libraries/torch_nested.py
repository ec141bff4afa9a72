"""Nested tensors, of both layouts. What lies between their rows stays behind."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from federation.codec.libraries import memo, require
from federation.codec.libraries.torch_dense import dtype_named, is_dense, is_quantized, name_of

_WHAT = "nested tensor"
_own_offsets = WeakIdKeyDictionary()
"""torch combines two jagged tensors only if they have the very same offsets, so those are copied only once."""


def reduce_nested(tensor: torch.Tensor) -> Any:
    plain = tensor.detach()
    if tensor.layout == torch.strided:
        return build_nested, (name_of(tensor.dtype), list(plain.unbind()), tensor.requires_grad)
    values, offsets, lengths, axis = plain.values(), tensor.offsets(), tensor.lengths(), tensor._ragged_idx
    if lengths is not None or offsets[0] != 0 or offsets[-1] != values.shape[axis - 1]:
        sizes = offsets.diff() if lengths is None else lengths
        rows = [values.narrow(axis - 1, *row) for row in zip(offsets.tolist(), sizes.tolist(), strict=False)]
        values = torch.cat([values.narrow(axis - 1, 0, 0), *rows], axis - 1)
        closed = torch.cat([sizes.new_zeros(1), sizes.cumsum(0, dtype=sizes.dtype)])
        offsets = memo.get({}).setdefault((id(offsets), id(lengths)), (closed, tensor))[0]
    return build_jagged, (values, offsets, axis, tensor.requires_grad)


def build_nested(dtype_name: str, rows: list[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    dtype = dtype_named(dtype_name)
    require(type(rows) is list and not is_quantized(dtype), _WHAT)
    require(all(is_dense(row) and row.dtype == dtype for row in rows), _WHAT)
    return torch.nested.nested_tensor(rows, dtype=dtype, device="cpu", requires_grad=requires_grad)


def build_jagged(values: torch.Tensor, offsets: torch.Tensor, axis: int, requires_grad: bool) -> torch.Tensor:
    require(is_dense(values) and type(axis) is int and 1 <= axis <= values.dim(), _WHAT)
    require(is_dense(offsets) and offsets.dtype in (torch.int32, torch.int64) and offsets.dim() == 1, _WHAT)
    own = _own_offsets.setdefault(offsets, offsets.clone())
    require(own[0] == 0 and own[-1] == values.shape[axis - 1] and (own[:-1] <= own[1:]).all(), _WHAT)
    # Without the longest row's length, torch pads each row to that of all the rows together.
    shortest, longest = map(int, own.diff().aminmax()) if len(own) > 1 else (0, 0)
    tensor = torch.nested.nested_tensor_from_jagged(values, own, None, axis, min_seqlen=shortest, max_seqlen=longest)
    return tensor.detach().requires_grad_(requires_grad)
