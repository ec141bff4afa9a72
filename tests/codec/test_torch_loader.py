"""Skipped without torch; `test_oldest_libraries` runs these where there is one."""

import numpy as np
import pytest

from federation import Table
from tests.codec.helpers import round_trip

data = pytest.importorskip("torch.utils.data")


class Ids(data.IterableDataset):
    def __init__(self, columns, pairs):
        self.columns, self.pairs = columns, pairs

    def __iter__(self):
        worker = data.get_worker_info()
        for batch in self.columns.batches(1 << 16, task_index=worker.id, task_num=worker.num_workers):
            yield batch.reserved["id"]
        yield from (array for _, array in self.pairs.partition(worker.id))


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_read_received_tables(method, workers):
    pairs = Table.from_pairs({key: np.array([-key]) for key in range(1, 5)}, partitions=workers)
    dataset = Ids(*round_trip([Table.from_arrow({"id": np.arange(200_000)}), pairs]))
    loader = data.DataLoader(dataset, None, num_workers=workers, multiprocessing_context=method, timeout=120)
    assert np.array_equal(np.sort(np.concatenate(list(loader))), np.arange(-4, 200_000))
