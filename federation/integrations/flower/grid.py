"""Flower's `Grid`, over a connection. One thread takes in what the clients send, while the app's threads ask."""

import logging
import math
import secrets
import threading
import time
from bisect import bisect
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import copy, deepcopy
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.constant import NodeStatus
from flwr.supercore.run import Run

from federation.connection import Federation
from federation.errors import ConfigError, CorruptDataError, LimitError, PeerAbortedError, PeerLostError
from federation.integrations.flower import messages
from federation.integrations.flower.app import App, Settings, node_id
from federation.integrations.flower.exchange import Exchange, expiry_of, unavailable
from federation.integrations.flower.messages import Reply, Request, Welcome, message_id, records_of, serial_of
from federation.party import Party
from federation.protocol.views import Presence
from federation.wire.frames import as_reason

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SENDING_THREADS = 8
_LATE_BYTES = 1 << 30
"""Of replies that missed their timeout. A slow client would otherwise leave a model in memory in every round."""
_LOST_REASON = "it came back without the request"
_UNKNOWN_REASON = "the message was never sent, its ttl has passed, or its reply was pulled before"
CLIENTS_FAULT = (PeerLostError, PeerAbortedError, LimitError, CorruptDataError)
_Pulled = tuple[Party | None, Message]


class FederatedGrid(Grid):
    def __init__(
        self, fed: Federation, app: App, run: Run, run_config: Settings, next_serial: int, save: Callable[[int], None]
    ) -> None:
        """`save` is given the next free serial, before any earlier one is used."""
        self._fed, self._app, self._run, self._run_config, self._save = fed, app, run, run_config, save
        self._next_serial, self._judged_at = next_serial, -math.inf
        self._exchanges: dict[str, Exchange] = {}
        """By message id, oldest first, until the reply is pulled."""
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
        return deepcopy(self._run)

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        found = self._presence(self._fed.parties())
        return [node_id(party) for party in found if found[party] is Presence.ONLINE]

    def get_nodes(self) -> list[NodeInfo]:
        return [NodeInfo(node_id=node, status=NodeStatus.ONLINE) for node in self.get_node_ids()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """A send that still waits for room once the messages have expired goes on by itself."""
        message_ids, sends = self._push(listed := list(messages))
        expires_at = max((expiry_of(message.metadata) for message in listed), default=0)
        wait(sends, min(expires_at - time.time(), threading.TIMEOUT_MAX))
        self.check()
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._changed:
            return self._in_order(self._pull(dict.fromkeys(message_ids)))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        waiting = dict.fromkeys(message_ids := self._push(list(messages))[0])
        del messages
        with self._changed:
            pulled = self._pull(waiting)
            while waiting and (left := deadline - time.monotonic()) > 0:
                self._changed.wait(min(_POLL_SECONDS, left))
                pulled |= self._pull(waiting)
            for late in map(self._exchanges.__getitem__, waiting):
                log.warning("going on without %s, which did not answer in time", late.party)
                late.is_late = True
        return self._in_order({each: pulled[each] for each in message_ids if each in pulled})

    def _pull(self, message_ids: dict[str, None]) -> dict[str, _Pulled]:
        """Takes the ids that have a reply out of `message_ids`."""
        self._give_up_hopeless()
        pulled, now = dict[str, _Pulled](), time.time()
        for each in list(message_ids):
            if exchange := self._exchanges.get(each):
                exchange.expire(now)
                if not exchange.reply:
                    continue
                pulled[each] = self._exchanges.pop(each).party, exchange.reply
            else:
                pulled[each] = None, unavailable(self._run.run_id, each, _UNKNOWN_REASON)
            del message_ids[each]
        return pulled

    def _in_order(self, pulled: dict[str, _Pulled]) -> list[Message]:
        """That of the party file, so that a sum over them comes out the same every time."""
        places = {party: place for place, party in enumerate([*self._fed.parties(), None])}
        return [reply for _, reply in sorted(pulled.values(), key=lambda each: places.get(each[0], math.inf))]

    def _push(self, listed: list[Message]) -> tuple[list[str], list[Future[None]]]:
        """Those that differ only in their receiver are one value, uploaded once, as far as each one's order allows."""
        for message in listed:
            self._check_message(message)
        clients = {node_id(party): party for party in self._fed.parties()}
        values, alike = dict[int, tuple[Request, list[Party]]](), dict[object, list[int]]()
        exchanges, message_ids = list[Exchange](), []
        with self._changed:
            last_tags = self._on_their_way({clients.get(message.metadata.dst_node_id) for message in listed})
            for message in listed:
                about = message.metadata
                if (party := clients.get(about.dst_node_id)) is None:
                    log.warning("not sending a message to node %d, which is no client", about.dst_node_id)
                    message_ids.append("")  # As in Flower, where pulling it gives an error reply.
                    continue
                after = last_tags.get(party, "")
                serials = alike.setdefault((id(message.content), about.message_type, about.group_id, about.ttl), [])
                if (place := bisect(serials, serial_of(after))) == len(serials):
                    serials.append(self._next_serial + len(values))
                    values[serials[place]] = self._request_for(message), []
                tag, (request, receivers) = str(serials[place]), values[serials[place]]
                if after:
                    request.after[about.dst_node_id] = after
                last_tags[party], request.created_at = tag, max(request.created_at, about.created_at)
                vars(about)["_message_id"] = message_id(party, tag)
                receivers.append(party)
                message_ids.append(about.message_id)
                exchanges.append(Exchange(party, tag, copy(about)))
            self._next_serial += len(values)
            self._save(self._next_serial)
            self._exchanges |= {each.request.message_id: each for each in exchanges}
        threads = ThreadPoolExecutor(_SENDING_THREADS)  # So that a slow client holds back no other.
        try:
            return message_ids, [threads.submit(self._send, str(serial), *value) for serial, value in values.items()]
        finally:
            threads.shutdown(wait=False)

    def _check_message(self, message: Message) -> None:
        about = message.metadata
        if about.reply_to_message_id or (about.run_id, about.src_node_id) != (self._run.run_id, SUPERLINK_NODE_ID):
            raise ValueError("a message to push is a reply, or was not made by the server of this run")
        if not (about.ttl > 0 and expiry_of(about) > time.time()):
            raise ValueError("a message to push has expired, since its ttl counts from when it was made")

    def _on_their_way(self, parties: set[Party | None]) -> dict[Party, str]:
        """The tag of each one's last request that a new one could overtake."""
        tags = dict[Party, str]()
        for each in reversed(self._exchanges.values()):
            if each.party in parties and not (each.reply or each.party in tags or self._is_delivered(each)):
                tags[each.party] = each.tag
        return tags

    def _is_delivered(self, exchange: Exchange) -> bool:
        return self._fed._is_acknowledged(exchange.party, messages.REQUEST, exchange.tag)

    def _request_for(self, message: Message) -> Request:
        about, run = message.metadata, (self._app.name, self._run.run_id, self._run_config)
        return Request(*run, about.message_type, about.group_id, about.ttl, records_of(message.content))

    def _send(self, tag: str, request: Request, parties: list[Party]) -> None:
        try:
            self._send_request(tag, request, parties)
        except Exception as error:
            self._fault = error

    def _send_request(self, tag: str, request: Request, parties: list[Party]) -> None:
        receivers = [party for party, found in self._presence(parties).items() if not found.is_away]
        for party in set(parties).difference(receivers):
            self._give_up(message_id(party, tag), ErrorCode.NODE_UNAVAILABLE, "it is away")
        try:
            self._fed.remote(messages.as_value(request), messages.REQUEST, tag, receivers)
        except CLIENTS_FAULT as error:
            if error.peer is None:
                raise
            self._give_up(message_id(error.peer, tag), ErrorCode.NODE_UNAVAILABLE, str(error))
        except ConfigError as error:
            if not self._has_left(error.peer):
                raise
            self._send_request(tag, request, receivers)

    def _has_left(self, party: Party | None) -> bool:
        """The party file may lose a client at any moment, and `remote` then refuses it."""
        return party is not None and self._fed._presence([party])[party].is_away

    def _presence(self, parties: Iterable[Party]) -> dict[Party, Presence]:
        self.check()
        return self._fed._presence(list(parties))

    def _give_up_hopeless(self) -> None:
        """Also those that nobody pulls, so that a client that comes back does not train for them."""
        self.check()
        if time.monotonic() - self._judged_at < _POLL_SECONDS:
            return
        self._judged_at, now = time.monotonic(), time.time()
        while error := self._fed._take_failure():
            self._give_up(message_id(error.peer, str(error.tag)), ErrorCode.MESSAGE_UNAVAILABLE, str(error))
        found = self._presence({each.party for each in self._exchanges.values() if not each.reply})
        for key, each in list(self._exchanges.items()):
            if each.is_late and now >= each.expires_at:
                del self._exchanges[key]
            elif not each.reply and found[each.party].is_away:
                self._give_up(key, ErrorCode.NODE_UNAVAILABLE, "it has left or gone silent")
            else:
                each.expire(now)

    def _give_up(self, key: str, code: int, reason: str) -> None:
        with self._changed:
            if (exchange := self._exchanges.get(key)) and not exchange.reply:
                exchange.fail(code, reason)
                self._changed.notify_all()

    def _listen(self) -> None:
        while True:
            try:
                for party, name, tag, value in self._fed.incoming():
                    if name == messages.JOIN:
                        self._welcome(party, tag)
                    elif name == messages.REPLY:
                        self._take_reply(message_id(party, tag), value)
                    elif name == messages.LOST and isinstance(value, list):
                        for each in value:
                            self._give_up(message_id(party, each), ErrorCode.MESSAGE_UNAVAILABLE, _LOST_REASON)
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
            now, unanswered = time.time(), (each for each in self._exchanges.values() if not each.reply)
            awaited = [each for each in unanswered if each.party == party and now < each.expires_at]
            tags, delivered = [each.tag for each in awaited], [each.tag for each in awaited if self._is_delivered(each)]
            welcome = Welcome(join_tag, self._app.name, tags, self._next_serial, delivered, now)
        threading.Thread(target=self._greet, args=(party, welcome), daemon=True).start()

    def _greet(self, party: Party, welcome: Welcome) -> None:
        """On a thread of its own, since that client's window may be full."""
        try:
            self._fed.remote(messages.as_value(welcome), messages.WELCOME, secrets.token_hex(8), party)
        except CLIENTS_FAULT as error:
            log.info("could not welcome %s: %s", party, error)
        except Exception as error:
            if not (isinstance(error, ConfigError) and self._has_left(party)):
                self._fault = error

    def _take_reply(self, key: str, value: Any) -> None:
        try:
            reply = messages.from_value(value, Reply)
            content = messages.content_of(reply.content)
        except CorruptDataError as error:
            return self._give_up(key, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, str(error))
        with self._changed:
            if (exchange := self._exchanges.get(key)) and not exchange.reply:  # The first answer stands.
                failure = Error(reply.error[0], as_reason(reply.error[1] or "")) if reply.error else None
                exchange.answer(failure or content, messages.size_of(reply.content), reply.ttl)
                if exchange.is_late:
                    self._make_room_for(exchange)
                self._changed.notify_all()

    def _make_room_for(self, newest: Exchange) -> None:
        total = newest.size
        for each in reversed(self._exchanges.values()):
            if each.is_late and each.size and each is not newest and (total := total + each.size) > _LATE_BYTES:
                each.fail(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "its late reply has made room for newer ones")
