"""torch's object collectives, which would unpickle whatever a peer sends.

Each of them turns its objects into tensors of bytes and back, through two functions that are replaced here. For our
groups, the tensor holds only a token. The object follows its token as an ordinary value, so the allow-list, `egress`
and the audit log all know what it is, and between whom it passes.
"""

import pickle
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.optim import zero_redundancy_optimizer

from federation.errors import CorruptDataError, UnsafePayloadError
from federation.integrations.torch.group import Group
from federation.integrations.torch.step import OBJECT, TOKEN_BYTES

_RANK_BYTES = 4


@dataclass
class _Held:
    value: Any


def guard_torch() -> None:
    """With a release of torch that lacks one of these, the import fails, rather than leave a way open."""
    for module, name, ours in (
        (distributed_c10d, "_object_to_tensor", _object_to_token),
        (distributed_c10d, "_tensor_to_object", _token_to_object),
        (zero_redundancy_optimizer, "_broadcast_object", _broadcast_object),
    ):
        setattr(module, name, partial(ours, getattr(module, name)))


def _ours(group: Any) -> Group | None:
    return found if isinstance(found := group or dist.group.WORLD, Group) else None


def _object_to_token(original: Callable[..., Any], obj: Any, device: Any, group: Any, *rest: Any, **more: Any) -> Any:
    if (ours := _ours(group)) is None:
        return original(obj, device, group, *rest, **more)
    token = ours.world.rank.to_bytes(_RANK_BYTES) + secrets.token_bytes(TOKEN_BYTES - _RANK_BYTES)
    tensor = torch.tensor(list(token), dtype=torch.uint8, device=device)
    tensor.held = ours.world.objects[token] = _Held(obj)  # torch lets go of the tensor when its call ends.
    return tensor, torch.tensor([TOKEN_BYTES], device=device)


def _token_to_object(original: Callable[..., Any], tensor: Any, size: Any, group: Any, *rest: Any, **more: Any) -> Any:
    if (ours := _ours(group)) is None:
        return original(tensor, size, group, *rest, **more)
    world, token = ours.world, bytes(tensor[:TOKEN_BYTES].tolist())
    if own := world.objects.get(token):
        return pickle.loads(cloudpickle.dumps(own.value))  # A copy, as torch gives. No peer has touched it.
    with world.guard():
        if len(token) < TOKEN_BYTES or (rank := int.from_bytes(token[:_RANK_BYTES])) >= len(world.parties):
            raise CorruptDataError("a peer has sent a tensor in place of an object")
        try:
            return world.fed.get(OBJECT, token.hex(), world.parties[rank], timeout=ours.seconds)[0]
        except UnsafePayloadError as error:
            refusal = error
    raise refusal  # The ranks are still in step.


def _broadcast_object(original: Callable[..., Any], obj: Any, src_rank: int, group: Any, device: Any) -> Any:
    """ZeroRedundancyOptimizer has its own."""
    if _ours(group) is None:
        return original(obj, src_rank, group, device)
    dist.broadcast_object_list(objects := [obj], src_rank, group)
    return objects[0]
