"""The sum of sparse tensors, which DistributedDataParallel needs for an embedding's sparse gradient."""

import math

import torch

from federation.integrations.torch.step import Step
from federation.integrations.torch.tensors import flat


def all_reduce_sparse(step: Step, tensor: torch.Tensor) -> torch.Tensor:
    """The step carries bytes, since each rank has its own number of entries."""
    senders = dict.fromkeys(step.everyone if step.rank == 0 else ())
    parts = [_unpacked(each, tensor) for each in step.exchange([(_packed(tensor), [0])], senders)]
    results = [(_packed(sum(parts[1:], parts[0])), step.everyone)] if parts else []
    return _unpacked(step.exchange(results, {0: None})[0], tensor)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.coalesce()
    return torch.cat([flat(part).view(torch.uint8) for part in (tensor.indices(), tensor.values())])


def _unpacked(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """torch checks that a peer's indices lie within the tensor."""
    index_bytes, row = 8 * like.sparse_dim(), like.shape[like.sparse_dim() :]
    entries = len(data) // (index_bytes + math.prod(row) * like.element_size())
    indices = flat(data[: entries * index_bytes].clone()).view(torch.int64).view(like.sparse_dim(), entries)
    values = flat(data[entries * index_bytes :].clone()).view(like.dtype).view(entries, *row)
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=True).coalesce()
