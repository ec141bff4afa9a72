"""How a party learns that a peer does not list it. The two share no key, so these messages are in the clear.

    "FI" | session | receiver | the sender's `role:id`     An introduction, to a peer that has never answered.
    "FU" | session | receiver | the sender's `role:id`     The sender does not list the receiver.

The first two fields are 8-byte fingerprints. Anyone with access to the broker can forge either message.
"""

from enum import Enum

from federation.errors import ConfigError, CorruptDataError
from federation.party import Party, as_party

_LONGEST_NAME_BYTES = 1000


class Notice(Enum):
    INTRODUCTION = b"FI"
    UNLISTED = b"FU"


class StrangerError(CorruptDataError):
    """A message is from a `peer` that our party file does not list."""


class UnlistedError(ConfigError):
    """The `peer` says that its party file does not list us."""


def is_notice(message: bytes) -> bool:
    return message.startswith((b"FI", b"FU"))


def write_notice(notice: Notice, address: bytes, sender: Party) -> bytes:
    return notice.value + address + str(sender).encode()


def read_notice(message: bytes, address: bytes) -> tuple[Notice, Party]:
    name = message[2 + len(address) :]
    try:
        if message.startswith(address, 2) and len(name) <= _LONGEST_NAME_BYTES:
            return Notice(message[:2]), as_party(name.decode())
    except ValueError:
        pass
    raise CorruptDataError("it is malformed, or meant for another")
