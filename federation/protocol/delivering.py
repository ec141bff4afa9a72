"""What a sender waits for: room in a window or on its disk, its own commit, and receipts."""

import math
from collections import deque
from collections.abc import Sequence

from federation.errors import FederationError
from federation.party import Party
from federation.progress import Progress
from federation.protocol.core import Core
from federation.protocol.outbox import progress_of, unacknowledged
from federation.protocol.peers import Peer
from federation.protocol.sending import Phase, Send
from federation.protocol.waiting import Wait

_RETRY_SECONDS = 0.1


class WindowRoom(Wait):
    what = "room in the window"
    needs_receipts = True

    def __init__(self, core: Core, send: Send, size: int, deadline: float) -> None:
        super().__init__(core, send.name, send.tag, deadline)
        self._send, self._size = send, size

    def _advance(self) -> bool:
        self._wait_for(self._core.sending.blockers(self._send, self._size))
        return not self.peers

    def _judge(self) -> None:
        """While every window is full, one receiver that is still there is enough to wait for."""
        errors = {peer: error for peer in self.peers if (error := self._trouble_with(peer))}
        if len(errors) == len(self.peers) or len(self.peers) < len(self._send.peers):
            for peer, error in errors.items():
                self._send.errors.append(error)
                self._core.sending.leave(self._send, peer, type(error).__name__)


class DiskRoom(Wait):
    """Between tries at a write that fails. Receipts may yet empty the outbox."""

    what = "room on the disk"
    needs_receipts = True

    def __init__(self, core: Core, send: Send, error: FederationError, since: float, deadline: float) -> None:
        super().__init__(core, send.name, send.tag, deadline)
        self._send, self._error, self._failing_since = send, error, since
        self._before: int | None = None

    def _advance(self) -> bool:
        self._core.bases.drop_all()
        self._core.sending.announce(self._send)
        self._wait_for(filter(self._may_free_room, self._core.peers))
        if not self.peers and self._context.is_hopeless(self._error, self._failing_since):
            raise self._error
        held = sum(peer.window.used for peer in self._core.peers)
        self._before = held if self._before is None else self._before
        return held < self._before or self._context.now - self.began >= _RETRY_SECONDS

    def _may_free_room(self, peer: Peer) -> bool:
        is_withheld = self._send.is_withheld and not any(each.is_logged for each in peer.window.deliveries.values())
        return bool(peer.window.used) and peer.is_online() and not is_withheld

    def _judge(self) -> None:
        """A peer that goes silent is no longer waited for."""


class Stored(Wait):
    """For a commit that failed at first."""

    what = "the disk"

    def __init__(self, core: Core, send: Send, deadline: float) -> None:
        super().__init__(core, send.name, send.tag, deadline)
        self._send = send

    def _advance(self) -> bool:
        deliveries = self._send.deliveries.values()
        return self._send.phase is not Phase.STORING and all(delivery.is_logged for delivery in deliveries)


class Flush(Wait):
    """What other threads send after it began is not waited for."""

    what = "a receipt"
    needs_receipts = True

    def __init__(self, core: Core, parties: Sequence[Party] | None, deadline: float = math.inf) -> None:
        super().__init__(core, deadline=deadline)
        peers = core.peers if parties is None else [core.peers[party] for party in parties]
        self._sent = {peer: each for peer in peers if (each := unacknowledged(peer))}
        self._awaited = {peer: deque(each) for peer, each in self._sent.items()}

    def progress(self) -> list[Progress]:
        """Of each value that has not failed."""
        news = []
        for peer, deliveries in self._sent.items():
            for delivery in deliveries:
                now, attempt = progress_of(peer, delivery), delivery.row.header.attempt
                if peer.window.deliveries.get(attempt) is delivery:
                    news.append(now)
                elif (peer.name, attempt) not in self._core.outbox.failures:
                    news.append(Progress(now.peer, now.name, now.tag, now.total or 0, now.total))
        return news

    def _advance(self) -> bool:
        if not self.peers:
            self._wait_for(self._awaited)
        while self._awaited:
            peer = next(iter(self._awaited))
            if self._name_oldest(peer):
                return False
        return True

    def _judge(self) -> None:
        for peer in list(self._awaited):
            if self._name_oldest(peer) and (error := self._trouble_with(peer)):
                raise error

    def _name_oldest(self, peer: Peer) -> bool:
        """False if the peer has acknowledged all."""
        awaited, unsettled = self._awaited[peer], peer.window.deliveries
        while awaited and unsettled.get(awaited[0].row.header.attempt) is not awaited[0]:
            awaited.popleft()
        if awaited:
            self.name, self.tag = awaited[0].row.header.name, awaited[0].row.header.tag
        else:
            del self._awaited[peer]
            self._release(peer)
        return bool(awaited)
