"""What the Spark tests run on executors, which import this module."""

import os
import random
import signal
from pathlib import Path

from pyspark import TaskContext

from federation.integrations.spark import spool
from federation.integrations.spark.publishing import run_task


class OnExecutors:
    """A value that can be pickled and unpickled only inside a Spark task."""

    def __init__(self, number):
        self.number = number

    def __getstate__(self):
        assert TaskContext.get(), "a row was encoded in the driver"
        return {"number": self.number}

    def __setstate__(self, state):
        assert TaskContext.get(), "a row was decoded in the driver"
        self.number = state["number"]


def blob(key):
    return random.Random(key).randbytes(16 << 10)


def is_first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def kill_my_executor():
    pid = os.getpid()
    while b"CoarseGrainedExecutorBackend" not in Path(f"/proc/{pid}/cmdline").read_bytes():
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(pid, signal.SIGKILL)
    os._exit(1)


def dying_at(marker, index, items):
    """Passes the items on, and the first task to reach `index` kills its executor."""
    for position, item in enumerate(items):
        if position == index and is_first_time(marker):
            kill_my_executor()
        yield item


def publish_and_die(marker, task):
    outcome = run_task(task)
    if is_first_time(marker):
        kill_my_executor()
    return outcome


def collect_and_die(marker, task):
    """The first task dies with a slice in the spool, and no note of it."""

    class Dying(spool._Collector):
        def _note(self, raw, name):
            note = super()._note(raw, name)
            if is_first_time(marker):
                kill_my_executor()
            return note

    Dying(task).run()


def reversed_on_retry(items):
    """The first attempt fails just before its end, and the second yields the items backwards."""
    items = list(items)
    if TaskContext.get().attemptNumber():
        yield from reversed(items)
    else:
        yield from items[:-1]
        raise RuntimeError("the first attempt fails")


def failing_in_partition_one(items):
    yield from items
    if TaskContext.get().partitionId() == 1:
        raise RuntimeError("patient 1234")
