"""Has the executors receive the slices, in place of the driver.

The connection keeps the data topic while only control frames come. At the first larger message it lends the topic
to a task, round after round, and between rounds takes in the task's notes as if it had read the messages itself.
No task waits for a peer, so receiving cannot tie up the cluster.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from federation.integrations.spark.executors import Workers, executors_of, share_out
from federation.integrations.spark.pins import new_pin, pin
from federation.integrations.spark.settings import TaskSettings
from federation.integrations.spark.spool import CONTROL_BYTES, CollectTask, collect, spooled
from federation.runtime import log
from federation.runtime.endpoint import Endpoint
from federation.staging.assembly import Assembly
from federation.storage.store import StagedFile
from federation.tables import Table
from federation.wire.frames import Lane
from mq_backends import BackendError

_FRUITLESS_LOANS = 3
_RETRY_SECONDS = 0.1


class ExecutorReceiving:
    def __init__(self, endpoint: Endpoint) -> None:
        self._driver, self._link, self._reader = endpoint.driver, endpoint.link, endpoint.reader
        self._area = endpoint.driver.area
        self._workers: Workers | None = None
        self._wanted, self._stopping = threading.Event(), threading.Event()
        self._permit: Path | None = None
        self._thread = threading.Thread(target=self._run, name="fedbus-spark", daemon=True)
        self._reader.divert = self._divert

    def start(self, engine: Any) -> None:
        if engine is not None:
            self._workers, self._link.data_prefetch = executors_of(engine), 1
        if self._thread.ident is None:
            self._thread.start()

    def attach(self, tables: Sequence[Table], engine: Any, stream: StagedFile | memoryview) -> None:
        with ExitStack() as undo:
            for table in tables:
                from federation.integrations.spark.reading import distribute  # It imports pyspark.

                file = new_pin(self._driver.config.state_dir)
                unpin = undo.callback(partial(file.unlink, missing_ok=True))
                stream = pin(stream, file)
                table._attach(partial(distribute, engine=engine, file=file), unpin)
            undo.pop_all()

    def assemble(self, value: Assembly) -> None:
        if workers := self._workers:
            with _sparing_the_connection("put a value together"):
                workers.map(value.place, share_out(value.pieces(), workers))

    def stop(self, timeout: float) -> None:
        """A task that is still queued will find its permit gone."""
        self._stopping.set()
        self._wanted.set()
        self._revoke_permit()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _divert(self, message: bytes) -> bool:
        if is_for_workers := self._workers is not None and len(message) > CONTROL_BYTES:
            self._wanted.set()
        return is_for_workers

    def _run(self) -> None:
        try:
            self._empty_spool()
            fruitless = 0
            while self._await_slices():
                self._read_data(False)
                self._wanted.clear()
                fruitless = 0 if self._run_rounds() else fruitless + 1
                if fruitless == _FRUITLESS_LOANS:
                    log.warning(
                        "the executors receive nothing, so the driver does; they need the broker, and free disk"
                    )
                    self._workers, self._link.data_prefetch, fruitless = None, None, 0
                self._read_data(True)
        except Exception as error:
            if not self._stopping.is_set():
                self._driver.apply(self._driver.core.fail, error)

    def _await_slices(self) -> bool:
        """False once stopped."""
        if not self._stopping.is_set():
            self._wanted.wait()
        return not self._stopping.is_set()

    def _read_data(self, wanted: bool) -> None:
        while True:
            try:
                return self._link.read_data(wanted)
            except BackendError:  # The last reader lingers, or the publisher is about to reconnect.
                time.sleep(_RETRY_SECONDS)

    def _run_rounds(self) -> bool:
        """Whether anything came."""
        rounds = 0
        with self._area.scratch_folder() as folder:
            (permit := folder / "permit").mkdir()
            self._permit = permit
            while (workers := self._workers) and not self._stopping.is_set():
                with _sparing_the_connection("receive"):
                    settings = TaskSettings(self._driver.config, folder)
                    workers.map(collect, [CollectTask(settings, self._area.spool, permit, self._area.successions())])
                if self._deliver() <= CONTROL_BYTES:
                    break
                rounds += 1
            self._revoke_permit()
        self._empty_spool()
        return rounds > 0

    def _revoke_permit(self) -> None:
        """At one stroke: a task could slip a note into a folder that is being deleted."""
        if permit := self._permit:
            with suppress(OSError):
                permit.rename(permit.with_name("revoked"))

    def _deliver(self) -> int:
        """Returns the size of the largest message."""
        largest = 0
        for item in spooled(self._area.spool):
            size = len(item) if isinstance(item, bytes) else item.size
            if not (self._reader.take(Lane.DATA, lambda: True, item, may_divert=False) and self._reader.catch_up()):
                self._stopping.set()
                break
            largest = max(largest, size)
        return largest

    def _empty_spool(self) -> None:
        """Call it when no task has a permit. Slices without a note are then a killed task's."""
        self._deliver()
        if not self._stopping.is_set():
            for name in self._area.spool.names():
                self._area.spool.file(name).remove()


@contextmanager
def _sparing_the_connection(what: str) -> Iterator[None]:
    """The connection can do whatever the workers fail at."""
    try:
        yield
    except Exception as error:
        log.warning("the executors failed to %s: %s", what, type(error).__name__)
