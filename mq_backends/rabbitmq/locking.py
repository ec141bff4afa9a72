"""Keeps a second reader off a quorum queue.

Such a queue ignores an exclusive consume, and goes on counting the consumers of a node that has died. So its reader
holds an exclusive queue as a lock. That too can outlast its node, which is why there is a spare.
"""

from collections.abc import Callable

from pika import spec

from mq_backends.base import BackendError, TopicBusyError
from mq_backends.rabbitmq.connection import Connection, close_all
from mq_backends.rabbitmq.naming import QUEUE_ARGUMENTS, lock_queues
from mq_backends.settings import Settings

_ANSWER_SECONDS = 3


def connect_with_lock(settings: Settings, queue: str, fail: Callable[[BackendError], None]) -> Connection:
    """Raises `TopicBusyError` if a live connection holds either lock."""
    locks = lock_queues(queue)
    while True:
        connection = Connection(settings, fail)
        try:
            for lock in locks:
                connection.call(spec.Queue.Declare(queue=lock, exclusive=True, arguments=QUEUE_ARGUMENTS["classic"]))
            for spare in locks[1:]:
                connection.call(spec.Queue.Delete(queue=spare))
            return connection
        except BaseException as error:
            close_all([connection])
            if not isinstance(error, TopicBusyError) or _is_live(settings, lock):
                raise
            locks.remove(lock)


def _is_live(settings: Settings, lock: str) -> bool:
    """The broker asks the lock's own node before it refuses, and tries a dead one for a minute."""
    connection = Connection(settings, lambda _: None)
    try:
        connection.call(spec.Queue.Declare(queue=lock, passive=True), seconds=_ANSWER_SECONDS)
    except BackendError as error:
        return isinstance(error, TopicBusyError)
    finally:
        close_all([connection])
    return False
