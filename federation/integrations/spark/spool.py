"""Runs on an executor: empties the data topic into the spool.

It opens, decompresses and hashes each slice into a file, and leaves a note of its message for the connection.
The broker forgets a message only when its note is in the spool, so a killed task loses nothing.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec
from blake3 import blake3
from crc32c import crc32c

from federation.config.key_file import load_keys
from federation.errors import ConfigError, CorruptDataError
from federation.integrations.spark.executors import open_task_backend
from federation.integrations.spark.settings import TaskSettings
from federation.party import Party
from federation.runtime.addressing import Topics
from federation.storage.store import Store
from federation.wire.compression import decompress
from federation.wire.envelope import Envelopes, Message
from federation.wire.frames import Frame, Lane, Slice, Unpacked
from federation.wire.keyring import Successions
from mq_backends import Backend, BackendError, TopicBusyError

CONTROL_BYTES = 1024
"""A larger message on the data topic is taken to hold slices."""

_IDLE_SECONDS, _LONGEST_SECONDS, _BUSY_SECONDS, _POLL_SECONDS = 0.5, 5.0, 2.0, 0.02
_SMALLEST_STRIDE = 2048
"""A file for each slice smaller than this would take far more disk than `staging.limit` counts."""
_NOTE = ".note"


class _Opened(msgspec.Struct, array_like=True):
    sender: tuple[str, str]
    incarnation: bytes
    counter: int
    size: int
    frames: list[tuple[Frame, bytes | Unpacked]]
    run: str = ""


_notes: msgspec.msgpack.Decoder[_Opened | bytes] = msgspec.msgpack.Decoder(_Opened | bytes)


@dataclass(frozen=True)
class CollectTask:
    settings: TaskSettings
    spool: Store
    permit: Path
    """An empty folder. A task that finds it gone is late or superfluous, and takes nothing more."""
    successions: Successions


def collect(task: CollectTask) -> None:
    """Ends when slices stop coming, and soon enough to let the connection acknowledge them."""
    # The connection sees that nothing came, and knows how to wait for a broker. A late task finds its folder gone.
    with suppress(BackendError, FileNotFoundError):
        if task.permit.exists():
            _Collector(task).run()


def spooled(spool: Store) -> Iterator[Message | bytes]:
    """Messages, open or still sealed. Each leaves the spool when the next is asked for."""
    for name in sorted(name for name in spool.names() if name.endswith(_NOTE)):
        note, files = _notes.decode(spool.file(name).read()), [name]
        if isinstance(note, bytes):
            yield note
        else:
            files += [payload.file for _, payload in note.frames if isinstance(payload, Unpacked)]
            frames = [(frame, each if isinstance(each, Unpacked) else memoryview(each)) for frame, each in note.frames]
            yield Message(Party(*note.sender), note.incarnation, note.counter, note.size, frames, run=note.run)
        for file in files:
            spool.file(file).remove()


class _Collector:
    def __init__(self, task: CollectTask) -> None:
        config, self._spool, self._permit = task.settings.open(), task.spool, task.permit
        self._config, self._room = config, min(config.window, self._spool.free_bytes()) // 2
        self._envelopes = Envelopes(
            config.session, config.party, config.everyone, bytes(16), load_keys(config, task.successions)
        )
        self._prefix, self._numbers = f"{time.time_ns()}-{os.getpid()}", count()
        self._fed_at, self._is_done = time.monotonic(), False

    def run(self) -> None:
        with closing(open_task_backend(self._config)) as backend:
            self._subscribe(backend)
            began = self._fed_at = time.monotonic()
            while self._permit.exists() and not self._is_done:
                now = time.monotonic()
                if now - began > _LONGEST_SECONDS or now - self._fed_at > _IDLE_SECONDS:
                    break
                time.sleep(_POLL_SECONDS)
            self._is_done = True

    def _subscribe(self, backend: Backend) -> None:
        patience = time.monotonic() + _BUSY_SECONDS
        while self._permit.exists():
            try:
                return backend.subscribe(Topics(self._config.session)[self._config.party, Lane.DATA], self._take)
            except TopicBusyError:  # The broker has yet to notice that the last reader left.
                if time.monotonic() > patience:
                    raise
                time.sleep(5 * _POLL_SECONDS)

    def _take(self, raw: bytes) -> bool:
        if self._is_done or self._room <= 0:
            return False
        name = f"{self._prefix}-{next(self._numbers):09}"
        try:
            draft = self._spool.file(name).at(str(self._permit / name))
            draft.write(0, msgspec.msgpack.encode(self._note(raw, name)))
            draft.move_to(self._spool.file(name + _NOTE))
        except OSError:  # The permit is gone, or the disk is full.
            self._is_done = True
            return False
        if len(raw) > CONTROL_BYTES:
            self._fed_at = time.monotonic()
        if self._room <= 0:
            self._is_done = True
        return True

    def _note(self, raw: bytes, name: str) -> _Opened | bytes:
        """What is amiss with a message is for the connection to find, and to record."""
        self._room -= len(raw)
        try:
            message = self._envelopes.unwrap_and_learn(raw)
            strides = [frame.stride for frame, _ in message.frames if isinstance(frame, Slice)]
            if strides and (min(strides) < _SMALLEST_STRIDE or sum(strides[1:]) > self._room):
                return raw
            frames = [
                (frame, self._unpack(frame, payload, f"{name}.{index}"))
                for index, (frame, payload) in enumerate(message.frames)
                if isinstance(payload, memoryview)
            ]
        except (CorruptDataError, ConfigError):
            return raw
        sender = message.sender.role, message.sender.party_id
        return _Opened(sender, message.incarnation, message.counter, len(raw), frames, message.run)

    def _unpack(self, frame: Frame, payload: memoryview, name: str) -> bytes | Unpacked:
        if not isinstance(frame, Slice):
            return bytes(payload)
        data = decompress(payload, frame.size)
        self._spool.file(name).write(0, data)
        self._room -= frame.stride - len(payload)
        return Unpacked(name, len(payload), blake3(data).digest(), crc32c(data))
