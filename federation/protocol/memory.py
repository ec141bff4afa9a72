"""What a call of several transfers asks of the core, so that it can go on after a restart, and leave nothing behind."""

from federation.party import Party
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Identity, Peers
from federation.protocol.receive.space import Space
from federation.protocol.rows import MEMO, Label, Memo, Received
from federation.protocol.send.standing import StandingValues


class Memory:
    def __init__(self, own: Identity, ledger: Ledger, peers: Peers, space: Space, standing: StandingValues) -> None:
        self._own, self._ledger, self._peers, self._space, self._standing = own, ledger, peers, space, standing

    def remember(self, subject: tuple[str, ...], content: bytes) -> None:
        self._ledger.finish(Memo(subject, content, self._ledger.process))

    def recall(self, subject: tuple[str, ...]) -> tuple[bytes, bool] | None:
        """With whether this process wrote it."""
        memo = self._ledger.find(MEMO, subject)
        return (memo.content, memo.process == self._ledger.process) if memo else None

    def kept(self, label: Label) -> Received | None:
        """It then counts as fetched by this process, so that the next checkpoint releases it."""
        if label in self._space.values:
            self._space.note_fetched(label)
        return self._space.values.get(label)

    def unfetched(self, name: str) -> list[tuple[Party, str]]:
        """The sender and the tag of each."""
        return [
            (peer.party, row.label[2])
            for peer in self._peers.values()
            for row in self._space.unfetched(peer.name, name)
        ]

    def forget(self, party: Party, name: str) -> None:
        """The values of that name which the party has sent. If it is us, those that stand for our receivers."""
        self._standing.forget_name(name) if party == self._own.party else self._space.forget(str(party), name)

    def incarnation_of(self, party: Party) -> bytes | None:
        """Tells the party's processes apart. None unless it is online."""
        if party == self._own.party:
            return self._own.incarnation
        return peer.incarnation if (peer := self._peers[party]).is_online() else None
