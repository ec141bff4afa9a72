"""torch's `ProcessGroup`: checks each call's arguments, and queues it."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from hashlib import blake2b
from sys import exception
from threading import Lock
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

from federation.errors import FederationError
from federation.integrations.torch import collectives
from federation.integrations.torch.collectives import Pieces
from federation.integrations.torch.point_to_point import Messages
from federation.integrations.torch.reductions import operation_for
from federation.integrations.torch.sparse import all_reduce_sparse
from federation.integrations.torch.step import COLLECTIVE, Step
from federation.integrations.torch.tensors import apart_from, check_plain, flat, on_cpu, store
from federation.integrations.torch.work import Work
from federation.integrations.torch.world import World

BACKEND = "fedbus"
Tensors = Sequence[Tensor]


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"the fedbus backend has no {name}")

    return refuse


class Group(dist.ProcessGroup):  # type: ignore[misc]
    """Its collectives run one after another, in the order of the calls."""

    def __init__(self, world: World, ranks: list[int] | None, seconds: float) -> None:
        """With no `ranks`, it is the default group, which owns the connection."""
        self.world, self.seconds, self._is_default = world, seconds, ranks is None
        self._ranks = list(range(len(world.parties))) if ranks is None else ranks
        self._rank, self._size = self._ranks.index(world.rank), len(self._ranks)
        super().__init__(self._rank, self._size)
        # torch's own name for a group can differ between its members.
        world.groups[key := tuple(self._ranks)] += 1
        digest = blake2b(repr((key, world.groups[key])).encode(), digest_size=8).hexdigest()
        self._id = "world" if self._is_default else digest
        self._messages = Messages(world, self._ranks, self._id)
        self._calls, self._queueing = 0, Lock()
        self._name = self._description = ""

    # Collectives

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = dist.ReduceOp.SUM) -> Work:
        tensor = _only(tensors)
        operation = operation_for(getattr(opts, "reduceOp", opts), tensor.dtype)
        if tensor.is_sparse and operation == "SUM":
            return self._allreduce_sparse(tensor)
        call = f"all_reduce with {operation} of {tensor.numel():,}"
        return self._start(
            call, [tensor], [tensor], lambda step, data: collectives.all_reduce(step, data[0], operation)
        )

    def barrier(self, opts: Any = None) -> Work:
        nothing = [torch.empty(0, dtype=torch.uint8, device="cpu")]
        return self._start("barrier", nothing, [], lambda step, data: collectives.all_reduce(step, data[0], "SUM"))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, root = _only(tensors), self._root(opts)
        operation = operation_for(opts.reduceOp, tensor.dtype)
        call, outputs = f"reduce to {root} with {operation} of {tensor.numel():,}", [tensor] * (root == self._rank)
        return self._start(
            call, [tensor], outputs, lambda step, data: collectives.reduce(step, data[0], root, operation)
        )

    def broadcast(self, tensors: Tensors | Tensor, opts: Any) -> Work:
        tensor, root = _only(tensors), self._root(opts)
        inputs, outputs = ([tensor], []) if root == self._rank else ([], [tensor])
        run = partial(collectives.broadcast, root=root, elements=tensor.numel())
        return self._start(f"broadcast from {root} of {tensor.numel():,}", inputs, outputs, run)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        sizes = self._sizes("all_gather", _only(outputs), own := _only(inputs))
        return self._start(
            "all_gather", [own], outputs[0], lambda step, data: collectives.all_gather(step, data[0], sizes)
        )

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        sizes = self._shares("all_gather", output, own)
        return self._start(
            "all_gather", [own], [output], lambda step, data: collectives.all_gather(step, data[0], sizes)
        )

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        own, root = _only(inputs), self._root(opts)
        parts = _only(outputs) if root == self._rank else []
        return self._gather(parts, own, root, self._sizes("gather", parts, own) if root == self._rank else [])

    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> Work:
        is_root = (root := self._root(opts)) == self._rank
        return self._gather([output] * is_root, own, root, self._shares("gather", output, own) if is_root else [])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        own, root = _only(outputs), self._root(opts)
        if root == self._rank:
            self._sizes("scatter", _only(inputs), own)
        run = partial(collectives.scatter, root=root, elements=own.numel())
        return self._start(f"scatter from {root}", inputs[0] if root == self._rank else [], [own], run)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = dist.ReduceOp.SUM) -> Work:
        own = _only(outputs)
        return self._reduce_scatter(own, inputs[0], self._sizes("reduce_scatter", _only(inputs), own), opts)

    def reduce_scatter_single(self, own: Tensor, whole: Tensor, opts: Any = dist.ReduceOp.SUM) -> Work:
        return self._reduce_scatter(own, [whole], self._shares("reduce_scatter", whole, own), opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        sent = self._sizes("all_to_all", inputs)
        return self._all_to_all(outputs, inputs, self._sizes("all_to_all", outputs), sent)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        return self._all_to_all([output], [whole], self._split(output, output_rows), self._split(whole, input_rows))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = dist.ReduceOp.SUM) -> Work:
        return self._each(partial(self.allreduce, opts=opts), tensors, tensors)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        lists = [[parts] for parts in zip(*outputs, strict=True)]
        return self._each(self.allgather, [tensor for each in outputs for tensor in each], lists, inputs)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._each(self.all_gather_single, outputs, outputs, inputs)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = dist.ReduceOp.SUM) -> Work:
        return self._each(partial(self.reduce_scatter_single, opts=opts), outputs, outputs, inputs)

    # torch has renamed these.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base, gather_into_tensor = all_to_all_single, gather_single

    # Between two ranks

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        return self._messages.send(_only(tensors), rank, tag, self.seconds)

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        return self._messages.receive(_only(tensors), rank, tag, self.seconds)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._messages.receive(_only(tensors), None, tag, self.seconds)

    # The group itself

    def shutdown(self) -> None:
        if self._is_default:
            self.world.close(exception())

    def abort(self) -> None:
        self.world.fail(FederationError("the process group was aborted"))

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = timeout.total_seconds()

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Self:
        """torch asks it what it supports."""
        return self

    supports_coalescing = supports_splitting = supports_time_estimate = False
    monitored_barrier = _unsupported("monitored_barrier")
    split_group, merge_remote_group = _unsupported("split_group"), _unsupported("merge_remote_group")
    _start_coalescing = _end_coalescing = _unsupported("coalescing for a device")
    reconfigure, new_window = _unsupported("reconfigure"), _unsupported("new_window")

    def _gather(self, outputs: Tensors, own: Tensor, root: int, sizes: list[int]) -> Work:
        call = f"gather to {root}"
        return self._start(call, [own], outputs, lambda step, data: collectives.gather(step, data[0], root, sizes))

    def _reduce_scatter(self, own: Tensor, inputs: Tensors, sizes: list[int], opts: Any) -> Work:
        operation = operation_for(getattr(opts, "reduceOp", opts), own.dtype)

        def run(step: Step, data: Pieces) -> Pieces:
            return collectives.reduce_scatter(step, _cut(data, sizes), operation)

        return self._start(f"reduce_scatter with {operation}", inputs, [own], run)

    def _all_to_all(self, outputs: Tensors, inputs: Tensors, expected: list[int], sent: list[int]) -> Work:
        if expected[self._rank] != sent[self._rank]:
            raise ValueError("all_to_all must expect from this rank as many elements as it sends to it")

        def run(step: Step, data: Pieces) -> Pieces:
            return collectives.all_to_all(step, _cut(data, sent), expected)

        return self._start("all_to_all", inputs, outputs, run)

    def _allreduce_sparse(self, tensor: Tensor) -> Work:
        source = on_cpu(tensor)

        def run(step: Step) -> None:
            total = all_reduce_sparse(step, source)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total)

        call = f"all_reduce with SUM of sparse {tuple(tensor.shape)} by {tensor.sparse_dim()} of {tensor.dtype}"
        return self._queue(call, torch.uint8, run, [tensor])

    def _start(
        self, call: str, inputs: Tensors, outputs: Tensors, collective: Callable[[Step, Pieces], Pieces]
    ) -> Work:
        """Several outputs take one piece each, and a single one takes all."""
        check_plain(call.partition(" ")[0], *(tensors := [*inputs, *outputs]))
        sources, targets = list(map(on_cpu, inputs)), list(outputs)

        def run(step: Step) -> None:
            pieces = apart_from(targets, collective(step, list(map(flat, sources))))
            for number, target in enumerate(targets):
                store(target, pieces if len(targets) == 1 else [pieces[number]])

        return self._queue(f"{call} of {tensors[0].dtype}", tensors[0].dtype, run, targets or inputs)

    def _queue(self, call: str, dtype: torch.dtype, run: Callable[[Step], None], result: Tensors) -> Work:
        with self._queueing:
            self._calls += 1
            terms = self.world, self._ranks, COLLECTIVE, f"{self._id}/{self._calls}", call, dtype, self.seconds
            future = self.world.submit(self._id, lambda: run(Step(*terms)))
        return Work(self.world, future, list(result), [])

    def _each(self, call: Callable[..., Work], result: Tensors, *lists: Sequence[Any]) -> Work:
        """The work is queued behind all the calls, and so fails if one of them has."""
        for arguments in list(zip(*lists, strict=True)):
            call(*arguments)
        return Work(self.world, self.world.submit(self._id, lambda: None), list(result), [])

    def _root(self, opts: Any) -> int:
        if not 0 <= (root := int(getattr(opts, "rootRank", opts))) < self._size:
            raise ValueError(f"the group has no rank {root}")
        return root

    def _sizes(self, call: str, parts: Tensors, own: Tensor | None = None) -> list[int]:
        if len(parts) != self._size:
            raise ValueError(f"{call} needs a list of {self._size} tensors, one for each rank, and not {len(parts)}")
        if own is not None and parts[self._rank].numel() != own.numel():
            raise ValueError(f"this rank's tensor in the list of {call} must have {own.numel():,} elements")
        return [part.numel() for part in parts]

    def _shares(self, call: str, whole: Tensor, own: Tensor) -> list[int]:
        if whole.numel() != own.numel() * self._size:
            raise ValueError(f"{call} needs {self._size} times {own.numel():,} elements, and not {whole.numel():,}")
        return [own.numel()] * self._size

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(tensor) // self._size] * self._size
        if len(rows) != self._size or sum(rows) != len(tensor) or min(rows) < 0:
            raise ValueError(f"all_to_all cannot split {len(tensor):,} rows among {self._size} ranks as {list(rows)}")
        return [each * math.prod(tensor.shape[1:]) for each in rows]


def _only(items: Any) -> Any:
    """torch's interface takes lists, from when a process could have several devices."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise NotImplementedError("the fedbus backend takes one tensor for each rank")
    return items[0]


def _cut(data: Pieces, sizes: list[int]) -> Pieces:
    return list(data[0].split(sizes)) if len(data) == 1 else data
