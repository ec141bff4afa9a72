"""How far each transfer has come. However many there are, it takes a bounded time for each peer."""

from itertools import islice

from federation.protocol.peers.presence import Peers
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.send.window import Windows
from federation.protocol.views import Activity, TransferView

_MOST = 8


def activity_of(peers: Peers, windows: Windows, arrivals: Arrivals) -> Activity:
    transfers, count = [], 0
    for peer, window in windows.items():
        count += len(window.under_way())
        for delivery in islice(window.under_way(), _MOST):
            header, counts = delivery.row.header, delivery.bytes_acknowledged()
            transfers.append(TransferView(peer.name, True, header.attempt, header.name, header.tag, *counts))
    for name, arriving in arrivals.by_peer.items():
        count += len(arriving)
        for each in islice(arriving.values(), _MOST):
            counts = each.row().bytes_staged()
            transfers.append(TransferView(name, False, each.attempt, each.name, each.tag, *counts))
    answers = {peer.name: answer for peer in peers.values() if (answer := peer.roll_call.answer)}
    return Activity(answers, transfers, count - len(transfers))
