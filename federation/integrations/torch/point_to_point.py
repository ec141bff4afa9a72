"""`send` and `recv`. Those of one group, pair of ranks and tag are matched in the order in which they were called."""

from collections import Counter
from threading import Lock

import torch

from federation.integrations.torch.step import POINT_TO_POINT, Step
from federation.integrations.torch.tensors import check_plain, flat, on_cpu, store
from federation.integrations.torch.work import Work
from federation.integrations.torch.world import Receiving, World
from federation.protocol.rows import Label


class Messages:
    def __init__(self, world: World, ranks: list[int], group: str) -> None:
        self._world, self._ranks, self._group = world, ranks, group
        own = world.parties[world.rank]
        self._others = {party: rank for rank, party in enumerate(world.parties[each] for each in ranks) if party != own}
        self._sent, self._claimed = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        """By rank and tag."""
        self._counting = Lock()

    def send(self, tensor: torch.Tensor, rank: int, tag: int, seconds: float) -> Work:
        self._check("send", tensor, rank)
        source = on_cpu(tensor)
        with self._counting:
            number = self._take(self._sent, rank, tag)

        def send() -> None:
            self._step(tag, number, tensor, seconds).exchange([(flat(source), [rank])], {})

        return Work(self._world, self._world.submit((self._group, rank), send), [tensor], [])

    def receive(self, tensor: torch.Tensor, rank: int | None, tag: int, seconds: float) -> Work:
        """With no `rank`, from whichever sends first."""
        self._check("recv", tensor, rank)
        with self._counting:
            claim = None if rank is None else (rank, self._take(self._claimed, rank, tag))
        sources: list[int] = []

        def receive() -> None:
            source, number = claim or self._claim_first(tag, seconds)
            store(tensor, self._step(tag, number, tensor, seconds).exchange([], {source: tensor.numel()}))
            sources.append(source)

        return Work(self._world, self._world.submit(Receiving((self._group, rank, tag)), receive), [tensor], sources)

    def _claim_first(self, tag: int, seconds: float) -> tuple[int, int]:
        ranks = {str(party): rank for party, rank in self._others.items()}

        def is_next(label: Label) -> bool:
            return label[1:] == (POINT_TO_POINT, self._tag(tag, self._claimed[ranks[label[0]], tag]))

        while True:
            label = self._world.fed.first_of(list(self._others), is_next, seconds)
            with self._counting:
                if is_next(label):  # Or a receive from that very rank was sooner.
                    return ranks[label[0]], self._take(self._claimed, ranks[label[0]], tag)

    def _check(self, call: str, tensor: torch.Tensor, rank: int | None) -> None:
        check_plain(call, tensor)
        if rank not in self._others.values() and (rank is not None or not self._others):
            raise ValueError(f"{call} needs another rank of the group, which has {len(self._ranks)}")

    def _step(self, tag: int, number: int, tensor: torch.Tensor, seconds: float) -> Step:
        call = f"send of {tensor.dtype}"
        return Step(self._world, self._ranks, POINT_TO_POINT, self._tag(tag, number), call, tensor.dtype, seconds)

    def _tag(self, tag: int, number: int) -> str:
        return f"{self._group}/{tag}/{number}"

    @staticmethod
    def _take(counts: Counter[tuple[int, int]], rank: int, tag: int) -> int:
        counts[rank, tag] += 1
        return counts[rank, tag] - 1
