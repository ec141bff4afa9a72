"""A `ClientApp`'s party. It answers the server's requests, one at a time, until the server closes."""

import logging
import traceback

from flwr.app import Message, Metadata
from flwr.clientapp import ClientApp
from flwr.common.constant import MESSAGE_TTL_TOLERANCE, SUPERLINK_NODE_ID, ErrorCode

from federation.connection import Federation
from federation.errors import PeerLostError
from federation.integrations.flower import messages, state
from federation.integrations.flower.app import App, Settings, enter, node_id
from federation.integrations.flower.exchange import expiry_of
from federation.integrations.flower.messages import Checkpoint, Reply, Request, content_of, records_of
from federation.integrations.flower.party_file import PartyFile
from federation.integrations.flower.requests import Requests, has_finished
from federation.party import Party

log = logging.getLogger(__name__)


def take_part(file: PartyFile, app: App, server: Party, node_config: Settings, *, fresh: bool) -> None:
    config = file.config
    client_app, clients = app.load("clientapp", ClientApp), [party for party in config.everyone if party != server]
    node_config = {"partition-id": clients.index(config.party), "num-partitions": len(clients)} | node_config
    with state.join(file, server, fresh=fresh) as fed:
        saved = state.restore(fed, config)
        try:
            _send(fed, saved.replies, server)  # Before we ask what the server still waits for.
            for tag, request in Requests(fed, app, server, saved.pending):
                before = saved.state if saved.run_id == request.run_id else []  # A migrated one may be another run's.
                run_config = app.run_config(request.run_config)
                context = enter(
                    request.run_id, node_id(config.party), dict(node_config), content_of(before), run_config
                )
                message = _as_message(request, tag, config.party)
                try:
                    reply = _as_reply(client_app(message, context), request)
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
            if not has_finished(fed, server):
                raise
            log.warning("the run ended before %s had our last reply", server)


def _send(fed: Federation, replies: dict[str, Reply], server: Party) -> None:
    """Empties `replies`, and waits until the server has all that we have sent."""
    for tag in list(replies):
        fed.remote(messages.as_value(replies.pop(tag)), messages.REPLY, tag, server, first_wins=True)
    fed.flush()


def _as_message(request: Request, tag: str, party: Party) -> Message:
    addressing = request.run_id, messages.message_id(party, tag), SUPERLINK_NODE_ID, node_id(party), ""
    metadata = Metadata(*addressing, request.group_id, request.created_at, request.ttl, request.message_type)
    content, request.content = content_of(request.content), []  # So that an app can free the arrays as it goes.
    message: Message = Message(metadata=metadata, content=content)  # type: ignore[call-overload]
    return message


def _as_reply(message: Message, request: Request) -> Reply:
    is_briefer = expiry_of(message.metadata) < request.created_at + request.ttl - MESSAGE_TTL_TOLERANCE
    ttl = message.metadata.ttl if is_briefer else None
    if message.has_error():
        return Reply(error=(message.error.code, message.error.reason), ttl=ttl)
    return Reply(records_of(message.content), ttl=ttl)
