"""One AMQP 0-9-1 connection, which has no thread: whoever needs it sends and reads.

pika's own connections pass each message through three threads and copy it four times. That alone takes as long as
FATE's whole round trip of a small value, so messages are framed here.
"""

import re
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from typing import Any

from pika import frame, spec
from pika.exceptions import AMQPError

from mq_backends.base import PROMPT_BYTES, BackendError, RefusedError
from mq_backends.confirms import Confirms
from mq_backends.rabbitmq.refusals import SILENT_LIMIT, translated
from mq_backends.rabbitmq.sockets import CONNECT_SECONDS, Socket, parameters_of
from mq_backends.settings import Settings

OLDEST_VERSION = 3, 8
CLOSE_SECONDS = 2

_CHANNEL, _SIDE_CHANNEL = 1, 2
_HEAD, _END = struct.Struct(">BHI"), bytes([spec.FRAME_END])
_CONTENT = struct.Struct(">HHQ")
_DELIVER, _ACK = spec.Basic.Deliver.INDEX.to_bytes(4), spec.Basic.Ack.INDEX.to_bytes(4)
_MOST_PARTS, _QUEUE_NAME_BYTES = 1024, 260
_BUFFER_BYTES = 4 * spec.FRAME_MAX_SIZE
_PROPERTIES = {
    keep: b"".join(spec.BasicProperties(delivery_mode=2 if keep else None).encode()) for keep in (False, True)
}
_CAPABILITIES = "authentication_failure_close basic.nack connection.blocked consumer_cancel_notify publisher_confirms"
_CALL_SECONDS, _STEP_SECONDS, _LATE_HEARTBEAT_SECONDS = 10, 0.1, 5


class Connection:
    def __init__(self, settings: Settings, fail: Callable[[BackendError], None]) -> None:
        """`fail` hears of its first fault, whichever thread meets it."""
        parameters = parameters_of(settings)
        self._socket, self._fail, self._exchange = Socket(settings, parameters), fail, settings.exchange
        self.fault: BackendError | None = None
        self.alarm: str | None = None
        self.confirms = Confirms()
        self.deliveries: deque[tuple[int, bytes]] = deque()
        """Each with its tag."""
        self.unsent: list[bytes | memoryview] = []
        self._sending, self._reading, self._calling_aside = threading.Lock(), threading.Lock(), threading.Lock()
        self._buffer, self._start, self._stop = memoryview(bytearray(_BUFFER_BYTES)), 0, 0
        self._replies: deque[Any] = deque()
        self._tag = self._missing = 0
        self._body, self._last_body = BytesIO(), BytesIO()
        """They take turns, which spares clearing new ones. One copies itself if its message is still in use."""
        self._heartbeat = max(1, round(settings.heartbeat))
        self._sent_at = self._heard_at = self._read_at = time.monotonic()
        self._is_closing = False
        try:
            self._log_in(parameters)
        except BaseException:
            self._socket.close()
            raise

    def tell(self, method: Any, channel: int = _CHANNEL) -> None:
        self._send([frame.Method(channel, method).marshal()])

    def call(self, method: Any, channel: int = _CHANNEL, seconds: float = _CALL_SECONDS) -> Any:
        """For one thread at a time."""
        self.tell(method, channel)
        return self._reply(seconds)

    def call_aside(self, method: Any) -> Any:
        """On a channel of its own, since the broker refuses a call by closing its channel."""
        with self._calling_aside:
            self.call(spec.Channel.Open(), _SIDE_CHANNEL)
            if isinstance(reply := self.call(method, _SIDE_CHANNEL), spec.Channel.Close):
                self.tell(spec.Channel.CloseOk(), _SIDE_CHANNEL)
                raise translated(reply, self._exchange)
            self.call(spec.Channel.Close(200, "", 0, 0), _SIDE_CHANNEL)
            return reply

    def publish(self, queue: str, message: bytes, *, keep: bool, copies: Sequence[str] = ()) -> None:
        properties, view, step = _PROPERTIES[keep], memoryview(message), self._body_bytes
        if copies:  # The broker routes it to these queues too, and takes the header off.
            properties = b"".join(spec.BasicProperties(headers={"BCC": list(copies)}).encode())
        content = _CONTENT.pack(spec.Basic.INDEX, 0, len(message)) + properties
        parts: list[bytes | memoryview] = [
            _publish_frame(self._exchange, queue, keep),
            _HEAD.pack(spec.FRAME_HEADER, _CHANNEL, len(content)),
            content,
            _END,
        ]
        for start in range(0, len(message), step):
            part = view[start : start + step]
            parts += _HEAD.pack(spec.FRAME_BODY, _CHANNEL, len(part)), part, _END
        self.confirms.issue()
        is_large = len(message) > PROMPT_BYTES
        may_gather = is_large and self._socket.can_gather and len(parts) <= _MOST_PARTS
        self._send(parts if may_gather else [b"".join(parts)], is_finished=is_large)

    def read(self, seconds: float, unless: object = None) -> bool:
        """Take in what comes within that time, or has come. False if nothing did, or another thread is reading."""
        if not self._reading.acquire(timeout=seconds):
            return False
        try:
            if self.fault:
                raise self.fault
            if unless:  # The thread that was reading has brought it.
                return True
            if self._start == self._stop:
                self._start = self._stop = 0
            elif self._start + spec.FRAME_MAX_SIZE > _BUFFER_BYTES:
                rest = self._buffer[self._start : self._stop]
                self._buffer[: len(rest)], self._start, self._stop = rest, 0, len(rest)
            size = self._socket.receive_into(self._buffer[self._stop :], seconds)
            self._read_at = time.monotonic()
            if size:
                self._stop, self._heard_at = self._stop + size, self._read_at
                self._take_frames()
            elif self._read_at - self._heard_at > self._heartbeat + _LATE_HEARTBEAT_SECONDS:
                raise BackendError("its heartbeats stopped")
            return size > 0
        except BaseException as error:
            raise self._failed(error) from None
        finally:
            self._reading.release()

    def push(self, seconds: float) -> None:
        """Go on with what a prompt publish left unsent."""
        if self.unsent and self._sending.acquire(timeout=seconds):
            try:
                if self.unsent:
                    self._push(seconds)
            except BaseException as error:
                raise self._failed(error) from None
            finally:
                self._sending.release()

    def keep_alive(self, unread_seconds: float) -> None:
        """Call it several times in each heartbeat. It reads what nobody else has for that long."""
        if self.fault:
            raise self.fault
        if time.monotonic() - self._read_at >= unread_seconds:
            while self.read(0):
                pass
        now = time.monotonic()
        if now - self._sent_at > self._heartbeat / 4 and not self.unsent and not self._sending.locked():
            self._send([frame.Heartbeat().marshal()])

    def begin_closing(self) -> None:
        self._is_closing = True
        if not (self.fault or self.unsent or self._sending.locked()):
            with suppress(BackendError):
                self.tell(spec.Connection.Close(200, "", 0, 0), 0)
        else:
            self._failed(BackendError("the connection is closed"))

    def close(self, deadline: float) -> None:
        """Once the broker has answered, it has taken our acknowledgements and let go of our consumer."""
        with suppress(BackendError):
            while not self.fault and time.monotonic() < deadline:
                self.read(0.01)
        self._failed(BackendError("the connection is closed"))

    def _log_in(self, parameters: Any) -> None:
        self._send([frame.ProtocolHeader().marshal()])
        start = self._reply(CONNECT_SECONDS, hint=f"; {SILENT_LIMIT}")
        self.version = _checked_version(start.server_properties)
        mechanism, response = parameters.credentials.response_for(start)
        if not mechanism:
            raise RefusedError("the broker takes no login by user name and password")
        capabilities = dict.fromkeys(_CAPABILITIES.split(), True)
        properties = {"product": "fedbus", "capabilities": capabilities, **(parameters.client_properties or {})}
        tune = self.call(spec.Connection.StartOk(properties, mechanism, response, parameters.locale), 0)
        frame_max = min(tune.frame_max or parameters.frame_max, parameters.frame_max)
        self._body_bytes = frame_max - _HEAD.size - len(_END)
        self.most_copies = self._body_bytes // _QUEUE_NAME_BYTES
        """How many queues one publish can name, since its headers must fit a frame."""
        self.tell(spec.Connection.TuneOk(_SIDE_CHANNEL, frame_max, self._heartbeat), 0)
        self.call(spec.Connection.Open(parameters.virtual_host), 0)
        self.call(spec.Channel.Open())

    def _reply(self, seconds: float, hint: str = "") -> Any:
        deadline = time.monotonic() + seconds
        while not self._replies:
            if time.monotonic() > deadline:
                raise self._failed(BackendError(f"the broker did not answer in {seconds} s{hint}"))
            self.push(0)
            self.read(_STEP_SECONDS, unless=self._replies)
        return self._replies.popleft()

    def _send(self, parts: list[bytes | memoryview], *, is_finished: bool = False) -> None:
        with self._sending:
            try:
                while self.unsent:
                    self._push(_STEP_SECONDS)
                self.unsent = parts
                self._push(0)
                while self.unsent and is_finished:
                    self._push(_STEP_SECONDS)
            except BaseException as error:
                raise self._failed(error) from None

    def _push(self, seconds: float) -> None:
        if self.fault:
            raise self.fault
        try:
            size = self._socket.send(self.unsent, seconds)
        except BackendError:
            with suppress(BackendError):  # The broker may have said why.
                while self.read(0):
                    pass
            raise
        if size:
            self._sent_at = time.monotonic()
        while size and size >= len(self.unsent[0]):
            size -= len(self.unsent.pop(0))
        if size:
            self.unsent[0] = memoryview(self.unsent[0])[size:]

    def _take_frames(self) -> None:
        buffer = self._buffer
        while self._stop - self._start >= _HEAD.size:
            kind, channel, size = _HEAD.unpack_from(buffer, self._start)
            start = self._start + _HEAD.size
            if size + _HEAD.size >= spec.FRAME_MAX_SIZE or (
                start + size < self._stop and buffer[start + size] != _END[0]
            ):
                raise BackendError("it does not answer as a RabbitMQ broker; check the port and the scheme")
            if start + size >= self._stop:
                return
            payload, whole, self._start = buffer[start : start + size], self._start, start + size + 1
            if kind == spec.FRAME_BODY:
                self._take_body(payload)
            elif kind == spec.FRAME_HEADER:
                self._missing = _CONTENT.unpack_from(payload)[2]
                if not self._missing:
                    self._take_body(payload[:0])
            elif payload[:4] == _DELIVER:
                self._tag = int.from_bytes(payload[5 + payload[4] :][:8])  # After the consumer's tag.
            elif payload[:4] == _ACK:
                self.confirms.settle(int.from_bytes(payload[4:12]), and_earlier=bool(payload[12] & 1))
            elif kind == spec.FRAME_METHOD:
                decoded: Any = frame.decode_frame(bytes(buffer[whole : self._start]))[1]
                (self._replies.append if channel == _SIDE_CHANNEL else self._take_method)(decoded.method)

    def _take_body(self, part: memoryview) -> None:
        self._missing -= len(part)
        if self._missing <= 0 and not self._body.tell():
            return self.deliveries.append((self._tag, bytes(part)))
        self._body.write(part)
        if self._missing <= 0:
            self._body.truncate()
            self._body.seek(0)
            self.deliveries.append((self._tag, self._body.getvalue()))
            self._body, self._last_body = self._last_body, self._body

    def _take_method(self, method: Any) -> None:
        match method:
            case spec.Basic.Nack():
                raise BackendError("the broker could not store a message")
            case spec.Basic.Return():  # The broker goes on to confirm it, so the confirm alone proves nothing.
                raise BackendError(f"{method.routing_key!s} was deleted")
            case spec.Basic.Cancel():
                raise BackendError("a queue that we read was deleted")
            case spec.Connection.Blocked():
                self.alarm = f"the broker blocks publishers: {method.reason!s}"
            case spec.Connection.Unblocked():
                self.alarm = None
            case spec.Connection.Close() | spec.Channel.Close():
                raise translated(method, self._exchange)
            case spec.Connection.CloseOk():
                raise BackendError("the connection is closed")
            case _:
                self._replies.append(method)

    def _failed(self, error: BaseException) -> BaseException:
        """Returns what to raise. After an interruption, too, half a frame may be on the line."""
        if self.fault is None:
            self.fault = error if isinstance(error, BackendError) else BackendError(type(error).__name__)
            self._socket.close()
            if not self._is_closing:
                self._fail(self.fault)
        return self.fault if isinstance(error, BackendError | AMQPError | struct.error | KeyError) else error


@lru_cache(4096)
def _publish_frame(exchange: str, queue: str, is_mandatory: bool) -> bytes:
    return frame.Method(
        _CHANNEL, spec.Basic.Publish(exchange=exchange, routing_key=queue, mandatory=is_mandatory)
    ).marshal()


def close_all(connections: Sequence[Connection]) -> None:
    deadline = time.monotonic() + CLOSE_SECONDS
    for connection in connections:
        connection.begin_closing()
    for connection in connections:
        connection.close(deadline)


def _checked_version(server: dict[str, Any]) -> tuple[int, ...]:
    """Empty if the broker does not say."""
    found = re.match(r"(\d+)\.(\d+)", str(server.get("version")))
    if server.get("product") != "RabbitMQ" or not found:
        return ()
    if (version := tuple(map(int, found.groups()))) < OLDEST_VERSION:
        raise RefusedError(
            f"it runs RabbitMQ {found[0]}, and fedbus needs {'.'.join(map(str, OLDEST_VERSION))} or later"
        )
    return version
