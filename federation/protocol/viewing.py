"""Makes the `View` of a connection. It changes nothing."""

from typing import Any

from federation.captions import caption
from federation.progress import Stats
from federation.protocol.clock import NEVER
from federation.protocol.parts import Parts
from federation.protocol.peers.presence import Peer
from federation.protocol.views import PeerView, View, WaitView
from federation.protocol.waits.waiting import Wait
from federation.wire.frames import Need


def view_of(parts: Parts) -> View:
    peers = [_view_of_peer(parts, peer) for peer in parts.peers.values() if peer.is_listed]
    return View(parts.clock.now, peers, list(map(_view_of_wait, parts.waits)), parts.broker.fault, parts.space.used)


def _view_of_wait(wait: Wait[Any]) -> WaitView:
    name, tag, step = caption(wait.name, wait.tag)
    what = step if step and wait.need is Need.VALUE else wait.what
    return WaitView(what, name, tag, [peer.name for peer in wait.peers], wait.began)


def _view_of_peer(parts: Parts, peer: Peer) -> PeerView:
    window, is_contact = parts.windows[peer], peer.met_at is not None and peer is not parts.peers.me
    stats = Stats(
        bytes_sent=window.bytes_lent,
        bytes_received=parts.router.bytes[peer],
        slices_sent=window.slices,
        slices_received=parts.inbox.slices[peer],
        duplicates=parts.router.replays[peer] + parts.inbox.duplicates[peer],
        resends=window.resent,
        seconds_waited=parts.waits.seconds[peer],
    )
    signs = None if peer.heard_at == NEVER else peer.heard_at, peer.unanswered_since, peer.farewell, peer.mismatch
    wanted = parts.wants.in_words(peer)
    last_sent = parts.explainer.last_sent(peer) if wanted else None
    return PeerView(peer.party, is_contact, peer.is_online(), *signs, window.used, stats, wanted, last_sent)
