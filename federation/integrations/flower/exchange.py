"""A message that the server has pushed, and its reply, with the metadata that Flower's own runtime would give it."""

import logging
import secrets
import time
from dataclasses import dataclass

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.constant import SYSTEM_MESSAGE_TYPE

from federation.party import Party

log = logging.getLogger(__name__)


@dataclass
class Exchange:
    party: Party
    tag: str
    request: Metadata
    """A copy, since the app may change its message and push it again."""
    reply: Message | None = None
    size: int = 0
    """The bytes in a reply that came from the client."""
    is_late: bool = False
    """Whether `send_and_receive` has returned without it. Few apps pull such a reply."""

    @property
    def expires_at(self) -> float:
        return expiry_of(self.request)

    def answer(self, content: RecordDict | Error, size: int, ttl: float | None) -> None:
        """Who it is from, and what it answers, is for us to say and not for the client."""
        self.reply, self.size = _reply(self.request, self.request.dst_node_id, content, ttl), size

    def fail(self, code: int, reason: str) -> None:
        if not self.is_late:
            log.warning("going on without %s: %s", self.party, reason)
        reason, self.size = f"{self.party}: {reason}", 0
        if code == ErrorCode.MESSAGE_UNAVAILABLE:
            self.reply = unavailable(self.request.run_id, self.request.message_id, reason)
        else:
            self.reply = _reply(self.request, SUPERLINK_NODE_ID, Error(code, reason))

    def expire(self, now: float) -> None:
        """A client's reply that was not pulled in time expires too."""
        if self.reply and self.reply.metadata.src_node_id == SUPERLINK_NODE_ID:
            return
        if now >= self.expires_at:
            self.fail(ErrorCode.MESSAGE_UNAVAILABLE, "the message's ttl has passed")
        elif self.reply and now >= expiry_of(self.reply.metadata):
            self.fail(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "the reply's ttl has passed")


def expiry_of(about: Metadata) -> float:
    return about.created_at + about.ttl


def unavailable(run_id: int, message_id: str, reason: str) -> Message:
    """Flower says nothing of a message that it no longer has."""
    nodes = SUPERLINK_NODE_ID, SUPERLINK_NODE_ID
    request = Metadata(run_id, message_id, *nodes, "", "", 0, 0, SYSTEM_MESSAGE_TYPE)
    return _reply(request, SUPERLINK_NODE_ID, Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))


def _reply(request: Metadata, sender: int, content: RecordDict | Error, ttl: float | None = None) -> Message:
    left = max(expiry_of(request) - (now := time.time()), 0)
    addressing = request.run_id, secrets.token_hex(16), sender, SUPERLINK_NODE_ID, request.message_id
    about = Metadata(*addressing, request.group_id, now, left if ttl is None else min(left, ttl), request.message_type)
    message: Message = Message(content, metadata=about)  # type: ignore[call-overload]
    return message
