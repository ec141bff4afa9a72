"""What a party and a relay exchange. Every request is a POST to one of these, under the relay's URL:

    challenge, login               `proofs` describes them. Each later request carries a proof.
    subscribe?topic                Makes the login that topic's reader, and answers with the reader's number.
    read?reader&received           Answers with messages, each after its size, for as long as the relay sees fit.
    report?NUMBER=TAKEN&streams    Lets the relay forget what each reader has taken. It is also the heartbeat.
    publish?offset                 A piece of the login's stream of messages. It is answered with a `Confirm`.
    logout?NUMBER=TAKEN            A last report.
    release?reader, remove?topic, diagnose?topic

Proxies hold a request back until they have all of it, and limit its size. So messages go up as one stream of bytes,
cut into pieces of which several are under way. Some proxies hold answers back too. The first answer to `read` therefore
starts with `TRIAL`. Unless the party reports in time that this has streamed, each answer ends as soon as it can.
"""

import struct
from http import HTTPStatus

import msgspec

from mq_backends.base import BackendError, RefusedError, TopicBusyError

VERSION = 1
VERSION_HEADER = "Fedbus-Relay"
"""On each answer, which tells it from one that a proxy made up."""
PROOF_HEADER = "Fedbus-Proof"

MAX_REQUEST_BYTES = 1_000_000
"""A stock nginx takes 1 MiB."""
MAX_MESSAGE_BYTES = 4 << 20
MOST_PIECES = 32
"""That may be unconfirmed."""
MOST_RECEIVERS = 1000
"""Of one message in the stream."""
WINDOW = 256
"""The messages that a reader may have been sent, and not have reported."""
HOLD_SECONDS = 20
"""The longest that an answer stays open. Proxies give a silent one up after 30 s or more."""

UPLOAD_HEAD = struct.Struct(">?II")
"""Whether to keep it, and the sizes of what follows: the topics' names with spaces between them, and the message."""
DOWNLOAD_HEAD = struct.Struct(">I")
TRIAL = b"\xff" * DOWNLOAD_HEAD.size

UNLISTED = "the relay's file does not list it"
"""An answer to `diagnose`."""

STATUSES: dict[type[BackendError], int] = {
    RefusedError: HTTPStatus.FORBIDDEN,
    TopicBusyError: HTTPStatus.CONFLICT,
    BackendError: HTTPStatus.SERVICE_UNAVAILABLE,
}
"""The answer's text gives the reason."""


class Confirm(msgspec.Struct):
    offset: int
    """The messages that end at or before it are stored."""
    pieces: int
    """How many may be unconfirmed from now on. A crowded relay allows fewer, since each takes a connection."""
    unlisted: dict[str, bool] = {}
    """Topics whose kept messages were dropped since their party is not listed, each with whether it ever was."""
