"""A site's steps in one masked sum, after Bonawitz and others (CCS 2017), with their check of consistency.

Its upload has a mask of its own, and one for each other site, which that site subtracts. The others hold shares of
both secrets. They reveal the first if its upload came, and the second if it did not.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec.structs import replace

from federation.errors import ConfigError, PolicyError
from federation.sums.masks import MOST_SITES, Mask
from federation.sums.messages import Hello, Keys
from federation.sums.shamir import SECRET_BYTES, SHARE_BYTES, split
from federation.wire.keys import PrivateKey, PublicKey

_NONCE = bytes(12)
"""Each key seals one message."""


class Signer(Protocol):
    """With the parties' own keys."""

    def signed(self, keys: Keys, form: bytes) -> Keys: ...

    def is_signed(self, keys: Keys, form: bytes) -> bool: ...


class AccusationError(Exception):
    """Against other sites, or against an arbiter that has spoken in their names."""

    def __init__(self, problem: str, accused: list[str]) -> None:
        super().__init__(problem)
        self.accused = accused


def threshold_of(roster: Sequence[Keys]) -> int:
    """Any two groups of this many have at least `min_parties - 1` sites in common, and at least one."""
    return min(len(roster), (len(roster) + _colluders_borne(roster)) // 2 + 1)


def _colluders_borne(roster: Sequence[Keys]) -> int:
    """With more, the arbiter could pass them off as a group, with one honest site."""
    return max(0, *(keys.min_parties - 2 for keys in roster))


def digest_of(*facts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(facts)).digest()


def view_of(context: bytes, roster: Sequence[Keys], sharers: Iterable[str], terms: object) -> bytes:
    """All that a site was told. Masks and signatures depend on it, so sites that were told apart do not add up."""
    return digest_of("view", context, roster, sorted(sharers), terms)


def masking_key(secret: bytes) -> PrivateKey:
    """Its half for signing has no use."""
    return PrivateKey(secret + bytes(SECRET_BYTES))


def own_mask(seed: bytes, view: bytes) -> Mask:
    return Mask(_derived(seed, "own mask", view), True)


def pair_mask(key: PrivateKey, owner: str, other: Keys, view: bytes) -> Mask:
    agreed = key.agree_with(PublicKey(other.masking))
    return Mask(_derived(agreed, "pair mask", view, sorted([owner, other.party])), owner < other.party)


def survivors_form(view: bytes, survivors: list[str]) -> bytes:
    return digest_of("survivors", view, survivors)


class Holding(msgspec.Struct, array_like=True, frozen=True):
    """What a site holds once it has uploaded. It is stored before each reply that depends on it."""

    me: str
    view: bytes
    threshold: int
    colluders: int
    signers: dict[str, bytes]
    """The sealing keys of those who have shared."""
    sealing: str
    shares: dict[str, bytes]
    """For each of those, one of its seed and one of its masking key. None are left once the sum is given up."""
    survivors: list[str] | None = None
    has_revealed: bool = False

    def agree_to(self, survivors: list[str]) -> "Holding":
        if self.survivors not in (None, survivors):
            raise PolicyError("it has named other survivors before, and both kinds of share would show a site's value")
        if self.me not in survivors or len(set(survivors) & self.signers.keys()) < len(survivors):
            raise PolicyError("its list of survivors lacks us, or has a site that is not in the sum")
        if len(survivors) < self.threshold:
            raise PolicyError(f"it names {len(survivors)} survivors, and this sum needs {self.threshold}")
        return replace(self, survivors=survivors)

    def signature(self) -> bytes:
        return PrivateKey.parse(self.sealing).sign(survivors_form(self.view, self.survivors or []))

    def reveal(self, signatures: dict[str, bytes]) -> tuple["Holding", dict[str, bytes]]:
        survivors, form = set(self.survivors or ()), survivors_form(self.view, self.survivors or [])
        signed = survivors & signatures.keys()
        if sum(PublicKey(self.signers[name]).has_signed(form, signatures[name]) for name in signed) < self.threshold:
            raise PolicyError(f"fewer than {self.threshold} sites have signed its list of survivors")
        halves = {name: (both[:SHARE_BYTES], both[SHARE_BYTES:]) for name, both in self.shares.items()}
        shares = {name: seed if name in survivors else key for name, (seed, key) in halves.items()}
        return replace(self, has_revealed=True), shares

    def given_up(self) -> "Holding":
        return replace(self, sealing="", shares={})

    def is_given_up_by(self, sites: Iterable[str]) -> bool:
        """Whether too few others are left to unmask it, even with those who only say that they have given it up."""
        return len(self.signers.keys() - set(sites)) + self.colluders < self.threshold


class Member:
    """Up to its upload. Its secrets are never stored, so that no later process can mask another value alike."""

    def __init__(
        self, context: bytes, me: str, hello: Hello, signer: Signer, random_bytes: Callable[[int], bytes]
    ) -> None:
        self._context, self._me, self._signer, self._random_bytes = context, me, signer, random_bytes
        self._seed, self._secret = random_bytes(SECRET_BYTES), random_bytes(SECRET_BYTES)
        self._sealing, self._masking = PrivateKey(random_bytes(2 * SECRET_BYTES)), masking_key(self._secret)
        keys = Keys(me, hello.layout, hello.min_parties, self._sealing.public.raw, self._masking.public.raw)
        self.keys = signer.signed(keys, self._form(keys))
        self._roster: list[Keys] = []
        self._agreed, self._sealed = dict[str, bytes](), dict[str, bytes]()
        self._roster_digest = self._own_shares = b""

    def share(self, roster: list[Keys]) -> dict[str, bytes]:
        """For each other site, sealed. The roster has our keys."""
        if self._roster == roster:
            return self._sealed
        if self._roster:
            raise PolicyError("it has sent a second roster for the same keys")
        distinct = {each for keys in roster for each in (keys.party, keys.sealing, keys.masking)}
        if len(distinct) < 3 * len(roster) or len(roster) >= MOST_SITES:
            raise PolicyError("its roster has a site or a key twice")
        if len(roster) < self.keys.min_parties:
            least = self.keys.min_parties
            raise PolicyError(
                f"its group has only {len(roster)} of the {least} sites that aggregation.min_parties asks"
            )
        if strangers := [keys.party for keys in roster if not self._accept(keys)]:
            self._agreed = {}
            raise AccusationError("has no key in our party file, or did not sign with it", strangers)
        self._roster, self._roster_digest = roster, digest_of("roster", self._context, roster)
        terms, sealed = (threshold_of(roster), len(roster), self._random_bytes), self._sealed
        for keys, seed, secret in zip(roster, split(self._seed, *terms), split(self._secret, *terms), strict=True):
            if keys.party == self._me:
                self._own_shares = seed + secret
            else:
                sealed[keys.party] = self._cipher(self._me, keys.party).encrypt(_NONCE, seed + secret, None)
        return sealed

    def masks(self, sealed: dict[str, bytes], terms: object) -> tuple[Holding, list[Mask]]:
        """Call it once. `terms` is whatever else the sites must agree on."""
        if not self._own_shares or not sealed.keys() <= self._agreed.keys() - {self._me}:
            raise PolicyError("it has delivered shares of a site that is not on the roster")
        shares = {self._me: self._own_shares} | {name: self._opened(name, each) for name, each in sealed.items()}
        if spoilt := [name for name, both in shares.items() if len(both) != 2 * SHARE_BYTES]:
            raise AccusationError("has sent shares that cannot be opened", spoilt)
        if len(shares) < (threshold := threshold_of(self._roster)):
            raise PolicyError(f"it has delivered the shares of {len(shares)} sites, and this sum needs {threshold}")
        view = view_of(self._context, self._roster, shares, terms)
        sharers = [keys for keys in self._roster if keys.party in shares]
        masks = [pair_mask(self._masking, self._me, keys, view) for keys in sharers if keys.party != self._me]
        signers = {keys.party: keys.sealing for keys in sharers}
        holding = Holding(
            self._me, view, threshold, _colluders_borne(self._roster), signers, self._sealing.reveal(), shares
        )
        return holding, [own_mask(self._seed, view), *masks]

    def _form(self, keys: Keys) -> bytes:
        return b"fedbus sum keys 1\0" + digest_of(
            self._context, keys.party, keys.min_parties, keys.sealing, keys.masking
        )

    def _accept(self, keys: Keys) -> bool:
        try:
            self._agreed[keys.party] = self._sealing.agree_with(PublicKey(keys.sealing))
            self._masking.agree_with(PublicKey(keys.masking))
        except ConfigError:  # With such a key, anyone knows what is agreed.
            return False
        return self._signer.is_signed(keys, self._form(keys))

    def _cipher(self, sender: str, receiver: str) -> AESGCM:
        agreed = self._agreed[receiver if sender == self._me else sender]
        return AESGCM(_derived(agreed, "shares", self._roster_digest, sender, receiver))

    def _opened(self, sender: str, sealed: bytes) -> bytes:
        try:
            return self._cipher(sender, self._me).decrypt(_NONCE, sealed, None)
        except InvalidTag:
            return b""


def _derived(secret: bytes, *purpose: object) -> bytes:
    return HKDF(SHA256(), 32, None, digest_of("fedbus sum 1", *purpose)).derive(secret)
