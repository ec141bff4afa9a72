"""One rank of the `torch` workload. Runs in the environment of `tests.testbed.fate`, and prints its times as JSON.

It takes the backend, its `init_method`, the rank, the number of runs, and a model's weights in successive rounds.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import federation.integrations.torch  # noqa: F401

_RANKS, _ELEMENTS, _SMALL_CALLS = 4, 16 << 20, 200


def _timed(call: Callable[[], object]) -> float:
    """Until the last rank has its result."""
    dist.barrier()
    began = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - began


def _noise(seed: int) -> torch.Tensor:
    return torch.randn(_ELEMENTS, generator=torch.Generator().manual_seed(seed))


def _all_reduce(number: int) -> float:
    """Of new numbers each time, so that nothing is gained from the last."""
    seconds = _timed(partial(dist.all_reduce, total := _noise(number * _RANKS + dist.get_rank())))
    if not torch.allclose(total, sum(_noise(number * _RANKS + rank) for rank in range(_RANKS)), atol=1e-5):
        raise RuntimeError("the sum is wrong")
    return seconds


def _broadcast(file: str) -> float:
    weights = torch.from_numpy(np.concatenate(list(np.load(file).values())))[:_ELEMENTS]
    seconds = _timed(partial(dist.broadcast, copy := weights if dist.get_rank() == 0 else torch.empty(_ELEMENTS), 0))
    if not torch.equal(copy, weights):
        raise RuntimeError("the weights have changed")
    return seconds


def main(backend: str, init_method: str, rank: str, runs: str, *files: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method, rank=int(rank), world_size=_RANKS)
    first, *later = map(_broadcast, files)
    one = torch.zeros(1)
    times = {
        "all_reduce": statistics.median(map(_all_reduce, range(int(runs)))),
        "first broadcast": first,
        "later broadcast": statistics.mean(later),
        "small all_reduce": _timed(lambda: [dist.all_reduce(one) for _ in range(_SMALL_CALLS)]) / _SMALL_CALLS,
    }
    dist.destroy_process_group()
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
