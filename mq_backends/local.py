"""The embedded bus: processes on one machine meet in a folder, with no server.

A topic is a folder and a message is a file in it, renamed into place once whole. The reader holds the
folder's lock and sleeps on a named pipe, the bell, which publishers ring.
"""

import os
import secrets
import select
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mq_backends.base import Backend, BackendError, Handler, Keeper, RefusedError, Taken, TopicBusyError
from mq_backends.locks import FileLock
from mq_backends.settings import Settings, Topic

_SUFFIX = ".msg"
_RESCAN_SECONDS = 1.0  # A publisher may die between the rename and the bell.


class LocalBackend(Backend):
    asks_keeper = True
    is_fork_safe = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        url = urlsplit(settings.url)
        if url.netloc not in ("", "localhost") or not url.path.startswith("/"):
            raise RefusedError("the embedded bus needs an absolute folder, as in file:///var/lib/fedbus")
        self._root = Path(unquote(url.path))
        self._token = secrets.token_hex(8)
        self._readers: dict[Topic, _Reader] = {}
        with _translated():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        with _translated():
            self._readers[topic] = _Reader(self._root / topic.name, handler, self.keeper, self._fail)

    def release(self, topic: Topic) -> None:
        if reader := self._readers.pop(topic, None):
            reader.stop()

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        folder = self._root / topic.name
        draft = folder / f"{self._token}.draft"
        with _translated():
            if keep:
                folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(message)
                draft.rename(folder / f"{time.monotonic_ns():020}-{self._token}{_SUFFIX}")
            except OSError as error:
                draft.unlink(missing_ok=True)
                if keep or not isinstance(error, FileNotFoundError):
                    raise
        _ring(folder)

    def can_share(self) -> bool:
        return True

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        draft, name = self._root / f"{self._token}.draft", f"{time.monotonic_ns():020}-{self._token}{_SUFFIX}"
        with _translated():
            try:
                draft.write_bytes(message)
                for topic in topics:
                    try:
                        os.link(draft, self._root / topic.name / name)
                    except OSError:  # The topic is gone, or the file system has no links.
                        self.publish(topic, message, keep=False)
                    _ring(self._root / topic.name)
            finally:
                draft.unlink(missing_ok=True)

    def flush(self, timeout: float) -> bool:
        self.check()
        return True

    def is_prompt(self) -> bool:
        return True

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        self.close()
        for topic in topics:
            # Renamed first, so that a peer's late message cannot land in a half-deleted folder.
            doomed = self._root / f"{topic.name}.{self._token}"
            with _translated(), suppress(FileNotFoundError):
                (self._root / topic.name).rename(doomed)
                shutil.rmtree(doomed, ignore_errors=True)

    def close(self) -> None:
        for topic in list(self._readers):
            self.release(topic)


class _Reader:
    def __init__(self, folder: Path, handler: Handler, keeper: Keeper, fail: Callable[[BackendError], None]) -> None:
        self._folder, self._handler, self._fail = folder, handler, fail
        self._stopping, self._taken = False, Taken[Path](keeper, partial(Path.unlink, missing_ok=True))
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = FileLock(folder / "lock")
        except BlockingIOError:
            raise TopicBusyError(f"{folder.name} already has a reader") from None
        with ExitStack() as undo:
            undo.callback(self._lock.release)
            with suppress(FileExistsError):
                os.mkfifo(folder / "bell")
            self._bell = os.open(folder / "bell", os.O_RDWR | os.O_NONBLOCK)
            self._thread = threading.Thread(target=self._run, name="fedbus-local-reader", daemon=True)
            undo.callback(self._end_thread)
            self._thread.start()
            undo.pop_all()

    def stop(self) -> None:
        self._end_thread()
        self._lock.release()

    def _end_thread(self) -> None:
        self._stopping = True
        with suppress(BlockingIOError):
            os.write(self._bell, b"\0")
        if self._thread.is_alive():
            self._thread.join()
        os.close(self._bell)

    def _run(self) -> None:
        bell = select.poll()
        bell.register(self._bell, select.POLLIN)
        try:
            while self._deliver_waiting():
                if bell.poll(_RESCAN_SECONDS * 1000):
                    os.read(self._bell, 65536)
                if not self._lock.is_intact():
                    raise FileNotFoundError(f"{self._folder} was deleted")
        except OSError as error:
            self._fail(BackendError(str(error)))

    def _deliver_waiting(self) -> bool:
        try:
            for path in (self._folder / name for name in self._waiting()):
                with suppress(FileNotFoundError):  # The topic was purged.
                    if path not in self._taken:
                        if self._stopping or not self._handler(path.read_bytes()):
                            return False
                        self._taken.add(path)
        finally:
            self._taken.forget()
        return not self._stopping

    def _waiting(self) -> list[str]:
        # A listing taken during renames can show a message and miss the one before it. A second one cannot.
        newest = max(self._messages(), default=None)
        return sorted(name for name in self._messages() if name <= newest) if newest else []

    def _messages(self) -> Iterator[str]:
        return (name for name in os.listdir(self._folder) if name.endswith(_SUFFIX))


def _ring(folder: Path) -> None:
    with suppress(OSError):  # Nobody listens, or the bell is already ringing.
        bell = os.open(folder / "bell", os.O_RDWR | os.O_NONBLOCK)
        try:
            os.write(bell, b"\0")
        finally:
            os.close(bell)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise RefusedError(str(error)) from None
    except OSError as error:
        raise BackendError(str(error)) from None
