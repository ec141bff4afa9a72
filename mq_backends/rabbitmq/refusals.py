"""What it means when the broker closes a channel or a connection."""

import re
from typing import Any

from pika import spec

from mq_backends.base import BackendError, RefusedError, TopicBusyError

SILENT_LIMIT = "the node may be at its connection limit (connection_max or ranch_connection_max)"
"""At those limits it leaves a new connection unanswered."""

_LIMITS = {
    r"user connection limit \((\d+)\)": "this user is at its connection limit of {} (max-connections)",
    r"node connection limit \((\d+)\)": "the node is at its connection limit of {} (connection_max)",
    r"connection limit \((\d+)\)": "the virtual host is at its connection limit of {} (max-connections)",
    r"channels .* user limit of \((\d+)\)": "this user is at its channel limit of {} (max-channels)",
    r"channels opened on node .* limit of \((\d+)\)": "the node is at its channel limit of {} (channel_max_per_node)",
}


class QueueTypeError(RefusedError):
    """The queue exists, with other arguments."""


class MissingQueueError(BackendError):
    pass


class LimitError(BackendError):
    """The broker has no room for another connection, until one ends."""


def translated(close: Any, exchange: str) -> BackendError:
    text, code = str(close.reply_text), close.reply_code
    if "exclusive use" in text or code == spec.RESOURCE_LOCKED:
        return TopicBusyError(text)
    if "message size" in text:
        return RefusedError(f"{text}; lower max_message_size")
    if "inequivalent arg" in text:
        return QueueTypeError(f"{text}; all parties of a session need the same queue_type")
    if code == spec.ACCESS_REFUSED and isinstance(close, spec.Connection.Close):
        return RefusedError("the login was refused; check the user name and password")
    if exchange and code in (spec.NOT_FOUND, spec.ACCESS_REFUSED) and re.search("queue|exchange", text):
        return RefusedError(f"{text}; with manage_queues off, the broker's operator makes it for each session")
    if code == spec.ACCESS_REFUSED:
        return RefusedError(text)
    if code == spec.NOT_ALLOWED:
        for sign, limit in _LIMITS.items():
            if found := re.search(sign, text):
                return LimitError(f"{limit.format(found[1])}, and each party needs 3 connections")
        if "vhost" in text and "cannot be queried" not in text:
            return RefusedError("the virtual host does not exist, or this user has no access to it")
    return MissingQueueError(text) if code == spec.NOT_FOUND else BackendError(text)
