"""torch's tensors, as numpy arrays of their bits. torch's own pickle of a tensor holds another pickle."""

from typing import Any

import numpy as np
import torch

from federation.codec.libraries import Reducer, is_shape, memo, require
from federation.codec.libraries.numpy import Array, Shape
from federation.codec.shipping import reduce_opaque

_DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64 "
    "complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split() if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each item size, a dtype that numpy has too."""


def reducer_for(kind: type) -> Reducer | None:
    return _REDUCERS.get(kind, _reduce_other if issubclass(kind, torch.Tensor) else None)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.dtype not in _NAMES or tensor.is_meta or tensor.is_nested:
        return _reduce_other(tensor)
    if tensor.layout == torch.strided:
        return build_tensor, (_NAMES[tensor.dtype], _bits_of(tensor), tensor.requires_grad)
    plain = tensor.detach().cpu()
    if tensor.layout == torch.sparse_coo:
        layout, indices, values = "coalesced" if plain.is_coalesced() else "coo", [plain._indices()], plain._values()
    elif tensor.layout == torch.sparse_csr:
        layout, indices, values = "csr", [plain.crow_indices(), plain.col_indices()], plain.values()
    else:
        return _reduce_other(tensor)
    return build_sparse_tensor, (layout, tuple(tensor.shape), indices, values, tensor.requires_grad)


def _bits_of(tensor: torch.Tensor) -> Any:
    """Tied weights get the very same array, which pickle then writes once and gives to both."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    if (place := (tensor.device, tensor.data_ptr(), layout)) not in (seen := memo.get({})):
        plain = tensor.detach().cpu().resolve_conj().resolve_neg()
        # The tensor is held, so that its address stays its own.
        seen[place] = plain.view(_CARRIERS[tensor.element_size()]).numpy(), tensor
    return seen[place][0]


def _reduce_other(tensor: torch.Tensor) -> Any:
    """torch's own pickle holds the whole storage, of which a slice shows only a part."""
    if tensor.is_nested:
        rows = list(tensor.detach().unbind())
        return reduce_opaque(torch.nested.nested_tensor(rows, layout=tensor.layout, requires_grad=tensor.requires_grad))
    if tensor.layout != torch.strided or tensor.is_meta:
        return reduce_opaque(tensor)
    if not (tensor.is_contiguous() and tensor.untyped_storage().nbytes() <= tensor.numel() * tensor.element_size()):
        original, tensor = tensor, tensor.detach().clone()
        if type(tensor) is not type(original):  # As with a subclass of `Parameter`.
            tensor = tensor.as_subclass(type(original))
        tensor.requires_grad = original.requires_grad
        vars(tensor).update(vars(original))
    return reduce_opaque(tensor)


def build_tensor(dtype_name: str, bits: Array, requires_grad: bool) -> torch.Tensor:
    dtype = _DTYPES[dtype_name]
    require(type(bits) is np.ndarray and bits.itemsize == dtype.itemsize and bits.flags.writeable, "tensor")
    require(dtype != torch.bool or bits.view(np.uint8).max(initial=0) <= 1, "tensor")
    return torch.from_numpy(bits).view(dtype).requires_grad_(requires_grad)


def build_sparse_tensor(
    layout: str, shape: Shape, indices: list[torch.Tensor], values: torch.Tensor, requires_grad: bool
) -> torch.Tensor:
    require(is_shape(shape) and type(indices) is list, "tensor")
    require(all(type(part) is torch.Tensor and part.layout == torch.strided for part in [*indices, values]), "tensor")
    if type(layout) is np.str_:  # As in values that were staged under version 1 of the wire.
        layout = "coalesced"
    require(layout in ("coo", "coalesced", "csr"), "tensor")
    build = torch.sparse_csr_tensor if layout == "csr" else torch.sparse_coo_tensor
    # Copied, so that no other tensor in the value can change them once they are checked.
    own = [index.clone(memory_format=torch.contiguous_format) for index in indices]
    options = {"is_coalesced": True} if layout == "coalesced" else {}
    return build(*own, values.contiguous(), shape, check_invariants=True, **options).requires_grad_(requires_grad)


def build_parameter(data: torch.Tensor, requires_grad: bool) -> torch.nn.Parameter:
    require(type(data) is torch.Tensor, "parameter")
    return torch.nn.Parameter(data, requires_grad)


def build_dtype(name: str) -> torch.dtype:
    return _DTYPES[name]


def build_size(shape: Shape) -> torch.Size:
    require(type(shape) is tuple, "size")
    return torch.Size(shape)


def build_device(name: str) -> torch.device:
    require(type(name) is str, "device")
    return torch.device(name)


_REDUCERS: dict[type, Reducer] = {
    torch.Tensor: _reduce_tensor,
    torch.nn.Parameter: lambda parameter: (build_parameter, (parameter.detach(), parameter.requires_grad)),
    torch.dtype: lambda dtype: (build_dtype, (_NAMES[dtype],)) if dtype in _NAMES else NotImplemented,
    torch.Size: lambda size: (build_size, (tuple(size),)),
    torch.device: lambda device: (build_device, (str(device),)),
}
