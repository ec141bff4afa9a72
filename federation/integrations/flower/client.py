"""A `ClientApp`'s party. It answers the server's requests, one at a time, until the server closes."""

import logging
import secrets
import time
import traceback
from collections.abc import Iterator

from flwr.app import Message, Metadata
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode

from federation.config import Config
from federation.connection import Federation
from federation.errors import ConfigError, PeerLostError
from federation.integrations.flower import messages, state
from federation.integrations.flower.app import App, Settings, enter, node_id
from federation.integrations.flower.messages import Checkpoint, Reply, Request, Welcome, content_of, records_of
from federation.party import Party
from federation.protocol.views import Presence
from federation.wire.frames import as_reason

log = logging.getLogger(__name__)


def take_part(config: Config, app: App, server: Party, node_config: Settings, *, fresh: bool) -> None:
    client_app, clients = app.load("clientapp", ClientApp), [party for party in config.everyone if party != server]
    node_config = {"partition-id": clients.index(config.party), "num-partitions": len(clients)} | node_config
    with state.join(config, server, fresh=fresh) as fed:
        saved = state.restore(fed, config)
        try:
            _send(fed, saved.replies, server)  # Before we ask what the server still waits for.
            for tag, request in _requests(fed, app, server, saved.pending):
                before = saved.state if saved.run_id == request.run_id else []  # A migrated one may be another run's.
                run_config = app.run_config(request.run_config)
                context = enter(
                    request.run_id, node_id(config.party), dict(node_config), content_of(before), run_config
                )
                message = _as_message(request, tag, context.node_id)
                try:
                    reply = _as_reply(client_app(message, context))
                except Exception as error:
                    traceback.print_exc()  # Its text may hold this site's data, and so stays here.
                    reply = Reply(error=(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, type(error).__name__))
                saved = Checkpoint(
                    request.run_id, records_of(context.state), replies={tag: reply}, pending=saved.pending
                )
                del message, reply
                if saved.state != before:  # After a crash, the state and the reply that it led to must both stand.
                    state.save(fed, saved)
                    _send(fed, saved.replies, server)
                else:  # Answering again would do no harm, so a large reply need not be written twice.
                    _send(fed, saved.replies, server)
                    state.save(fed, saved)
        except PeerLostError:
            if fed._presence([server])[server] is not Presence.CLOSED:
                raise
            log.warning("the run ended before %s had our last reply", server)


def _send(fed: Federation, replies: dict[str, Reply], server: Party) -> None:
    """Empties `replies`, and waits until the server has all that we have sent."""
    for tag in list(replies):
        fed.remote(messages.as_value(replies.pop(tag)), messages.REPLY, tag, server, first_wins=True)
    fed.flush()


def _requests(fed: Federation, app: App, server: Party, pending: dict[str, Request]) -> Iterator[tuple[str, Request]]:
    """Those that the server still waits for. `pending` holds the ones that are fetched and not yet given."""
    join_tags, welcome = [_join(fed, server)], None
    for _, name, tag, value in fed.incoming(server):
        if name == messages.REQUEST:
            pending[tag] = messages.from_value(value, Request)
            if not welcome:  # A server that was killed just after a save has forgotten that we asked.
                join_tags.append(_join(fed, server))
        elif name == messages.WELCOME and (found := messages.from_value(value, Welcome)).join_tag in join_tags:
            join_tags, welcome = [], found
            _check_app(app, welcome.app)
            if lost := [each for each in welcome.delivered if each not in pending]:
                fed.remote(lost, messages.LOST, secrets.token_hex(8), server)
        del value
        while welcome and pending:
            request = pending.pop(oldest := next(iter(pending)))
            if welcome.wants(oldest):
                _check_app(app, request.app)
                expires_at = time.monotonic() + request.ttl
                yield oldest, request
                if time.monotonic() > expires_at:  # Those that came meanwhile may have expired too.
                    join_tags, welcome = [_join(fed, server)], None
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
