"""Puts the pieces of a login's upload back in order, and hands on each message once it is whole."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing

from federation.relay.spool import Held
from mq_backends import BackendError, RefusedError
from mq_backends.https.protocol import MAX_MESSAGE_BYTES, MOST_PIECES, MOST_RECEIVERS, UPLOAD_HEAD

_MAX_NAMES_BYTES = 101 * MOST_RECEIVERS

OnMessage = Callable[[list[str], Held, bool], None]
"""Takes the topics' names, the message, and whether to keep it."""


class Intake:
    def __init__(self, hold: Callable[[int], Held], store: OnMessage, flush: Callable[[], None]) -> None:
        self._hold, self._store, self._flush = hold, store, flush
        self._early: dict[int, Held] = {}
        """By offset."""
        self._offset, self._rest = 0, memoryview(b"")
        self._turn = threading.Lock()
        self._end: BackendError | None = None
        self._parser = self._parse()
        next(self._parser)

    def add(self, offset: int, piece: Held) -> int:
        """Returns the offset up to which all is stored. It never waits for an earlier piece, and closes this one."""
        with self._turn:
            try:
                if self._end:
                    raise type(self._end)(str(self._end))
                if offset < self._offset or offset in self._early or not piece.size:
                    piece.close()
                    return self._offset
                if len(self._early) >= MOST_PIECES:
                    raise RefusedError(f"at most {MOST_PIECES} pieces may be unconfirmed")
                self._early[offset] = piece
                while due := self._early.pop(self._offset, None):
                    with closing(due):
                        for part in due.parts():
                            self._parser.send(part)
                    self._offset += due.size
                self._flush()
                return self._offset
            except BaseException as error:
                if isinstance(error, BackendError):  # The pieces behind it must give the same reason.
                    self._end = type(error)(str(error))
                piece.close()
                self._discard()
                raise

    def close(self) -> None:
        with self._turn:
            self._discard()

    def _discard(self) -> None:
        self._end = self._end or BackendError("the login has ended")
        self._parser.close()
        while self._early:
            self._early.popitem()[1].close()

    def _parse(self) -> Generator[None, memoryview, None]:
        while True:
            head, names = bytearray(), bytearray()
            yield from self._copy(UPLOAD_HEAD.size, head.extend)
            keep, names_size, size = UPLOAD_HEAD.unpack(head)
            if size > MAX_MESSAGE_BYTES or names_size > _MAX_NAMES_BYTES:
                raise RefusedError(f"a message has at most {MAX_MESSAGE_BYTES:,} bytes, and {MOST_RECEIVERS} topics")
            yield from self._copy(names_size, names.extend)
            with closing(self._hold(size)) as message:
                yield from self._copy(size, message.write)
                self._store(names.decode("latin-1").split(), message, keep)

    def _copy(self, size: int, write: Callable[[memoryview], None]) -> Generator[None, memoryview, None]:
        while size:
            if not self._rest:
                self._rest = memoryview(b"")  # Even an empty view would keep its whole piece in memory.
                self._rest = yield
            taken = min(size, len(self._rest))
            write(self._rest[:taken])
            size, self._rest = size - taken, self._rest[taken:]
