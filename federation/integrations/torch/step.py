"""How one call moves flat tensors between the ranks of a group.

Each tensor is announced with the call that it belongs to, so ranks that disagree get an error, and never each other's
bytes. A small tensor travels within that announcement. A large one follows under its call's name, which keeps the last
one of that name as a base for sending only what has changed.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import msgspec
import numpy as np
import torch

from federation.errors import CorruptDataError
from federation.integrations.torch.tensors import bytes_of, from_bytes
from federation.integrations.torch.world import OutOfStepError, World

COLLECTIVE, POINT_TO_POINT, OBJECT = "torch.collective", "torch.message", "torch.object"
TOKEN_BYTES = 16
_SMALL_BYTES = 32 << 10
_Announcement = tuple[str, int, bytes]
"""The call, the tensor's size in bytes, and those bytes if they are few."""

Sends = Iterable[tuple[torch.Tensor, Sequence[int]]]
"""Each tensor with its receivers. One upload serves them all."""


class Step:
    def __init__(
        self, world: World, ranks: Sequence[int], name: str, tag: str, call: str, dtype: torch.dtype, seconds: float
    ) -> None:
        """`ranks` has each member's rank in the world. `call` is what they must agree on, and begins with its name."""
        self.rank, self.everyone, self.dtype = ranks.index(world.rank), range(len(ranks)), dtype
        self._world, self._parties = world, [world.parties[rank] for rank in ranks]
        self._name, self._tag, self._call = name, tag, call
        self._deadline, self._exchanges = time.monotonic() + seconds, count()

    def exchange(self, sends: Sends, expected: Mapping[int, int | None]) -> list[torch.Tensor]:
        """Returns a tensor for each rank in `expected`, which says how many elements it has, if that is known."""
        sends, checked, number = list(sends), dict(expected), next(self._exchanges)
        tag = f"{self._tag}.{number}" if number else self._tag
        bulk_name = f"torch.{self._call.partition(' ')[0]}{'.result' if number else ''}"
        # The first rank hears from all in each collective. Otherwise, ranks that disagree might only wait.
        if self._name == COLLECTIVE and not number:
            if not any(0 in receivers for _, receivers in sends):
                sends.append((torch.empty(0, dtype=self.dtype), [0]))
            if self.rank == 0:
                checked = dict.fromkeys(self.everyone, 0) | checked
        self._send(sends, bulk_name, tag)
        received = self._receive({rank: each for rank, each in checked.items() if rank != self.rank}, bulk_name, tag)
        own = next((data for data, receivers in sends if self.rank in receivers), None)
        return [received.get(rank, own) for rank in expected]

    def _send(self, sends: Sends, bulk_name: str, tag: str) -> None:
        fed, large = self._world.fed, []
        for data, receivers in sends:
            if parties := [self._parties[rank] for rank in receivers if rank != self.rank]:
                array = bytes_of(data)
                for token in self._tokens_in(data):
                    fed.remote(self._world.objects[token].value, OBJECT, token.hex(), parties)
                is_small = len(array) <= _SMALL_BYTES
                fed.remote((self._call, len(array), array.tobytes() if is_small else b""), self._name, tag, parties)
                large += [] if is_small else [(array, parties)]
        for array, parties in large:
            fed.remote(array, bulk_name, tag, parties)

    def _tokens_in(self, data: torch.Tensor) -> list[bytes]:
        objects = self._world.objects
        if not (objects and data.dtype == torch.uint8 and bytes_of(data[:TOKEN_BYTES]).tobytes() in objects):
            return []
        return [bytes_of(token).tobytes() for token in data.split(TOKEN_BYTES)]

    def _receive(self, expected: Mapping[int, int | None], bulk_name: str, tag: str) -> dict[int, torch.Tensor]:
        sizes, arrays = {}, {}
        for rank, announcement in self._get(self._name, tag, list(expected)).items():
            sizes[rank], content = self._checked(rank, announcement, expected[rank])
            arrays[rank] = np.frombuffer(content, np.uint8)
        arrays |= self._get(bulk_name, tag, [rank for rank in sizes if sizes[rank] > _SMALL_BYTES])
        for rank, array in arrays.items():
            if type(array) is not np.ndarray or array.dtype != np.uint8 or array.shape != (sizes[rank],):
                raise CorruptDataError("its tensor is not the one that it announced", self._parties[rank])
        return {rank: from_bytes(array, self.dtype) for rank, array in arrays.items()}

    def _checked(self, rank: int, announcement: object, elements: int | None) -> tuple[int, bytes]:
        party, us = self._parties[rank], self._world.name_of(self._world.rank)
        try:
            call, size, content = msgspec.convert(announcement, _Announcement)
        except msgspec.ValidationError:
            raise CorruptDataError("what it sent is no tensor", party) from None
        if call != self._call:
            raise OutOfStepError(f"it has called {call!r:.100}, but {us} has called {self._call!r}", party)
        if elements is not None and size != elements * self.dtype.itemsize:
            sent = size // self.dtype.itemsize
            raise OutOfStepError(f"it has sent {sent:,} elements in {call!r}, but {us} expects {elements:,}", party)
        return size, content

    def _get(self, name: str, tag: str, ranks: list[int]) -> dict[int, Any]:
        parties, seconds = [self._parties[rank] for rank in ranks], max(0.0, self._deadline - time.monotonic())
        return dict(zip(ranks, self._world.fed.get(name, tag, parties, timeout=seconds), strict=True)) if ranks else {}
