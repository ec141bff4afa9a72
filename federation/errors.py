"""What can go wrong.

FederationError
├── ConfigError              the party file, or an argument that contradicts it
├── BrokerError              our own broker is unreachable or refuses us
├── TransferTimeoutError     the caller's timeout passed
├── PeerLostError            a peer never came, or went silent
├── PeerAbortedError         a peer gave up the job, or one transfer
├── DuplicateTransferError   a name and tag were used twice
├── UnsafePayloadError       a value holds a class that is not allowed
├── PolicyError              `egress` forbids this send
├── CorruptDataError         data is damaged, or in a format we do not know
├── LimitError               something is larger than a stated limit
└── EncodingError            a value cannot be pickled
"""

import errno
import os
from typing import Any, Self

from federation.captions import caption

RERUN_ADVICE = "use a new session name or tag, or connect with resume=True to go on from a checkpoint"
FRESH_ADVICE = "to start over, start the leader with FEDBUS_FRESH=1, or with join(fresh=True)"
KEYS_ADVICE = (
    "make a key for each party with `fedbus keygen FILE`, and give its private_key and everyone's public_key; "
    "or, if you trust the broker and the network, set `unsealed: true`"
)


class FederationError(Exception):
    """`peer` (a `Party`), `name` and `tag` say which transfer failed, and are None where there is none."""

    _may_pass = False
    """Whether our own machine is at fault, and may recover. No value is given up for that."""

    def __init__(self, message: str, peer: Any = None, name: str | None = None, tag: str | None = None) -> None:
        super().__init__(message)
        self.peer, self.name, self.tag = peer, name, tag

    def __str__(self) -> str:
        facts = [f"peer {self.peer}"] if self.peer else []
        if self.name is not None:
            name, tag, step = caption(self.name, self.tag)
            facts += filter(None, [f"name {name!r:.300}, tag {tag!r:.300}", step])
        return f"{self.args[0]} [{', '.join(facts)}]" if facts else str(self.args[0])

    def _about(self, peer: Any, name: str | None, tag: str | None) -> Self:
        """Name the transfer, in an error raised by code that did not know it."""
        self.peer, self.name, self.tag = peer, name, tag
        return self


class ConfigError(FederationError, ValueError):
    pass


class BrokerError(FederationError):
    pass


class TransferTimeoutError(FederationError, TimeoutError):
    pass


class PeerLostError(FederationError):
    pass


class PeerAbortedError(FederationError):
    pass


class DuplicateTransferError(FederationError):
    pass


class UnsafePayloadError(FederationError):
    _refused: str | None = None
    """The name, if a setting would let it in."""


class PolicyError(FederationError):
    pass


class CorruptDataError(FederationError):
    pass


class LimitError(FederationError):
    pass


class EncodingError(FederationError, TypeError):
    pass


def is_success(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def advice_to_start_over(run: str) -> str:
    return FRESH_ADVICE if run else "to start over, use a new session name, or use join() in place of connect()"


def advice_on_repeats(run: str) -> str:
    remedy = "Save a value before you send it, or give first_wins=True if you make no further use of it"
    return f"{remedy}; {advice_to_start_over(run)}"


def raise_if_shortage(error: BaseException) -> None:
    """For an error in decoding: a lack of memory or descriptors says nothing about the value."""
    for code in errno.ENOMEM, errno.EMFILE, errno.ENFILE:
        reason = os.strerror(code)
        # A library that is imported on first use says only in words why it could not be loaded.
        is_import = isinstance(error, ImportError) and reason in str(error)
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == code) or is_import:
            shortage = LimitError(f"cannot decode the value for now: {reason}")
            shortage._may_pass = True
            raise shortage from None
