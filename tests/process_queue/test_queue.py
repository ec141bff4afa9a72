import os
import pickle
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from federation import ConfigError, FederationError, Table
from federation.process_queue import state
from federation.staging import Empty, Full, PlasmaQueue
from federation.storage import mapping
from tests.jobs import KIB, MIB, in_background, noise


def is_mapped_from_a_queue(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < stop:
            return "fedbus-items-" in line


def test_values_come_out_in_order(queue):
    for value in [None, b"", {"a": [1.5]}, lambda: 7, Table.from_pairs({1: 2}), np.empty((0, 3))]:
        queue.put(value)
    assert (queue.qsize(), queue.empty(), queue.full()) == (6, False, False)
    assert [queue.get() for _ in range(3)] == [None, b"", {"a": [1.5]}]
    assert (queue.get()(), list(queue.get()), queue.get().shape) == (7, [(1, 2)], (0, 3))
    assert queue.empty()


def test_arrays_and_arrow_batches_are_mapped_and_outlive_the_queue(queue):
    sent = noise(MIB)
    queue.put((sent, pa.record_batch({"x": sent})))
    sent[:] = 0
    array, batch = queue.get()
    queue.close()
    assert is_mapped_from_a_queue(array.ctypes.data)
    assert is_mapped_from_a_queue(batch["x"].buffers()[1].address)
    array += 1
    assert (array - 1 == noise(MIB)).all()
    assert (batch["x"].to_numpy() == noise(MIB)).all()


def test_kept_items_use_no_descriptors_and_a_bounded_number_of_mappings(queue, monkeypatch):
    monkeypatch.setattr(mapping, "_MAX_MAPPINGS", 100)
    before, kept = len(os.listdir("/proc/self/fd")), []
    for seed in range(120):
        queue.put(noise(128 * KIB, seed))
        kept.append(queue.get())
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    assert [is_mapped_from_a_queue(kept[index].ctypes.data) for index in (0, -1)] == [True, False]
    assert all((array == noise(128 * KIB, seed)).all() for seed, array in enumerate(kept))


def test_full_and_empty():
    with PlasmaQueue(1) as queue:
        with pytest.raises(Empty):
            queue.get_nowait()
        started = time.monotonic()
        with pytest.raises(Empty):
            queue.get(timeout=0.05)
        queue.put(1)
        assert queue.full()
        with pytest.raises(Full):
            queue.put_nowait(2)
        with pytest.raises(Full):
            queue.put(2, timeout=0.05)
        assert time.monotonic() - started >= 0.1


def test_waiters_are_woken_and_need_no_polling(monkeypatch):
    monkeypatch.setattr(state, "_RECHECK_SECONDS", 600)
    with PlasmaQueue(1) as queue:
        taken = in_background(lambda: [queue.get() for _ in range(100)])
        in_background(lambda: [queue.put(number) for number in range(100)])
        assert taken.result(60) == list(range(100))


def test_the_byte_limit_admits_a_larger_item_alone(tmp_path):
    with PlasmaQueue(max_bytes=MIB, directory=tmp_path) as queue:
        queue.put(noise(600 * KIB))
        with pytest.raises(Full):
            queue.put_nowait(noise(600 * KIB))
        assert not list(tmp_path.glob("*/draft-*"))
        queue.put_nowait("small")
        large = in_background(queue.put, noise(2 * MIB))
        assert [len(queue.get()) for _ in range(3)] == [600 * KIB // 8, 5, 2 * MIB // 8]
        large.result(60)


def test_join_waits_for_task_done(queue):
    queue.put(1)
    for step in queue.get, queue.task_done:
        with pytest.raises(TimeoutError):
            queue.join(timeout=0)
        step()
    queue.join(timeout=0)
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()


def test_a_value_that_cannot_be_pickled_raises_in_put(queue):
    with pytest.raises(TypeError, match="cannot be pickled"):
        queue.put(threading.Lock())
    assert queue.empty()


def test_the_last_to_close_removes_the_files(tmp_path):
    queue = PlasmaQueue(directory=tmp_path)
    queue.put("kept")
    copy = pickle.loads(pickled := pickle.dumps(queue))
    waiting = in_background(queue.join)
    queue.close()
    with pytest.raises(ValueError, match="closed"):
        waiting.result(60)
    assert copy.get() == "kept"
    copy.close()
    assert not list(tmp_path.rglob("fedbus-items-*"))
    with pytest.raises(FederationError, match="gone"):
        pickle.loads(pickled)


@pytest.mark.parametrize("options", [{"max_bytes": -1}, {"max_bytes": "1MiB"}, {"directory": "no/such/folder"}])
def test_wrong_arguments(options):
    with pytest.raises(ConfigError):
        PlasmaQueue(**options)
