"""Puts the pieces of a login's upload back in order, and hands on each message once it is whole."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing

from federation.relay.request import BadRequestError
from federation.relay.spool import Held, Spool
from mq_backends import BackendError
from mq_backends.https.protocol import MAX_MESSAGE_BYTES, MOST_PIECES, MOST_RECEIVERS, UPLOAD_HEAD

_MAX_NAMES_BYTES = 101 * MOST_RECEIVERS

Store = Callable[[list[str], Held, bool], None]
"""Takes the topics' names, the message, and whether to keep it."""


class Intake:
    def __init__(self, spool: Spool, store: Store, flush: Callable[[], None]) -> None:
        self._spool, self._store, self._flush = spool, store, flush
        self._early: dict[int, Held] = {}
        """By offset."""
        self._offset, self._rest = 0, memoryview(b"")
        self._turn, self._is_closed = threading.Lock(), False
        self._parser = self._parse()
        next(self._parser)

    def add(self, offset: int, piece: Held) -> int:
        """Returns the offset up to which all is stored. It never waits for an earlier piece, and closes this one."""
        with self._turn:
            try:
                if self._is_closed:
                    raise BackendError("the login has ended")
                if offset < self._offset or offset in self._early or not piece.size:
                    piece.close()
                    return self._offset
                if len(self._early) >= MOST_PIECES:
                    raise BadRequestError(f"at most {MOST_PIECES} pieces may be unconfirmed")
                self._early[offset] = piece
                while due := self._early.pop(self._offset, None):
                    with closing(due):
                        for part in due.pieces():
                            self._parser.send(memoryview(part))
                    self._offset += due.size
                self._flush()
                return self._offset
            except BaseException:
                piece.close()
                self._discard()
                raise

    def close(self) -> None:
        with self._turn:
            self._discard()

    def _discard(self) -> None:
        self._is_closed = True
        self._parser.close()
        while self._early:
            self._early.popitem()[1].close()

    def _parse(self) -> Generator[None, memoryview, None]:
        while True:
            head, names = bytearray(), bytearray()
            yield from self._copy(UPLOAD_HEAD.size, head.extend)
            keep, names_size, size = UPLOAD_HEAD.unpack(head)
            if size > MAX_MESSAGE_BYTES or names_size > _MAX_NAMES_BYTES:
                raise BadRequestError(f"a message has at most {MAX_MESSAGE_BYTES:,} bytes, and {MOST_RECEIVERS} topics")
            yield from self._copy(names_size, names.extend)
            with closing(Held(self._spool, size)) as message:
                yield from self._copy(size, message.write)
                self._store(names.decode("latin-1").split(), message, keep)

    def _copy(self, size: int, write: Callable[[memoryview], None]) -> Generator[None, memoryview, None]:
        while size:
            if not self._rest:
                self._rest = yield
            part, self._rest = self._rest[:size], self._rest[size:]
            write(part)
            size -= len(part)
