"""Each collective, as exchanges of flat tensors. All return the pieces of this rank's output, in order."""

from collections.abc import Sequence

import torch

from federation.integrations.torch import reductions
from federation.integrations.torch.step import Step

_SHARE_BYTES = 256 << 10
"""A smaller share of a tensor is not worth its messages."""

Pieces = list[torch.Tensor]


def broadcast(step: Step, data: Pieces, root: int, elements: int) -> Pieces:
    """Only the root has `data`."""
    return step.exchange([(each, step.everyone) for each in data], {root: elements})


def all_gather(step: Step, data: torch.Tensor, sizes: Sequence[int]) -> Pieces:
    return step.exchange([(data, step.everyone)], dict(enumerate(sizes)))


def gather(step: Step, data: torch.Tensor, root: int, sizes: Sequence[int]) -> Pieces:
    """Only the root has `sizes`."""
    return step.exchange([(data, [root])], dict(enumerate(sizes)))


def scatter(step: Step, parts: Pieces, root: int, elements: int) -> Pieces:
    """Only the root has `parts`."""
    return step.exchange([(part, [rank]) for rank, part in enumerate(parts)], {root: elements})


def all_to_all(step: Step, parts: Pieces, sizes: Sequence[int]) -> Pieces:
    """Each rank begins with the next one, so that they do not all send to the same at once."""
    sends = [(part, [rank]) for rank, part in enumerate(parts)]
    return step.exchange(sends[step.rank :] + sends[: step.rank], dict(enumerate(sizes)))


def reduce(step: Step, data: torch.Tensor, root: int, operation: str) -> Pieces:
    parts = gather(step, data, root, [len(data)] * len(step.everyone) if step.rank == root else [])
    return [reductions.reduce(operation, parts)] if parts else []


def reduce_scatter(step: Step, parts: Pieces, operation: str) -> Pieces:
    """The ranks beyond the last part get nothing."""
    sizes = [len(parts[step.rank])] * len(step.everyone) if step.rank < len(parts) else []
    received = all_to_all(step, parts, sizes)
    return [reductions.reduce(operation, received)] if received else []


def all_reduce(step: Step, data: torch.Tensor, operation: str) -> Pieces:
    """Each element is reduced by one rank alone, so all get the same bits, whatever their processors.

    The broker copies each result, so a rank uploads the tensor's size once. A ring takes nearly twice that.
    """
    shares = list(data.tensor_split(max(1, min(len(step.everyone), data.nbytes // _SHARE_BYTES))))
    results = [(total, step.everyone) for total in reduce_scatter(step, shares, operation)]
    return step.exchange(results, dict(enumerate(map(len, shares))))
