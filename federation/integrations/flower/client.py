"""A `ClientApp`'s party. It answers the server's requests, one at a time, until the server closes."""

import logging
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress

from flwr.app import Message, Metadata
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode

from federation.config import Config
from federation.connection import Federation
from federation.errors import ConfigError, PeerLostError
from federation.integrations.flower import messages
from federation.integrations.flower.app import App, Settings, enter, node_id
from federation.integrations.flower.messages import Reply, Request, Welcome, content_of, records_of
from federation.integrations.flower.state import Saved, StateFile
from federation.party import Party
from federation.protocol.views import Presence
from federation.wire.frames import as_reason

log = logging.getLogger(__name__)


def take_part(config: Config, app: App, server: Party, node_config: Settings) -> None:
    client_app, clients = app.load("clientapp", ClientApp), [party for party in config.everyone if party != server]
    node_config = {"partition-id": clients.index(config.party), "num-partitions": len(clients)} | node_config
    with Federation(config) as fed:
        saved = (file := StateFile(config)).read()

        def is_answered(tag: str) -> bool:
            return tag in saved.answered

        try:
            for tag, request in _requests(fed, app, server, is_answered):
                state = content_of(saved.state if saved.run_id == request.run_id else [])
                run_config = app.run_config(request.run_config)
                context = enter(request.run_id, node_id(config.party), dict(node_config), state, run_config)
                message = _as_message(request, tag, context.node_id)
                try:
                    reply = _as_reply(client_app(message, context))
                except Exception as error:
                    traceback.print_exc()  # Its text may hold this site's data, and so stays here.
                    reply = Reply(error=(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, type(error).__name__))
                answered = [*saved.answered[-config.staging.keep_tags - 16 :], tag]
                saved = Saved(run_id=request.run_id, state=records_of(context.state), answered=answered)
                with file.writing(saved):  # After a crash in here, the request is answered anew from the old state.
                    fed.remote(messages.as_value(reply), messages.REPLY, tag, server)
                del message, reply
                fed.flush()
        except PeerLostError:
            if fed._presence([server])[server] is not Presence.CLOSED:
                raise
            log.warning("the run ended before %s had our last reply", server)
        with suppress(PeerLostError):
            fed.close()


def _requests(
    fed: Federation, app: App, server: Party, is_answered: Callable[[str], bool]
) -> Iterator[tuple[str, Request]]:
    """Those that the server still waits for."""
    join_tag, welcome, pending = _join(fed, server), None, dict[str, Request]()
    for _, name, tag, value in fed.incoming(server):
        if name == messages.REQUEST:
            pending[tag] = messages.from_value(value, Request)
        elif name == messages.WELCOME and (found := messages.from_value(value, Welcome)).join_tag == join_tag:
            _check_app(app, (welcome := found).app)
            if lost := [each for each in welcome.delivered if each not in pending and not is_answered(each)]:
                fed.remote(lost, messages.LOST, secrets.token_hex(8), server)
        del value
        while welcome and pending:
            if welcome.wants(oldest := next(iter(pending))) and not is_answered(oldest):
                _check_app(app, pending[oldest].app)
                expires_at = time.monotonic() + pending[oldest].ttl
                yield oldest, pending[oldest]
                if time.monotonic() > expires_at:  # Those that came meanwhile may have expired too.
                    join_tag, welcome = _join(fed, server), None
            del pending[oldest]
    if welcome is None:
        log.warning("%s ended its run without us", server)


def _join(fed: Federation, server: Party) -> str:
    fed.remote(None, messages.JOIN, tag := secrets.token_hex(8), server)
    return tag


def _check_app(app: App, theirs: str) -> None:
    if theirs != app.name:
        raise ConfigError(f"the server runs the app {as_reason(theirs)}, but this site was given {app.name}")


def _as_message(request: Request, tag: str, node: int) -> Message:
    addressing = request.run_id, tag, SUPERLINK_NODE_ID, node, ""
    metadata = Metadata(*addressing, request.group_id, time.time(), request.ttl, request.message_type)
    content, request.content = content_of(request.content), []  # So that an app can free the arrays as it goes.
    message: Message = Message(metadata=metadata, content=content)  # type: ignore[call-overload]
    return message


def _as_reply(message: Message) -> Reply:
    if message.has_error():
        return Reply(error=(message.error.code, message.error.reason))
    return Reply(records_of(message.content))
