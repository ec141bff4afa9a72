"""Checks the arguments of `Table.batches`, and runs its epochs."""

from collections.abc import Callable, Generator, Sequence
from itertools import count
from numbers import Integral

import numpy as np

from federation.errors import ConfigError
from federation.tables.batches.features import choose_features
from federation.tables.batches.packing import Batch, pack
from federation.tables.batches.prefetching import Prefetcher
from federation.tables.batches.sharding import pieces_of
from federation.tables.batches.shuffling import shuffled
from federation.tables.columnar import ColumnSource
from federation.tables.source import RowRange, Source


def iterate_batches(
    source: Source,
    span: RowRange,
    find_partitions: Callable[[], Sequence[RowRange]],
    batch_size: int,
    *,
    sparse: Sequence[str],
    dense: Sequence[str],
    labels: Sequence[str],
    reserved: Sequence[str],
    buckets: int | None,
    task_index: int,
    task_num: int,
    epochs: int | None,
    drop_remainder: bool,
    workers: int,
    shuffle: bool,
    seed: int | None,
) -> Generator[Batch, None, None]:
    """Wrong arguments raise here. Workers start at the first batch, and stop when the generator is closed."""
    _check_whole(1, batch_size=batch_size, task_num=task_num, buckets=1 if buckets is None else buckets)
    _check_whole(0, task_index=task_index, workers=workers, epochs=0 if epochs is None else epochs)
    if seed is not None:
        _check_whole(0, seed=seed)
        if not shuffle:
            raise ConfigError("a seed has no effect without shuffle=True")
    if task_index >= task_num:
        raise ConfigError(f"task_index must be less than task_num, which is {task_num}, not {task_index}")
    if not isinstance(source, ColumnSource):
        raise ConfigError("batches need columns, and this table holds pairs; make it with Table.from_arrow or read")
    features = choose_features(source, sparse, dense, labels, reserved, buckets)

    def run() -> Generator[Batch, None, None]:
        with Prefetcher(features, workers) as prefetcher:
            for epoch in count() if epochs is None else range(epochs):
                chance = np.random.default_rng(None if seed is None else [seed, task_index, epoch]) if shuffle else None
                pieces = pieces_of(source, span, find_partitions(), features, task_index, task_num, chance)
                if workers:
                    chunks = prefetcher.chunks(pieces)
                else:
                    chunks = (chunk for piece in pieces for chunk in piece.chunks(features))
                batch = None
                for batch in pack(shuffled(chunks, chance) if chance else chunks, batch_size, drop_remainder):
                    yield batch
                if batch is None:  # Endless epochs of nothing would spin.
                    return

    return run()


def _check_whole(least: int, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}")
