"""Opaque messages on named topics, over any broker. `base` holds the contract."""

from mq_backends.base import (
    Backend,
    BackendError,
    Handler,
    Keeper,
    Loan,
    RefusedError,
    Taken,
    TopicBusyError,
)
from mq_backends.registry import find_backend
from mq_backends.settings import Settings, Topic

__all__ = [
    "Backend",
    "BackendError",
    "Handler",
    "Keeper",
    "Loan",
    "RefusedError",
    "Settings",
    "Taken",
    "Topic",
    "TopicBusyError",
    "find_backend",
]
