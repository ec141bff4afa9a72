"""One HTTP request and its answer, on a socket that blocks."""

import select
import socket
from collections.abc import Iterable
from http import HTTPStatus
from typing import BinaryIO, NoReturn
from urllib.parse import parse_qs

import httptools

from mq_backends.https.corking import corked
from mq_backends.https.protocol import PROOF_HEADER, VERSION, VERSION_HEADER

MAX_HEAD_BYTES = 16 << 10

_HEAD_READ_BYTES, _READ_BYTES, _LEAST_WRITE_BYTES = 2 << 10, 16 << 10, 32 << 10
"""A connection holds this much while it waits, and there may be thousands."""
_SHARED_WRITE_BYTES = 2 << 20
_HEADERS = f"{VERSION_HEADER}: {VERSION}\r\nCache-Control: no-store, no-transform\r\n"
_USED_HEADERS = {name.lower().encode(): name for name in ("Authorization", "Content-Length", PROOF_HEADER)}
"""Keeping thousands of tiny others would take many times their size."""
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLIN)

_writing: set["Request"] = set()


class BadRequestError(Exception):
    def __init__(self, reason: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(reason)
        self.status = status


class Request:
    """The `on_` methods are the parser's. Raises `OSError` once the other side is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.method = self.action = self.target = ""
        """The action is the path's last step, since a proxy in front may leave its own path there."""
        self.headers: dict[str, str] = {}
        self.is_answered = self.is_whole = self.may_go_on = False
        self._url, self._body, self._has_head, self._takes_chunks = b"", bytearray(), False, False
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)

    def read_head(self) -> None:
        size = 0
        while not self._has_head:
            if size >= MAX_HEAD_BYTES:
                raise BadRequestError("the request's head is too large", HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
            size += self._read(min(_HEAD_READ_BYTES, MAX_HEAD_BYTES - size))
        path, mark, query = self._url.decode("latin-1").partition("?")
        self.action = path.rpartition("/")[2]
        self.target = self.action + mark + query

    def arguments(self) -> dict[str, list[str]]:
        return parse_qs(self.target.partition("?")[2])

    def text(self, name: str) -> str:
        if not (given := self.arguments().get(name)):
            raise BadRequestError(f"{name} is missing")
        return given[0]

    def number(self, name: str) -> int:
        return as_number(self.text(name))

    def open_body(self, limit: int) -> int:
        """Returns the most that it can hold."""
        self._limit, self._left = limit, as_number(self.headers.get("Content-Length", str(limit)))
        self._unparsed = limit + MAX_HEAD_BYTES
        if self._left > limit:
            raise _too_large(limit)
        return self._left

    def read_into(self, buffer: memoryview) -> int:
        """Returns how much of the body that was, which is 0 at its end."""
        has_length = "Content-Length" in self.headers
        while not (has_length or self._body or self.is_whole or self._unparsed < 0):
            self._unparsed -= self._read(_READ_BYTES)  # The parser keeps a trailer in memory, however long it is.
        if len(self._body) > self._left or self._unparsed < 0:
            raise _too_large(self._limit)
        filled = min(len(self._body), wanted := min(len(buffer), self._left))
        buffer[:filled] = self._body[:filled]
        del self._body[:filled]
        while has_length and filled < wanted:  # The parser would only copy it, 16 KiB at a time.
            filled += self._socket.recv_into(buffer[filled:wanted]) or _hang_up()
        self._left -= filled
        self.is_whole |= has_length and not self._left
        return filled

    def body(self, limit: int) -> bytes:
        content, size = memoryview(bytearray(self.open_body(limit))), 0
        while count := self.read_into(content[size:]):
            size += count
        return bytes(content[:size])

    def answer(self, content: bytes = b"", status: int = HTTPStatus.OK, kind: str = "application/octet-stream") -> None:
        head = self._head(status, f"Content-Type: {kind}\r\nContent-Length: {len(content)}\r\n")
        self._socket.sendall(head if self.method == "HEAD" else head + content)

    def begin_stream(self) -> None:
        framing = "Transfer-Encoding: chunked\r\n" * self._takes_chunks
        # nginx takes this header as leave not to hold the answer back.
        self._socket.sendall(
            self._head(200, f"Content-Type: application/octet-stream\r\nX-Accel-Buffering: no\r\n{framing}")
        )

    def stream(self, head: bytes, rest: BinaryIO | None = None, size: int = 0) -> None:
        before, after = (b"%x\r\n" % (len(head) + size), b"\r\n") if self._takes_chunks else (b"", b"")
        if rest is None or size <= _LEAST_WRITE_BYTES:
            return self._socket.sendall(before + head + (rest.read() if rest else b"") + after)
        _writing.add(self)
        try:
            with corked(self._socket, size):
                self._socket.sendall(before + head)
                # A reader that is stuck holds its piece in memory, so the more are written to, the smaller it is.
                while piece := rest.read(max(_LEAST_WRITE_BYTES, _SHARED_WRITE_BYTES // (len(_writing) + 4))):
                    self._socket.sendall(piece)
                self._socket.sendall(after)
        finally:
            _writing.discard(self)

    def end_stream(self) -> None:
        if self._takes_chunks:
            self._socket.sendall(b"0\r\n\r\n")

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        """It and its parser refer to each other."""
        self._parser = None

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise BadRequestError("a request must wait for the answer to the one before")

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._has_head and (known := _USED_HEADERS.get(name.lower())):
            self.headers[known] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        assert self._parser
        self._has_head, self._takes_chunks = True, self._parser.get_http_version() == "1.1"
        self.method, self.may_go_on = self._parser.get_method().decode(), self._parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        self.is_whole = True

    def _read(self, most: int) -> int:
        assert self._parser
        data = self._socket.recv(most) or _hang_up()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.may_go_on = False
            raise BadRequestError("this is not a plain HTTP request") from None
        return len(data)

    def _head(self, status: int, headers: str) -> bytes:
        self.is_answered, self.may_go_on = True, self.may_go_on and self.is_whole and self._takes_chunks
        closing = "" if self.may_go_on else "Connection: close\r\n"
        return f"HTTP/1.1 {status:d} {HTTPStatus(status).phrase}\r\n{_HEADERS}{headers}{closing}\r\n".encode()


def hung_up(requests: Iterable[Request]) -> list[Request]:
    """In one call, since waking each request's thread to look would keep a relay with many readers busy."""
    by_number, watch = {request.fileno(): request for request in requests}, select.poll()
    for number in by_number.keys() - {-1}:
        watch.register(number, _HUNG_UP)
    return [by_number[number] for number, _ in watch.poll(0)]


def as_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise BadRequestError("expected a number")
    return int(text)


def _hang_up() -> NoReturn:
    raise ConnectionError("the other side has closed the connection")


def _too_large(limit: int) -> BadRequestError:
    return BadRequestError(f"this request may hold {limit:,} bytes at most", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
