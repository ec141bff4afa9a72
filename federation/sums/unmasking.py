"""The arbiter's steps in one masked sum: what it checks of the sites' replies, and which masks are left in the end."""

import msgspec

from federation.errors import CorruptDataError
from federation.party import Party
from federation.sums.masking import masking_key, own_mask, pair_mask, survivors_form, threshold_of
from federation.sums.masks import Mask
from federation.sums.messages import Certificate, Keys, Phase, Revealed, Signature
from federation.sums.shamir import SHARE_BYTES, joiner
from federation.wire.keys import PublicKey


class Tally(msgspec.Struct, array_like=True):
    """It is filled in step by step."""

    phase: Phase
    roster: list[Keys]
    sharers: list[str] = []
    view: bytes = b""
    survivors: list[str] = []
    signatures: dict[str, bytes] = {}

    @property
    def threshold(self) -> int:
        return threshold_of(self.roster)

    def add_signature(self, party: Party, reply: Signature, _: object) -> None:
        key = next(PublicKey(keys.sealing) for keys in self.roster if keys.party == str(party))
        if not key.has_signed(survivors_form(self.view, self.survivors), reply.signature):
            raise CorruptDataError("it did not sign the list of survivors")
        self.signatures[str(party)] = reply.signature

    def certificate(self) -> Certificate:
        return Certificate(self.phase, self.survivors, dict(list(self.signatures.items())[: self.threshold]))

    def check_revealed(self, party: Party, reply: Revealed, _: object) -> None:
        if reply.shares.keys() != set(self.sharers) or any(len(each) != SHARE_BYTES for each in reply.shares.values()):
            raise CorruptDataError("its shares are malformed")

    def secrets(self, revealed: dict[str, Revealed]) -> dict[str, bytes]:
        """The seeds of the survivors, and the masking keys of the others."""
        holders = [(place, keys.party) for place, keys in enumerate(self.roster) if keys.party in revealed]
        places, names = zip(*holders[: self.threshold], strict=True)
        join = joiner(places)
        return {owner: join([revealed[name].shares[owner] for name in names]) for owner in self.sharers}

    def last_masks(self, secrets: dict[str, bytes]) -> list[Mask]:
        """They remove the survivors' own masks, and add those that the lost sites would have."""
        masks = [own_mask(secrets[name], self.view)._replace(is_added=False) for name in self.survivors]
        survivors = [keys for keys in self.roster if keys.party in self.survivors]
        for lost in set(self.sharers) - set(self.survivors):
            key = masking_key(secrets[lost])
            masks += [pair_mask(key, lost, keys, self.view) for keys in survivors]
        return masks
