"""Has the executors cut slices from files and publish them, in place of the driver.

The files no longer change, so a task that runs twice makes the same slices, and the receiver drops the repeats.
Each slice is put in the outbox first. The connection then treats it as its own, and repairs it if it is lost.
"""

import secrets
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from federation.codec.layout import Span, StreamWriter
from federation.config import Config
from federation.config.key_file import read_all_keys
from federation.errors import EncodingError
from federation.integrations.spark.executors import Workers, open_task_backend, share_out
from federation.integrations.spark.settings import TaskSettings
from federation.party import Party
from federation.protocol.rows import StoredSlice
from federation.runtime.addressing import Topics
from federation.runtime.upload import Upload
from federation.staging.values import slice_file, store_slice
from federation.storage.store import StagedFile, Store
from federation.wire.compression import compress
from federation.wire.envelope import OVERHEAD_BYTES, Envelopes
from federation.wire.frames import Lane, Slice, encode_frame
from federation.wire.keyring import Keyring, Successions
from federation.wire.keys import PublicKey
from federation.wire.slicing import SLICE_FIELDS_BYTES
from mq_backends import BackendError


class Extent(NamedTuple):
    file: StagedFile
    offset: int
    size: int


class Concatenation:
    """Several files as one run of bytes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [StagedFile(str(path)) for path in paths]
        self._starts = list(accumulate((file.size() for file in self._files), initial=0))
        self.size = self._starts[-1]

    def extents(self, start: int, size: int) -> list[Extent]:
        found, stop = [], min(start + size, self.size)
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[index + 1])
            found.append(Extent(self._files[index], start - self._starts[index], end - start))
            start = end
        return found


@dataclass(frozen=True)
class PublishTask:
    settings: TaskSettings
    outbox: Store
    receivers: list[Party]
    slices: Sequence[tuple[Slice, list[Extent]]]
    successions: Successions
    own_key: PublicKey | None
    """The connection's newest. The key file may have changed since the connection read it."""
    run: str


class Outcome(NamedTuple):
    slices: list[tuple[StoredSlice, bytes]]
    """Each with its digest."""
    is_published: bool


def upload_of(stream: StreamWriter) -> Upload:
    if not isinstance(stream.sink, Upload):
        raise EncodingError("a table that lies on a cluster can only be sent with `remote`")
    return stream.sink


def splice(stream: StreamWriter, files: Sequence[Path], workers: Workers) -> Span:
    """Add a section made of these files. It starts a slice, and is padded with zeros up to the next."""
    upload, content = upload_of(stream), Concatenation(files)
    stride, config = upload.slicer.stride, upload.driver.config
    stream.write(bytes(-stream.position % stride))
    start, offsets = stream.position, range(0, content.size, stride)
    upload.expect(content.size)
    upload.open()
    upload.slicer.cut_pending()
    # Half a window at a time, so that the receiver is busy while the next wave starts.
    most = max(1, config.window // 2 // (stride + SLICE_FIELDS_BYTES + OVERHEAD_BYTES))
    scratch = upload.scratch_folder()
    for first in range(0, len(offsets), most):
        _send_wave(upload, [content.extents(at, stride) for at in offsets[first : first + most]], workers, scratch)
        upload.report_so_far()
    stream.position += len(offsets) * stride
    return start, content.size


def _send_wave(upload: Upload, contents: list[list[Extent]], workers: Workers, scratch: Path) -> None:
    driver, stride = upload.driver, upload.slicer.stride
    core, outbox = driver.core, driver.area.values.outbox
    size = len(contents) * (stride + SLICE_FIELDS_BYTES + OVERHEAD_BYTES)
    upload.await_room(size, is_announced=True)
    frames = [Slice(upload.attempt, upload.slicer.slices + 1 + index, stride, stride) for index in range(len(contents))]
    # A peer that lags gets its share from the connection.
    loan = driver.apply(core.lend, upload.attempt, size, frames[-1].offset + stride)
    try:
        settings = TaskSettings(driver.config, scratch)
        own_key = driver.keyring.own[-1].public if driver.keyring else None
        task = PublishTask(settings, outbox, loan.parties, (), driver.area.successions(), own_key, driver.run)
        shares = share_out(list(zip(frames, contents, strict=True)), workers)
        outcomes = workers.map(run_task, [replace(task, slices=share) for share in shares])
    except BaseException:
        driver.area.values.remove(StoredSlice(frame, 0, 0) for frame in frames)
        raise
    finally:
        driver.apply(core.end_loan, loan)
    for outcome in outcomes:
        for stored, digest in outcome.slices:
            driver.apply(core.add_slice, stored, loan if outcome.is_published else None)
            upload.slicer.count_in(digest)


def run_task(task: PublishTask) -> Outcome:
    slices, config = [], task.settings.open()
    for frame, extents in task.slices:
        data = b"".join([file.read(offset, size) for file, offset, size in extents]).ljust(frame.size, b"\0")
        payload = compress(memoryview(data)) if config.compress else data
        slices.append((store_slice(task.outbox, frame, payload), blake3(data).digest()))
    try:
        return Outcome(slices, _publish(task, config, [stored for stored, _ in slices]))
    except BackendError:  # The connection knows how to wait for a broker.
        return Outcome(slices, is_published=False)


def _publish(task: PublishTask, config: Config, slices: Sequence[StoredSlice]) -> bool:
    if not task.receivers:
        return False
    topics, keyring = Topics(config.session), None
    if config.private_key and task.own_key:
        own = read_all_keys(config.private_key)
        while own and own[-1].public != task.own_key:
            own.pop()
        if not own:
            return False
        keyring = Keyring(config.party, own, config.public_keys, task.successions)
    # An incarnation of its own gives each run of a task its own message key, so no nonce is used twice.
    envelopes = Envelopes(config.session, config.party, config.everyone, secrets.token_bytes(16), keyring, task.run)
    with closing(open_task_backend(config)) as backend:
        for stored in slices:
            chunks = [encode_frame(stored.frame, stored.length), slice_file(task.outbox, stored.frame).read()]
            for receiver in task.receivers:
                preamble = envelopes.preamble(receiver, Lane.DATA, time.monotonic(), keep=True)
                for message in *preamble, envelopes.wrap(receiver, chunks):
                    backend.publish(topics[receiver, Lane.DATA], message, keep=True)
        # Only after the confirms is the connection's next query sure to follow these slices.
        return backend.flush(config.timeouts.broker)
