"""One login to a relay. Each topic that is read has a connection of its own, and all other requests share a pool."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from urllib.parse import urlencode

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from mq_backends.base import Backend, BackendError, Drop, Handler, RefusedError
from mq_backends.https.connection import CONNECT_SECONDS, Address, Connection, as_fault, as_line
from mq_backends.https.downloads import Download
from mq_backends.https.pool import Pool
from mq_backends.https.proofs import Challenge, Claim, Secret, SignedClaim
from mq_backends.https.protocol import HOLD_SECONDS, MAX_MESSAGE_BYTES, MOST_RECEIVERS, UNLISTED
from mq_backends.https.uploads import Uploads
from mq_backends.settings import Settings, Topic

_CLOSE_SECONDS, _REPORT_SECONDS = 2, 0.5
_ANSWER_SECONDS, _LATE_SECONDS = 30, 8
_UNLISTED_REMEDY = "connect again once the relay's operator has added it, or remove it with `fedbus member remove`"


class RelayBackend(Backend):
    asks_keeper = is_fork_safe = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._address = Address(settings)
        self._pool = Pool(self._address)
        self._downloads: dict[Topic, Download] = {}
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._has_left = False
        self._uploads = Uploads(self._pool, self._fail, self._on_unlisted)
        try:
            self._log_in()
            threading.Thread(target=as_fault(self._fail, self._keep_up), name="fedbus-relay", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        """Nothing is read ahead of the handler."""
        number = int.from_bytes(self._ask(f"subscribe?{_query([topic])}")[:8])
        download = Download(Connection(self._address), number, handler, self.keeper, lambda: self._wake_ups.put(None))
        self._downloads[topic] = download
        try:
            download.start(min(HOLD_SECONDS, self.settings.heartbeat) + _LATE_SECONDS, self._fail)
        except BaseException:
            self.release(topic)
            raise

    def release(self, topic: Topic) -> None:
        if download := self._downloads.pop(topic, None):
            try:
                self._report(download.stop(time.monotonic() + _CLOSE_SECONDS))
                self._ask(f"release?reader={download.number}")
            except BackendError as fault:
                self._fail(fault)
            finally:
                download.cut()

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        self._add([topic], message, keep)

    def can_share(self) -> bool:
        return True

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        for start in range(0, len(topics), MOST_RECEIVERS):
            self._add(topics[start : start + MOST_RECEIVERS], message, False)

    def flush(self, timeout: float) -> bool:
        return self._uploads.confirms.wait(timeout, self.check)

    def unconfirmed(self) -> int:
        return len(self._uploads.confirms.open)

    def is_prompt(self) -> bool:
        return self._uploads.has_room()

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        self.flush(_CLOSE_SECONDS)
        last = self._stop_reading()
        self._has_left = True
        self._report(last)
        self._ask(f"remove?{_query(topics)}")

    def close(self) -> None:
        try:
            if self._address.secret and not (self._fault or self._has_left):
                with suppress(BackendError):  # The relay notices by itself, a little later.
                    self._log_out()
        finally:
            self._fail(BackendError("the connection is closed"))
            self._uploads.close()
            self._pool.close()
            for download in list(self._downloads.values()):
                download.cut()
            self._stop_reading()
            self._wake_ups.put(None)

    def diagnose(self, topic: Topic) -> str | None:
        with suppress(BackendError):
            return as_line(self._ask(f"diagnose?{_query([topic])}", seconds=CONNECT_SECONDS)[:200]) or None
        return None

    def _on_unlisted(self, topic: str, was_listed: bool) -> None:
        self.on_dropped(topic, Drop(UNLISTED, None if was_listed else _UNLISTED_REMEDY))

    def _log_in(self) -> None:
        if (identity := self.settings.identity) is None:
            raise RefusedError("a relay knows each party by its key, and we have none")
        own = X25519PrivateKey.generate()
        try:
            challenge = msgspec.msgpack.decode(self._ask("challenge", seconds=CONNECT_SECONDS), type=Challenge)
            exchange_key = own.public_key().public_bytes_raw()
            claim = Claim(challenge, exchange_key, identity.session, identity.party, float(self.settings.heartbeat))
            secret = Secret(claim, own, challenge.exchange_key)
        except (msgspec.DecodeError, ValueError):
            raise BackendError("an answer of the relay was damaged") from None
        self._ask("login", msgspec.msgpack.encode(SignedClaim(claim, dict(identity.sign(claim.form)))))
        self._address.secret = secret

    def _log_out(self) -> None:
        last = self._stop_reading()
        with suppress(BackendError):
            self.flush(_CLOSE_SECONDS)
        self._has_left = True
        self._ask(f"logout?{'&'.join(last)}", seconds=_CLOSE_SECONDS)

    def _stop_reading(self) -> list[str]:
        deadline = time.monotonic() + _CLOSE_SECONDS
        return [each for download in list(self._downloads.values()) for each in download.stop(deadline)]

    def _add(self, topics: Sequence[Topic], message: bytes, keep: bool) -> None:
        if self._fault:
            raise self._fault
        if len(message) > MAX_MESSAGE_BYTES:
            raise RefusedError(f"a relay takes no message of more than {MAX_MESSAGE_BYTES:,} bytes")
        self._uploads.add([topic.name for topic in topics], message, keep, self.check)

    def _keep_up(self) -> None:
        reported_at = time.monotonic()
        while not (self._fault or self._has_left):
            with suppress(Empty):
                self._wake_ups.get(timeout=_REPORT_SECONDS)
            downloads, silence = list(self._downloads.values()), time.monotonic() - reported_at
            news = [each for download in downloads for each in download.news()]
            is_unseen = silence >= _REPORT_SECONDS and not all(download.is_listening for download in downloads)
            if (news or is_unseen or silence >= self.settings.heartbeat / 2) and not self._has_left:
                self._ask(f"report?{'&'.join(news)}", seconds=self.settings.heartbeat + _LATE_SECONDS)
                reported_at = time.monotonic()

    def _report(self, news: Sequence[str]) -> None:
        if news:
            self._ask(f"report?{'&'.join(news)}")

    def _ask(self, target: str, body: bytes = b"", *, seconds: float = _ANSWER_SECONDS) -> bytes:
        self.check()
        return self._pool.ask(target.rstrip("?"), [body], seconds=seconds)


def _query(topics: Sequence[Topic]) -> str:
    return urlencode([("topic", topic.name) for topic in topics])
