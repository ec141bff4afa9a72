"""What a site answers to each request, so that its value is unmasked in one sum at most.

Sums of bounds may come as often as the arbiter likes, and so may attempts at the sum of the values. But a site that has
revealed shares of one attempt joins no other. One that has only uploaded gives up its shares, and uploads again once so
many others have done the same that nobody can unmask the first upload.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from federation.errors import PolicyError
from federation.party import Party
from federation.sums.fixed_point import Bounds, Scale
from federation.sums.masking import AccusationError, Holding, Member, Signer, digest_of
from federation.sums.masks import Pause
from federation.sums.messages import (
    Absent,
    Certificate,
    Delivery,
    Hello,
    Invitation,
    Keys,
    Phase,
    Reply,
    Request,
    Revealed,
    Roster,
    Shares,
    Signature,
    Start,
    Survivors,
    Upload,
)
from federation.sums.update import Update
from federation.wire.keyring import Keyring, lineage

_RESTARTED = "it began again halfway through the sum"
_SPENT = "it has helped to unmask an earlier attempt at this sum, and joins no other; use a new tag"
_UNSETTLED = "the sites that are gone could still unmask its earlier upload, so more must come back; or use a new tag"


class Place(NamedTuple):
    """Which sum it is. A signature for one is no good in another."""

    session: str
    run: str
    arbiter: str
    name: str
    tag: str

    def context(self, layout: bytes, phase: Phase) -> bytes:
        return digest_of("fedbus sum 1", *self, layout, phase)


class Pledge(msgspec.Struct, array_like=True, frozen=True):
    """What a site must remember of a sum."""

    holding: Holding | None = None
    bounds: Bounds | None = None
    """Of the value that it uploaded."""
    is_counted: bool | None = None
    """Once the sum is over."""


class OwnKeys(Signer):
    def __init__(self, keyring: Callable[[], Keyring | None], arbiter: str) -> None:
        """Without a keyring, the parties share one machine's files, and can keep nothing from each other."""
        self._keyring, self._arbiter = keyring, arbiter

    def signed(self, keys: Keys, form: bytes) -> Keys:
        if (keyring := self._keyring()) is None:
            return keys
        return replace(keys, signature=keyring.own[-1].sign(form), successions=keyring.own_successions)

    def is_signed(self, keys: Keys, form: bytes) -> bool:
        if keys.party == self._arbiter or (keyring := self._keyring()) is None:
            return keys.party != self._arbiter
        role, _, party_id = keys.party.partition(":")  # `as_party` strips spaces, and so would give a site two names.
        try:
            listed = keyring.listed[Party(role, party_id)]
        except (KeyError, ValueError):
            return False
        # Sites never hear from each other, so each brings the proof of its newer keys along.
        proven = [*keyring.successions.get(keys.party, ()), *(each for each in keys.successions if each.is_proven())]
        return any(key.has_signed(form, keys.signature) for key in reversed(lineage(listed, proven)))


class Site:
    """`answer` raises `PolicyError` at what no honest arbiter asks. Store `pledge` before a reply leaves."""

    def __init__(
        self,
        place: Place,
        hello: Hello,
        me: str,
        update: Update,
        pledge: Pledge,
        signer: Signer,
        random_bytes: Callable[[int], bytes],
        pause: Pause,
    ) -> None:
        self._place, self._hello, self._me, self._update, self.pledge = place, hello, me, update, pledge
        self._signer, self._random_bytes, self._pause = signer, random_bytes, pause
        self._members: dict[Phase, Member] = {}
        self._bounds_holding: Holding | None = None
        self._is_measured = False
        """Whether this very value is in the latest sum of bounds. An earlier process may have had another."""

    def answer(self, request: Request) -> tuple[Reply, Any]:
        """With the numbers that go along."""
        if isinstance(request, Invitation):
            has_value = request.wants_value and not self._hello.is_masked
            update = self._update
            return self._hello, (update.layout.build(update.values), update.plain_weight()) if has_value else None
        if not self._hello.is_masked:
            return self.absent(_RESTARTED), None
        try:
            if isinstance(request, Delivery):
                return self._upload(request)
            if isinstance(request, Start):
                return self._start(request.phase), None
            return self._share(request) if isinstance(request, Roster) else self._unmask(request), None
        except AccusationError as error:
            return self.absent(f"it says that {error.accused[0]:.80} {error}", error.accused), None

    def absent(self, reason: str, accused: list[str] | None = None, *, may_return: bool = True) -> Absent:
        return Absent(self._hello.incarnation, reason, may_return, accused or [])

    def _start(self, phase: Phase) -> Reply:
        if (earlier := self.pledge.holding) and earlier.has_revealed:
            return self.absent(_SPENT, may_return=False)
        if phase == "values" and not self._is_measured:
            return self.absent(_RESTARTED)
        if phase == "values" and earlier:  # Our new keys tell the others that we have.
            self.pledge = replace(self.pledge, holding=earlier.given_up())
        context = self._place.context(self._update.layout.digest, phase)
        self._members[phase] = Member(context, self._me, self._hello, self._signer, self._random_bytes)
        return self._members[phase].keys

    def _share(self, roster: Roster) -> Reply:
        if (member := self._members.get(roster.phase)) is None or member.keys not in roster.keys:
            return self.absent(_RESTARTED)
        sealed = member.share(roster.keys)
        return Shares(sealed, self._update.layout.encoded if roster.phase == "bounds" else b"")

    def _upload(self, delivery: Delivery) -> tuple[Reply, Any]:
        if (member := self._members.pop(delivery.phase, None)) is None:
            return self.absent(_RESTARTED), None
        holding, masks = member.masks(delivery.sealed, delivery.bounds)
        own, earlier = Bounds.of(self._update), self.pledge.holding
        if delivery.phase != "values":
            self._bounds_holding, self._is_measured = holding, delivery.phase == "bounds"
            vector = (own if self._is_measured else self.pledge.bounds or own).vector()
        elif earlier and not earlier.is_given_up_by(holding.signers):
            return self.absent(_UNSETTLED, may_return=False), None
        elif not (delivery.bounds and delivery.bounds.covers(own)):
            raise PolicyError("its bounds are too small for our value, which is part of them")
        else:
            vector = Scale(self._update.layout, delivery.bounds).encode(self._update, self._me, self._pause)
            self.pledge = Pledge(holding, own)
        vector.apply(masks, self._pause)
        return Upload(), vector.parts()

    def _unmask(self, request: Survivors | Certificate) -> Reply:
        holding = self.pledge.holding if request.phase == "values" else self._bounds_holding
        if not (holding and holding.shares):
            return self.absent(_RESTARTED)
        holding = holding.agree_to(request.parties)
        if isinstance(request, Certificate):
            holding, shares = holding.reveal(request.signatures)
            reply: Reply = Revealed(shares)
        else:
            reply = Signature(holding.signature())
        if request.phase == "values":
            self.pledge = replace(self.pledge, holding=holding)
        else:
            self._bounds_holding = holding
        return reply
