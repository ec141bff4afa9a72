"""What a sender waits for: room in a window or on its disk, its own commit, and receipts."""

from collections import deque
from collections.abc import Iterable

from federation.errors import FederationError
from federation.progress import Progress
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Peer
from federation.protocol.send.failures import Failures
from federation.protocol.send.sending import Phase, Send, Sending
from federation.protocol.send.slots import Delivery, SlotState
from federation.protocol.send.window import Windows
from federation.protocol.waits.waiting import Wait, Waits
from federation.wire.frames import Need

_RETRY_SECONDS = 0.1


class ReceiptWait(Wait[None]):
    """Is woken by the receipts of those that it waits for, and asks for them."""

    is_brisk = True
    need: Need | None = Need.RECEIPTS

    def __init__(self, waits: Waits, windows: Windows, deadline: float, send: Send | None = None) -> None:
        super().__init__(waits, send.name if send else None, send.tag if send else None, deadline)
        self._windows = windows

    def _await(self, peer: Peer) -> None:
        super()._await(peer)
        self._listeners.add(peer, self._wake)
        self._windows[peer].hurry()

    def _release(self, peer: Peer) -> None:
        super()._release(peer)
        self._listeners.remove(peer, self._wake)


class WindowRoom(ReceiptWait):
    what, need = "room in the window", Need.ROOM

    def __init__(
        self, waits: Waits, windows: Windows, deadline: float, send: Send, sending: Sending, size: int
    ) -> None:
        super().__init__(waits, windows, deadline, send)
        self._send, self._sending, self._size = send, sending, size

    def _advance(self) -> bool:
        self._wait_for(self._sending.blockers(self._send, self._size))
        return not self.peers

    def _judge(self) -> None:
        """While every window is full, one receiver that is still there is enough to wait for."""
        errors = {peer: error for peer in self.peers if (error := self._trouble_with(peer))}
        if len(errors) == len(self.peers) or len(self.peers) < len(self._send.peers):
            for peer, error in errors.items():
                self._sending.leave_behind(self._send, peer, error, type(error).__name__)


class DiskRoom(ReceiptWait):
    """Between tries at a write that has failed since some time. Receipts may yet empty the outbox."""

    what = "room on the disk"

    def __init__(
        self,
        waits: Waits,
        windows: Windows,
        deadline: float,
        send: Send,
        ledger: Ledger,
        error: FederationError,
        since: float,
    ) -> None:
        super().__init__(waits, windows, deadline, send)
        self._send, self._ledger, self._error, self._failing_since = send, ledger, error, since
        self._before = self._held()
        self._check_our_side()  # It is over before it would be judged.

    def _advance(self) -> bool:
        self._wait_for(filter(self._may_free_room, self._windows))
        if not self.peers and self._ledger.is_hopeless(self._error, self._failing_since):
            raise self._error
        return self._held() < self._before or self._clock.now - self.began >= _RETRY_SECONDS

    def _held(self) -> int:
        return sum(window.used for window in self._windows.values())

    def _may_free_room(self, peer: Peer) -> bool:
        window = self._windows[peer]
        is_withheld = self._send.phase is Phase.WITHHELD and not any(
            each.is_logged for each in window.deliveries.values()
        )
        return bool(window.used) and peer.is_online() and not is_withheld

    def _judge(self) -> None:
        """A peer that goes silent is no longer waited for."""


class Stored(Wait[None]):
    """For a commit that failed at first."""

    what = "the disk"

    def __init__(self, waits: Waits, deadline: float, send: Send) -> None:
        super().__init__(waits, send.name, send.tag, deadline)
        self._send = send

    def _advance(self) -> bool:
        return self._send.phase is not Phase.STORING and all(each.is_logged for each in self._send.deliveries.values())


class Flush(ReceiptWait):
    """What other threads send after it began is not waited for."""

    what = "a receipt"

    def __init__(
        self, waits: Waits, windows: Windows, deadline: float, peers: Iterable[Peer], failures: Failures
    ) -> None:
        super().__init__(waits, windows, deadline)
        self._sent = {peer: each for peer in list(peers) if (each := list(windows[peer].unacknowledged()))}
        self._awaited, self._failures = {peer: deque(each) for peer, each in self._sent.items()}, failures

    def progress(self) -> list[Progress]:
        """Of each value that has not failed."""
        news = []
        for peer, deliveries in self._sent.items():
            for delivery in deliveries:
                header, closing = delivery.row.header, delivery.row.closing
                assert closing is not None
                slices, slots = max(1, closing.position - 1), delivery.slots.values()
                missing = sum(bool(slot.parcel.slice) and slot.state is not SlotState.STAGED for slot in slots) or 1
                if self._is_unsettled(peer, delivery):
                    done = closing.size * (slices - missing) // slices
                    news.append(Progress(peer.party, header.name, header.tag, done, closing.size))
                elif (peer.name, header.attempt) not in self._failures:
                    news.append(Progress(peer.party, header.name, header.tag, closing.size, closing.size))
        return news

    def _advance(self) -> bool:
        if not self.peers:
            self._wait_for(self._awaited)
        while self._awaited:
            if self._name_oldest(next(iter(self._awaited))):
                return False
        return True

    def _judge(self) -> None:
        for peer in list(self._awaited):
            if self._name_oldest(peer) and (error := self._trouble_with(peer)):
                raise error

    def _is_unsettled(self, peer: Peer, delivery: Delivery) -> bool:
        return self._windows[peer].deliveries.get(delivery.row.header.attempt) is delivery

    def _name_oldest(self, peer: Peer) -> bool:
        """False if the peer has acknowledged all."""
        awaited = self._awaited[peer]
        while awaited and not self._is_unsettled(peer, awaited[0]):
            awaited.popleft()
        if awaited:
            _, self.name, self.tag = awaited[0].row.label
        else:
            del self._awaited[peer]
            self._release(peer)
        return bool(awaited)
