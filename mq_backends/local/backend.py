"""A topic is a folder, and a message is a file in it, renamed into place once whole."""

import errno
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mq_backends.base import Backend, BackendError, Handler, Keeper, Loan, RefusedError, Taken
from mq_backends.local.mailbox import Mailbox, Names, messages_in, ring, translated
from mq_backends.local.permissions import Permissions
from mq_backends.settings import Settings, Topic

_IDLE_SECONDS = 1.0
_LITTER, _LITTER_SECONDS = re.compile(r"[0-9a-f]{16}\.draft|fedbus-.*\.[0-9a-f]{16}"), 3600
"""A draft in the bus's own folder, or a topic that was being removed."""


class LocalBackend(Backend):
    asks_keeper = can_lend = is_fork_safe = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        url = urlsplit(settings.url)
        if url.netloc not in ("", "localhost") or not url.path.startswith("/"):
            raise RefusedError("the embedded bus needs an absolute folder, as in file:///var/lib/fedbus")
        self._root = Path(unquote(url.path))
        self._names = Names()
        self._token = self._names.token
        self._readers: dict[Topic, _Reader | Mailbox] = {}
        self._unsynced: set[Path] = set()
        with translated():
            self._permissions = Permissions(self._root)

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        mailbox = Mailbox(self._folder(topic), self._permissions)
        self._readers[topic] = _Reader(mailbox, handler, self.keeper, self._fail)

    def borrow(self, topic: Topic, window: int) -> Loan:
        mailbox = self._readers[topic] = Mailbox(self._folder(topic), self._permissions)
        return mailbox

    def release(self, topic: Topic) -> None:
        if reader := self._readers.pop(topic, None):
            reader.close()

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        folder, name = self._folder(topic), self._names.new()
        draft = folder / f"{self._token}.draft"
        with translated():
            if keep:
                self._permissions.make_topic(folder)
            try:
                self._permissions.write(draft, message)
                if keep and self.settings.sync:
                    _sync(draft)
                    self._unsynced |= {folder, self._root}
                os.rename(draft, f"{folder}/{name}")
            except OSError as error:
                draft.unlink(missing_ok=True)
                if keep or not isinstance(error, FileNotFoundError):
                    raise
        ring(folder, name)

    def can_share(self) -> bool:
        return True

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        draft, name = self._root / f"{self._token}.draft", self._names.new()
        with translated():
            try:
                self._permissions.write(draft, message)
                for topic in topics:
                    try:
                        os.link(draft, (folder := self._folder(topic)) / name)
                    except OSError:  # The topic is gone, or the file system has no links.
                        self.publish(topic, message, keep=False)
                    else:
                        ring(folder, name)
            finally:
                draft.unlink(missing_ok=True)

    def flush(self, timeout: float) -> bool:
        self.check()
        while self._unsynced:
            with translated(), suppress(FileNotFoundError):  # Its reader has removed it since.
                _sync(self._unsynced.pop())
        return True

    def is_prompt(self) -> bool:
        return True

    def count_waiting(self, topic: Topic) -> int:
        with translated(), suppress(FileNotFoundError):
            return len(messages_in(self._folder(topic)))
        return 0

    def free_bytes(self) -> int:
        with translated():
            return shutil.disk_usage(self._root).free

    def remove_litter(self) -> None:
        for path in self._root.glob("*.*"):
            with suppress(OSError):  # It may have gone meanwhile, or be another user's.
                if _LITTER.fullmatch(path.name) and time.time() - path.stat().st_ctime > _LITTER_SECONDS:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        self.close()
        for topic in topics:
            # Renamed first, so that a peer's late message cannot land in a half-deleted folder.
            folder = self._root / topic.name
            with translated(), suppress(FileNotFoundError):
                try:
                    doomed = folder.rename(f"{folder}.{self._token}")
                except PermissionError as error:
                    if error.errno != errno.EPERM:
                        raise
                    doomed = folder  # Under the sticky bit, another user's folder can only be emptied.
                shutil.rmtree(doomed, ignore_errors=True)

    def close(self) -> None:
        for topic in list(self._readers):
            self.release(topic)

    def _folder(self, topic: Topic) -> Path:
        if os.path.islink(folder := self._root / topic.name):
            raise BackendError(f"{folder} is a symbolic link, which could lead to files of our own; remove it")
        return folder


class _Reader:
    def __init__(
        self, mailbox: Mailbox, handler: Handler, keeper: Keeper, fail: Callable[[BackendError], None]
    ) -> None:
        self._mailbox, self._handler, self._fail = mailbox, handler, fail
        self._stopping, self._taken = False, Taken[int](keeper, mailbox.settle)
        self._thread = threading.Thread(target=self._run, name="fedbus-local-reader", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stopping = True
        self._mailbox.wake()
        if self._thread.is_alive():
            self._thread.join()
        self._mailbox.close()

    def _run(self) -> None:
        try:
            with translated():
                while not self._stopping and self._deliver_next():
                    pass
                self._taken.forget()
        except BackendError as fault:
            self._fail(fault)

    def _deliver_next(self) -> bool:
        if not (file := self._taken and self._mailbox.next(0)):
            self._taken.forget()
            if not (file := self._mailbox.next(0 if self._stopping else _IDLE_SECONDS)):
                return True
        with file:
            message = file.read()
        if self._stopping or not self._handler(message):
            return False
        self._taken.add(1)
        return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
