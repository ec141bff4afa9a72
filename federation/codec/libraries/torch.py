"""torch's tensors of every layout, and what describes them. torch's own pickle of a tensor holds another pickle."""

from typing import Any

import numpy as np
import torch

from federation.codec.libraries import Reducer, is_shape, require
from federation.codec.libraries.numpy import Array, Shape
from federation.codec.libraries.torch_dense import (
    Arrangement,
    dtype_named,
    is_dense,
    is_quantized,
    name_of,
    put_together,
    take_apart,
)
from federation.codec.libraries.torch_nested import reduce_nested
from federation.codec.libraries.torch_quantized import reduce_packed, reduce_quantized
from federation.codec.shipping import reduce_opaque
from federation.errors import CorruptDataError, EncodingError

_CONSTANT_TYPES = torch.layout, torch.memory_format, torch.qscheme
_CONSTANTS = {name_of(each): each for each in vars(torch).values() if type(each) in _CONSTANT_TYPES}
_COMPRESSED = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr, "bsc": torch.sparse_bsc}


def reducer_for(kind: type) -> Reducer | None:
    if kind in _REDUCERS or not issubclass(kind, torch.Tensor):
        return _REDUCERS.get(kind)
    return _reduce_tensor if kind.__module__ == "torch.nested._internal.nested_tensor" else _reduce_subclass


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.is_meta:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise EncodingError("of the tensors on the meta device, only dense ones can be sent")
        return build_meta_tensor, (name_of(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.requires_grad)
    if tensor.is_nested:
        return reduce_nested(tensor)
    if tensor.is_quantized:
        return reduce_quantized(tensor)
    if tensor.is_mkldnn:
        return build_mkldnn_tensor, (tensor.detach().to_dense(), tensor.requires_grad)
    if tensor.layout != torch.strided:
        return _reduce_sparse(tensor)
    bits, arrangement = take_apart(tensor)
    return build_tensor, (name_of(tensor.dtype), bits, tensor.requires_grad, *([arrangement] if arrangement else []))


def _reduce_sparse(tensor: torch.Tensor) -> Any:
    plain, layout = tensor.detach().cpu(), name_of(tensor.layout).removeprefix("sparse_")
    if layout == "coo":
        layout, indices, values = "coalesced" if plain.is_coalesced() else "coo", [plain._indices()], plain._values()
    elif layout in ("csr", "bsr"):
        indices, values = [plain.crow_indices(), plain.col_indices()], plain.values()
    else:
        indices, values = [plain.ccol_indices(), plain.row_indices()], plain.values()
    if not _is_valid(layout, tensor, indices, values):
        if layout in _COMPRESSED:  # torch's own product of two such tensors is unsorted.
            indices[1], values = _sorted(indices[0], indices[1], values)
        if not _is_valid(layout, tensor, indices, values):
            raise EncodingError("a sparse tensor has bad indices; make it with check_invariants=True to see which")
    return build_sparse_tensor, (layout, tuple(tensor.shape), indices, values, tensor.requires_grad)


def _is_valid(layout: str, tensor: torch.Tensor, indices: list[torch.Tensor], values: torch.Tensor) -> bool:
    """torch makes a sparse tensor without a check, and the receiver would call a bad one corrupt."""
    try:
        build_sparse_tensor(layout, tuple(tensor.shape), indices, values, False)
    except (RuntimeError, CorruptDataError):
        return False
    return True


def _sorted(starts: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By their places within each row."""
    order = places.argsort(stable=True)
    order = order.gather(-1, torch.searchsorted(starts, order, right=True).argsort(stable=True))
    spread = order.reshape(*order.shape, *[1] * (values.dim() - order.dim()))
    return places.gather(-1, order), values.take_along_dim(spread, order.dim() - 1)


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """torch's own pickle holds the whole storage, of which a slice shows only a part."""
    if tensor.is_nested:
        return reduce_nested(tensor)
    if tensor.layout != torch.strided or tensor.is_meta:
        return reduce_opaque(tensor)
    if type(tensor).__reduce_ex__ is torch.Tensor.__reduce_ex__ and _has_bare_storage(tensor):
        raise EncodingError(f"torch cannot unpickle a subclass of Tensor that holds {tensor.dtype}; send a plain one")
    if not (tensor.is_contiguous() and tensor.untyped_storage().nbytes() <= tensor.numel() * tensor.element_size()):
        original, tensor = tensor, tensor.detach().clone()
        if type(tensor) is not type(original):  # As with a subclass of `Parameter`.
            tensor = tensor.as_subclass(type(original))
        tensor.requires_grad = original.requires_grad
        vars(tensor).update(vars(original))
    return reduce_opaque(tensor)


def _has_bare_storage(tensor: torch.Tensor) -> bool:
    """Its dtype is newer than torch's typed storages, and it is no wrapper of other tensors."""
    return tensor.dtype not in torch.storage._dtype_to_storage_type_map() and tensor.data_ptr() != 0


def build_tensor(
    dtype_name: str, bits: Array, requires_grad: bool, arrangement: Arrangement | None = None
) -> torch.Tensor:
    return put_together(dtype_named(dtype_name), bits, arrangement).requires_grad_(requires_grad)


def build_meta_tensor(dtype_name: str, shape: Shape, strides: Shape, requires_grad: bool) -> torch.Tensor:
    require(not is_quantized(dtype := dtype_named(dtype_name)) and is_shape(shape) and is_shape(strides), "tensor")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=requires_grad)


def build_mkldnn_tensor(dense: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    require(is_dense(dense), "tensor")
    return dense.detach().to_mkldnn().requires_grad_(requires_grad)


def build_sparse_tensor(
    layout: str, shape: Shape, indices: list[torch.Tensor], values: torch.Tensor, requires_grad: bool
) -> torch.Tensor:
    require(is_shape(shape) and type(indices) is list and all(map(is_dense, [*indices, values])), "tensor")
    if type(layout) is np.str_:  # As in values that were staged under version 1 of the wire.
        layout = "coalesced"
    require(type(layout) is str and layout in ("coo", "coalesced", *_COMPRESSED), "tensor")
    # Copied, so that no other tensor in the value can change them once they are checked.
    own = [index.clone(memory_format=torch.contiguous_format) for index in indices]
    if layout in _COMPRESSED:
        # torch reads each row's indices before it has checked where the later rows start.
        require(((own[0] >= 0) & (own[0] <= own[1].shape[-1])).all(), "tensor")
        build, options = torch.sparse_compressed_tensor, {"layout": _COMPRESSED[layout]}
    else:
        build, options = torch.sparse_coo_tensor, {"is_coalesced": True} if layout == "coalesced" else {}
    tensor = build(*own, values.contiguous(), shape, device="cpu", check_invariants=True, **options)
    return tensor.requires_grad_(requires_grad)


def build_parameter(data: torch.Tensor, requires_grad: bool) -> torch.nn.Parameter:
    require(type(data) is torch.Tensor, "parameter")
    return torch.nn.Parameter(data, requires_grad)


def build_dtype(name: str) -> torch.dtype:
    return dtype_named(name)


def build_constant(name: str) -> Any:
    return _CONSTANTS[name]


def build_size(shape: Shape) -> torch.Size:
    require(type(shape) is tuple, "size")
    return torch.Size(shape)


def build_device(name: str) -> torch.device:
    require(type(name) is str, "device")
    return torch.device(name)


_REDUCERS: dict[type, Reducer] = {
    torch.Tensor: _reduce_tensor,
    torch.nn.Parameter: lambda parameter: (build_parameter, (parameter.detach(), parameter.requires_grad)),
    torch.ScriptObject: reduce_packed,
    torch.dtype: lambda dtype: (build_dtype, (name_of(dtype),)),
    **dict.fromkeys(_CONSTANT_TYPES, lambda constant: (build_constant, (name_of(constant),))),
    torch.Size: lambda size: (build_size, (tuple(size),)),
    torch.device: lambda device: (build_device, (str(device),)),
}
