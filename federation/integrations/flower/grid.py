"""Flower's `Grid`, over a connection. One thread takes in what the clients send, while the app's threads ask."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from federation.connection import Federation
from federation.errors import CorruptDataError, LimitError, PeerAbortedError, PeerLostError
from federation.integrations.flower import messages
from federation.integrations.flower.app import App, Settings, node_id
from federation.integrations.flower.messages import Reply, Request, Welcome
from federation.party import Party
from federation.protocol.views import Presence
from federation.wire.frames import as_reason

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SENDING_THREADS = 8
_LOST_REASON = "it came back without the request"
CLIENTS_FAULT = (PeerLostError, PeerAbortedError, LimitError, CorruptDataError)


@dataclass
class _Asked:
    party: Party
    tag: str
    metadata: Metadata
    expires_at: float
    reply: Message | None = None

    def answer(self, content: RecordDict | Error) -> None:
        """The first answer stands. Who it is from, and what it answers, is for us to say and not for the client."""
        request = Message(metadata=self.metadata, content=RecordDict())  # type: ignore[call-overload]
        self.reply = self.reply or Message(content, reply_to=request)


class FederatedGrid(Grid):
    def __init__(
        self, fed: Federation, app: App, run: Run, run_config: Settings, next_serial: int, save: Callable[[int], None]
    ) -> None:
        """`save` is given the next free serial, before any earlier one is used."""
        self._fed, self._app, self._run, self._run_config, self._save = fed, app, run, run_config, save
        self._clients = {node_id(party): party for party in fed.parties()}
        self._places = {party: place for place, party in enumerate(fed.parties())}
        self._next_serial = next_serial
        self._asked: dict[str, _Asked] = {}
        self._changed = threading.Condition()
        self._fault: Exception | None = None
        self._stopping = threading.Event()
        threading.Thread(target=self._listen, name="fedbus-flower", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def check(self) -> None:
        """Raises if our own side has failed. Flower's older server takes that for a client's failure, and goes on."""
        if self._fault:
            raise self._fault

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        found = self._presence(self._clients.values())
        return [node for node, party in self._clients.items() if found[party] is Presence.ONLINE]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return self._push(messages, math.inf)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """In the party file's order, so that a sum over them comes out the same every time."""
        with self._changed:
            self._give_up_hopeless(asked := {each: self._asked[each] for each in message_ids if each in self._asked})
            done = [self._asked.pop(message_id) for message_id, each in asked.items() if each.reply]
        return [each.reply for each in sorted(done, key=lambda each: self._places[each.party]) if each.reply]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        deadline, judged_at = math.inf if timeout is None else time.monotonic() + timeout, 0.0
        message_ids = self._push(messages, deadline)
        del messages
        with self._changed:
            waiting = {each: self._asked[each] for each in message_ids}
            while waiting and (now := time.monotonic()) < deadline:
                if now - judged_at >= _POLL_SECONDS:
                    self._give_up_hopeless(waiting)
                    judged_at = now
                if waiting := {message_id: each for message_id, each in waiting.items() if not each.reply}:
                    self._changed.wait(min(_POLL_SECONDS, deadline - now))
            replies = self.pull_messages(message_ids)
            for message_id in message_ids:
                if late := self._asked.pop(message_id, None):
                    log.warning("going on without %s, which did not answer in time", late.party)
        return replies

    def _push(self, messages: Iterable[Message], deadline: float) -> list[str]:
        """Those that differ only in their receiver are one value, which is uploaded once.

        A send that still waits for room at the deadline, or once the messages have expired, goes on by itself.
        """
        listed, groups = list(messages), dict[object, list[dict[Party, Message]]]()
        for message in listed:
            about = message.metadata
            if (party := self._clients.get(about.dst_node_id)) is None or about.reply_to_message_id:
                raise ValueError(f"a message is a reply, or is for node {about.dst_node_id}, which is no client")
            alike = groups.setdefault((id(message.content), about.message_type, about.group_id, about.ttl), [{}])
            if party in alike[-1]:
                alike.append({})
            alike[-1][party] = message
        values = [group for alike in groups.values() for group in alike]
        with self._changed:
            tags = self._new_tags(len(values))
            for tag, group in zip(tags, values, strict=True):
                for party, message in group.items():
                    about = message.metadata
                    vars(about)["_message_id"] = message_id = _message_id(party, tag)
                    self._asked[message_id] = _Asked(party, tag, about, time.monotonic() + about.ttl)
        threads = ThreadPoolExecutor(_SENDING_THREADS)  # So that a slow client holds back no other.
        sends = [threads.submit(self._send, tag, group) for tag, group in zip(tags, values, strict=True)]
        try:
            longest_ttl = max((message.metadata.ttl for message in listed), default=0)
            wait(sends, min(deadline - time.monotonic(), longest_ttl, threading.TIMEOUT_MAX))
        finally:
            threads.shutdown(wait=False)
        self.check()
        return [message.metadata.message_id for message in listed]

    def _new_tags(self, count: int) -> list[str]:
        self._next_serial += count
        self._save(self._next_serial)
        return [str(serial) for serial in range(self._next_serial - count, self._next_serial)]

    def _send(self, tag: str, group: dict[Party, Message]) -> None:
        try:
            self._send_request(tag, group)
        except Exception as error:
            self._fault = error

    def _send_request(self, tag: str, group: dict[Party, Message]) -> None:
        message = next(iter(group.values()))
        about, content = message.metadata, messages.records_of(message.content)
        request = Request(
            self._app.name, self._run.run_id, self._run_config, about.message_type, about.group_id, about.ttl, content
        )
        receivers = [party for party, found in self._presence(group).items() if not found.is_away]
        try:
            self._fed.remote(messages.as_value(request), messages.REQUEST, tag, receivers)
        except CLIENTS_FAULT as error:
            if error.peer is None:
                raise
            self._give_up(_message_id(error.peer, tag), ErrorCode.NODE_UNAVAILABLE, str(error))
        for party in group.keys() - receivers:
            self._give_up(_message_id(party, tag), ErrorCode.NODE_UNAVAILABLE, "it is away")

    def _presence(self, parties: Iterable[Party]) -> dict[Party, Presence]:
        self.check()
        return self._fed._presence(list(parties))

    def _give_up_hopeless(self, asked: dict[str, _Asked]) -> None:
        while error := self._fed._take_failure():
            self._give_up(_message_id(error.peer, str(error.tag)), ErrorCode.MESSAGE_UNAVAILABLE, str(error))
        found = self._presence(each.party for each in asked.values())
        for message_id, each in asked.items():
            if found[each.party].is_away:
                self._give_up(message_id, ErrorCode.NODE_UNAVAILABLE, "it has left or gone silent")
            elif time.monotonic() > each.expires_at:
                self._give_up(message_id, ErrorCode.MESSAGE_UNAVAILABLE, "the message's ttl has passed")

    def _give_up(self, message_id: str, code: int, reason: str) -> None:
        with self._changed:
            if (asked := self._asked.get(message_id)) and not asked.reply:
                log.warning("going on without %s: %s", asked.party, reason)
                asked.answer(Error(code, f"{asked.party}: {reason}"))
                self._changed.notify_all()

    def _listen(self) -> None:
        while True:
            try:
                for party, name, tag, value in self._fed.incoming():
                    if name == messages.JOIN:
                        self._welcome(party, tag)
                    elif name == messages.REPLY:
                        self._take_reply(_message_id(party, tag), value)
                    elif name == messages.LOST and isinstance(value, list):
                        for each in value:
                            self._give_up(_message_id(party, each), ErrorCode.MESSAGE_UNAVAILABLE, _LOST_REASON)
                    del value
            except (PeerLostError, PeerAbortedError):
                pass  # Every client is away, and any may come back.
            except Exception as error:
                self._fault = error
                return
            if self._stopping.wait(_POLL_SECONDS):
                return

    def _welcome(self, party: Party, join_tag: str) -> None:
        with self._changed:
            awaited = [each.tag for each in self._asked.values() if each.party == party and not each.reply]
            welcome = Welcome(join_tag, self._app.name, awaited, self._next_serial, self._delivered(party, awaited))
        threading.Thread(target=self._greet, args=(party, welcome), daemon=True).start()

    def _delivered(self, party: Party, tags: list[str]) -> list[str]:
        return [tag for tag in tags if self._fed._is_acknowledged(party, messages.REQUEST, tag)]

    def _greet(self, party: Party, welcome: Welcome) -> None:
        """On a thread of its own, since that client's window may be full."""
        try:
            self._fed.remote(messages.as_value(welcome), messages.WELCOME, secrets.token_hex(8), party)
        except CLIENTS_FAULT as error:
            log.info("could not welcome %s: %s", party, error)
        except Exception as error:
            self._fault = error

    def _take_reply(self, message_id: str, value: Any) -> None:
        try:
            reply = messages.from_value(value, Reply)
            content = messages.content_of(reply.content)
        except CorruptDataError as error:
            return self._give_up(message_id, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, str(error))
        with self._changed:
            if asked := self._asked.get(message_id):
                asked.answer(Error(reply.error[0], as_reason(reply.error[1] or "")) if reply.error else content)
                self._changed.notify_all()


def _message_id(party: Party, tag: str) -> str:
    return f"{tag}@{party}"
