"""Parties that join and leave while we run, and those that write to us though we do not list them."""

from collections.abc import Iterable

from federation.config import Config
from federation.party import Party, as_party
from federation.protocol.context import Context
from federation.protocol.inbox import Inbox
from federation.protocol.outbox import Outbox
from federation.protocol.peers import Peer, Peers
from federation.protocol.rows import KeyChange
from federation.protocol.sending import Sending
from federation.wire.frames import Goodbye
from federation.wire.keyring import Succession
from federation.wire.notices import Notice

REMOVED = "the peer was removed from our party file"

_MOST_STRANGERS = 64
"""That we answer. Anyone with access to the broker can make one up."""


class Membership:
    def __init__(self, context: Context, peers: Peers, sending: Sending, outbox: Outbox, inbox: Inbox) -> None:
        self._context, self._peers = context, peers
        self._sending, self._outbox, self._inbox = sending, outbox, inbox
        self._strangers = 0

    def on_reloaded(self, config: Config, own_successions: list[Succession]) -> None:
        context, before = self._context, self._context.config
        has_new_key = own_successions != context.own_successions or before.private_key != config.private_key
        has_new_key |= before.public_keys.get(config.party) != config.public_keys.get(config.party)
        context.config, context.own_successions, listed = config, own_successions, set(config.everyone)
        for party in before.everyone:
            if party not in listed:
                self._remove(self._peers[party])
        for peer in self._peers:
            if peer.party in listed and not peer.is_listed:  # It has called, or was here before.
                peer.is_listed, peer.farewell = True, None
                peer.meet(greet=False)
                peer.on_reconnected()
            elif has_new_key or before.public_keys.get(peer.party) != config.public_keys.get(peer.party):
                peer.on_reconnected()
                peer.announce_keys()

    def former_members(self, senders: Iterable[str]) -> list[Party]:
        """Those among the senders of our staged values that were removed while we were not running."""
        former = list(map(as_party, set(senders).difference(map(str, self._context.config.everyone))))
        for party in former:
            self._peers[party].is_listed = False
        return former

    def on_succession(self, party: Party, succession: Succession) -> None:
        self._context.audit("keys", peer=str(party), successions={str(party): [succession]})
        self._context.put(KeyChange(str(party), succession))

    def on_stranger(self, party: Party) -> None:
        """Where each site has its own broker, only a former member has a link by which to be told."""
        if str(party) not in self._peers.by_name:
            if self._strangers >= _MOST_STRANGERS or self._context.config.broker.mode == "replication":
                return
            self._strangers += 1
        if party not in self._context.config.everyone:
            peer = self._peers[party]
            peer.is_listed = False
            peer.notify(Notice.UNLISTED)

    def _remove(self, peer: Peer) -> None:
        """What it has delivered whole can still be fetched."""
        peer.is_listed, peer.answered, peer.farewell = False, False, Goodbye()
        peer.receipts.clear()
        peer.on_disconnected()
        self._sending.go_on_without(peer, REMOVED)
        self._outbox.forget_all(peer, REMOVED)
        self._inbox.give_up_all(peer, "the receiver removed the sender from its party file")
