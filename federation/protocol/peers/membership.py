"""Parties that join and leave while we run, and those that write to us though we do not list them."""

from collections.abc import Iterable

from federation.config import Config
from federation.party import Party, as_party
from federation.protocol import notes
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.inbox import Inbox
from federation.protocol.rows import KeyChange
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.scheduler import Scheduler
from federation.protocol.send.sending import Sending
from federation.wire.envelope import fingerprint
from federation.wire.keyring import Succession
from federation.wire.notices import Notice

REMOVED = "the peer was removed from our party file"
_TOLD_SENDER = "the receiver removed the sender from its party file"
_TOLD_RECEIVER = "the sender removed the receiver from its party file"
_MOST_STRANGERS = 64
"""That we answer. Anyone with access to the broker can make one up."""


def shared_settings(config: Config) -> dict[str, str]:
    """Those that every party should have alike. The list of parties, with their keys, may not fit a message."""
    members = sorted(f"{member.party} {member.public_key}" for member in config.parties)
    return {
        "parties": f"{len(members)} with fingerprint {fingerprint(*members)[:4].hex()}",
        "max_message_size": str(config.max_message_size),
        "broker.queue_type": config.broker.queue_type,
    }


class Membership:
    def __init__(
        self,
        config: Config,
        ledger: Ledger,
        peers: Peers,
        scheduler: Scheduler,
        sending: Sending,
        outbox: Outbox,
        inbox: Inbox,
    ) -> None:
        self.config, self._peers, self._scheduler = config, peers, scheduler
        self._ledger, self._sending, self._outbox, self._inbox = ledger, sending, outbox, inbox
        self._strangers = 0
        self._served: dict[Peer, None] = {}

    def others(self) -> list[Party]:
        return [party for party in self.config.everyone if party != self.config.party]

    def on_reloaded(self, config: Config, has_new_key: bool) -> None:
        before, self.config, listed = self.config, config, set(config.everyone)
        has_new_key |= before.public_keys.get(config.party) != config.public_keys.get(config.party)
        for party in before.everyone:
            if party not in listed:  # What it has delivered whole can still be fetched.
                (peer := self._peers[party]).remove()
                self._scheduler.forget(peer.name)
                self._sending.go_on_without(peer, REMOVED, _TOLD_RECEIVER)
                self._outbox.park(peer, REMOVED, _TOLD_RECEIVER)
                self._inbox.give_up_all(peer, _TOLD_SENDER)
        for party, peer in self._peers.items():
            if party in listed and not peer.is_listed:  # It has called, or was here before.
                peer.list_again()
                self._outbox.unpark(peer)
            elif not has_new_key and before.public_keys.get(party) == config.public_keys.get(party):
                continue
            self._outbox.on_reconnected(peer)

    def restore(self, names: Iterable[str], *, is_handed_over: bool) -> list[Party]:
        """Those that earlier processes dealt with. Returns the ones that were removed while we were not running."""
        listed, former = set(self.config.everyone), []
        for peer in map(self._peers.__getitem__, map(as_party, names)):
            if peer.party in listed:
                self._outbox.unpark(peer, is_handed_over=is_handed_over)
            else:
                peer.unlist()
                self._inbox.give_up_all(peer, _TOLD_SENDER)
                former.append(peer.party)
        return former

    def note_served(self, peers: Iterable[Peer]) -> None:
        """`incoming` has ended, since they have all closed."""
        self._served |= dict.fromkeys(peers)

    def on_ended_well(self) -> None:
        """A server that is started again then waits for its clients to come again."""
        for peer in self._served:
            peer.expect_again()

    def on_succession(self, party: Party, succession: Succession) -> None:
        self._ledger.note(notes.Keys(str(party), successions={str(party): [succession]}))
        self._ledger.put(KeyChange(str(party), succession))

    def on_stranger(self, party: Party) -> None:
        """Where each site has its own broker, only a former member has a link by which to be told."""
        if party not in self._peers:
            if self._strangers >= _MOST_STRANGERS or self.config.broker.mode == "replication":
                return
            self._strangers += 1
        if party not in self.config.everyone:
            self._peers[party].unlist()
            self._scheduler.notify(str(party), Notice.UNLISTED)
