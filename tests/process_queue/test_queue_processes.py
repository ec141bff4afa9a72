import multiprocessing
import os
import signal
import tempfile

import numpy as np
import pytest

from federation import FederationError, LimitError
from federation.process_queue.state import SharedState
from federation.staging import PlasmaQueue
from federation.storage.store import StagedFile, Store
from tests.jobs import KIB, MIB, noise, processes


def start(target, *arguments, context=processes):
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def run_until_killed(target, *arguments):
    process = start(target, *arguments)
    process.join(60)
    assert process.exitcode == -signal.SIGKILL


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def produce(queue, producer):
    for number in range(40):
        queue.put((producer, number, np.full(16 * KIB, number)))


def consume(queue, results):
    seen = []
    for producer, number, array in iter(queue.get, None):
        assert (array == number).all()
        seen.append((producer, number))
        queue.task_done()
    results.put(seen)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_many_producers_and_consumers(method):
    context = multiprocessing.get_context(method)
    with PlasmaQueue(3) as queue, PlasmaQueue() as results:
        consumers = [start(consume, queue, results, context=context) for _ in range(2)]
        for producer in [start(produce, queue, index, context=context) for index in range(2)]:
            producer.join(60)
        queue.join(60)
        for _ in consumers:
            queue.put(None)
        first, second = (results.get(timeout=60) for _ in consumers)
    assert sorted(first + second) == [(producer, number) for producer in range(2) for number in range(40)]
    for seen in first, second:
        assert sorted(seen, key=lambda item: item[0]) == sorted(seen)


def forward(source, target):
    target.put(source.get())


def test_a_parent_may_close_before_its_child_is_up(queue):
    with PlasmaQueue() as source:
        source.put("left behind")
        start(forward, source, queue)
    assert queue.get(timeout=60) == "left behind"


def die_in_put(queue, owner, method):
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments: die(original(*arguments)))
    queue.put(noise(MIB))


@pytest.mark.parametrize(
    ("owner", "method", "arrives"),
    [(StagedFile, "write", False), (StagedFile, "move_to", False), (SharedState, "_ring", True)],
    ids=["while writing", "holding the lock", "after counting"],
)
def test_a_killed_producer_leaves_a_whole_item_or_none(owner, method, arrives):
    with PlasmaQueue(2) as queue:
        run_until_killed(die_in_put, queue, owner, method)
        queue.put("next", timeout=60)
        if arrives:
            assert (queue.get_nowait() == noise(MIB)).all()
        assert queue.get_nowait() == "next"
        assert queue.empty()


def die_in_get(queue, owner, method):
    setattr(owner, method, die)
    queue.get()


def test_an_item_stays_if_its_consumer_is_killed_before_taking_it(queue):
    queue.put("item")
    run_until_killed(die_in_get, queue, StagedFile, "open")
    assert queue.get_nowait() == "item"


def test_join_reports_an_item_that_went_with_a_killed_consumer(queue):
    queue.put("lost")
    run_until_killed(die_in_get, queue, SharedState, "_ring")
    with pytest.raises(FederationError, match="task_done.. for 1 of"):
        queue.join(60)
    queue.join(0)


def die_with_a_queue(directory):
    tempfile.tempdir = str(directory)
    queue = PlasmaQueue(directory=directory)
    queue.put(noise(MIB))
    die()


def test_the_next_queue_sweeps_a_killed_jobs_files_and_no_others(tmp_path):
    with PlasmaQueue(directory=tmp_path) as living:
        living.put("safe")
        before = set(tmp_path.iterdir())
        run_until_killed(die_with_a_queue, tmp_path)
        assert set(tmp_path.iterdir()) > before
        PlasmaQueue(directory=tmp_path).close()
        assert set(tmp_path.iterdir()) == before
        assert living.get() == "safe"


@pytest.mark.parametrize("is_foreseen", [True, False], ids=["foreseen", "filled while writing"])
def test_what_shared_memory_has_no_room_for_goes_to_disk(small_disk, overflow, monkeypatch, is_foreseen):
    if not is_foreseen:
        monkeypatch.setattr(Store, "free_bytes", lambda _: 1 << 40)
    sizes = [40 * MIB, 70 * MIB, MIB]
    with PlasmaQueue(directory=small_disk) as queue:
        for size in sizes:
            queue.put(noise(size), block=False)
        assert [file.name for file in overflow.glob("*/[!.]*")] == ["1"]
        for size in sizes:
            assert (queue.get() == noise(size)).all()


def test_a_queue_starts_when_shared_memory_is_full(small_disk):
    (small_disk / "clutter").write_bytes(bytes(64 * MIB))
    with PlasmaQueue(directory=small_disk) as queue:
        queue.put("item")
        assert queue.get() == "item"


def test_no_room_anywhere_is_an_error_that_the_queue_survives(small_disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    with PlasmaQueue(directory=small_disk) as queue:
        with pytest.raises(LimitError, match="no room"):
            queue.put(np.zeros(70 * MIB, np.uint8))
        queue.put(np.zeros(50 * MIB, np.uint8))
        assert len(queue.get()) == 50 * MIB
