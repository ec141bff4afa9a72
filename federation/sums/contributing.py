"""`contribute`: carries a site's answers to the arbiter, and stores what it has pledged."""

import math
from contextlib import suppress
from typing import Any

from federation.errors import (
    KEYS_ADVICE,
    ConfigError,
    FederationError,
    PeerLostError,
    PolicyError,
    TransferTimeoutError,
)
from federation.party import Party
from federation.protocol.notes import Refusal
from federation.runtime import log
from federation.runtime.calls import Call
from federation.runtime.dialogue import Dialogue
from federation.sums.layout import Layout
from federation.sums.messages import (
    INVITATION,
    Absent,
    Ask,
    Certificate,
    Delivery,
    Hello,
    Invitation,
    Position,
    Reply,
    Request,
    Verdict,
    asks_name,
    decode,
    encode,
    replies_name,
)
from federation.sums.notes import Reveal, Sum
from federation.sums.site import OwnKeys, Place, Pledge, Site
from federation.sums.update import Update
from federation.wire.frames import as_reason

_LINGER_SECONDS = 2.0
"""For an arbiter whose sum has failed to try again, or to abort."""


class Contribution:
    def __init__(self, dialogue: Dialogue, call: Call, arbiter: Party, *, is_masked: bool) -> None:
        self._dialogue, self._call, self._arbiter, self._is_masked = dialogue, call, arbiter, is_masked
        self.subject = "contribution", str(arbiter), call.name, call.tag
        self._asks = asks_name(call.name, call.tag)
        self._incarnation = dialogue.incarnation_of(dialogue.config.party) or b""
        self._awaited = [Position(0, INVITATION)]
        """The reply that the arbiter waits for next. While we send one, it may also be the one after that."""

    def run(self, value: Any, weight: object, pledge: Pledge) -> bool:
        try:
            update = Update(value, weight)
            site = self._site(update, pledge)
            self._answer(site, update, Invitation(wants_value=True))
            verdict = self._follow(site, update)
        except BaseException as error:
            is_ours = not isinstance(error, TransferTimeoutError) and isinstance(error, Exception)
            self._leave(f"its call raised {type(error).__name__}", may_return=not is_ours)
            if isinstance(error, TransferTimeoutError):  # It speaks of the last step alone.
                seconds = self._dialogue.system.now() - self._call.began
                error.args = (f"the sum is not over after {seconds:.1f} s; its last step {error.args[0]}",)
            raise
        if not verdict.counted:
            self._leave("it has gone on, since the sum had failed", may_return=True)
        return self._conclude(update, verdict)

    def _site(self, update: Update, pledge: Pledge) -> Site:
        dialogue, call, arbiter = self._dialogue, self._call, str(self._arbiter)
        config, system = dialogue.config, dialogue.system
        if self._is_masked and config.is_exposed:
            problem = f"without keys, {arbiter} could pose as the other sites, and so remove the masks"
            raise ConfigError(f"{problem}; give masked=False, or {KEYS_ADVICE.partition(';')[0]}")
        place = Place(config.session, dialogue.run, arbiter, call.name, call.tag)
        hello = Hello(self._incarnation, self._is_masked, update.layout.digest, config.aggregation.min_parties)
        signer = OwnKeys(lambda: dialogue.keyring, arbiter)
        return Site(place, hello, str(config.party), update, pledge, signer, system.random_bytes, system.caller().pause)

    def _follow(self, site: Site, update: Update) -> Verdict:
        ask = self._next_ask(self._call.deadline)
        while True:
            self._awaited = [ask.position]
            if not isinstance(ask.body, Verdict):
                self._answer(site, update, ask.body)
                ask = self._next_ask(self._call.deadline)
            elif ask.body.counted or (following := self._after_failure(ask.body)) is None:
                return ask.body
            else:
                ask = following

    def _after_failure(self, verdict: Verdict) -> Ask | None:
        """None if the arbiter has gone on. If it has ended instead, its next process is going to try again."""
        dialogue = self._dialogue
        try:
            return self._next_ask(min(self._call.deadline, dialogue.system.now() + _LINGER_SECONDS))
        except TransferTimeoutError:
            if dialogue.incarnation_of(self._arbiter) == verdict.incarnation or dialogue.has_closed(self._arbiter):
                return None
        except PeerLostError:
            if dialogue.has_closed(self._arbiter):
                return None
            raise
        return self._next_ask(self._call.deadline)

    def _next_ask(self, deadline: float) -> Ask:
        return decode(self._dialogue.latest(self._asks, self._arbiter, deadline), Ask)

    def _answer(self, site: Site, update: Update, request: Request) -> None:
        dialogue, call, before = self._dialogue, self._call, site.pledge
        if isinstance(request, Invitation | Delivery):
            dialogue.check_egress(self._arbiter, call.name, call.tag, update.size, is_masked=self._is_masked)
        try:
            reply, numbers = site.answer(request)
        except PolicyError as error:
            reason = f"we refuse what {self._arbiter} asks of us in this sum: {error}"
            dialogue.note(Refusal(str(self._arbiter), call.name, call.tag, reason=reason))
            raise PolicyError(reason) from None
        if site.pledge != before:
            dialogue.remember(self.subject, encode(site.pledge))
            if isinstance(request, Certificate):  # Whatever the arbiter says afterwards, it can now have their sum.
                dialogue.note(Reveal(str(self._arbiter), call.name, call.tag, parties=request.parties))
            dialogue.commit(syncs=True)
        self._awaited = [position := self._awaited[0], position.next()]
        self._reply(position, reply, numbers, call.deadline)
        del self._awaited[0]

    def _reply(self, position: Position, reply: Reply, numbers: Any, deadline: float) -> None:
        label = replies_name(self._call.name), position.tag(self._call.tag)
        self._dialogue.send((encode(reply), numbers), *label, [self._arbiter], deadline)

    def _leave(self, reason: str, *, may_return: bool) -> None:
        """So that the arbiter does not wait for us."""
        with suppress(FederationError):
            for position in self._awaited:
                self._reply(position, Absent(self._incarnation, reason, may_return, has_left=True), None, -math.inf)

    def _conclude(self, update: Update, verdict: Verdict) -> bool:
        dialogue, call, reason = self._dialogue, self._call, None
        counted = list(map(as_reason, verdict.counted))
        if not (is_counted := str(dialogue.config.party) in counted):
            reason, detail = as_reason(verdict.reason), ""
            if verdict.layout:
                detail = f": {update.layout.difference_from(Layout.decode(verdict.layout))}"
            log.warning("%s", FederationError(f"this site was not counted: {reason}{detail}", *self._about))
        if counted:
            dialogue.remember(self.subject, encode(Pledge(is_counted=is_counted)))
            dialogue.forget(self._arbiter, self._asks)
        dialogue.note(
            Sum(str(self._arbiter), call.name, call.tag, parties=counted, masked=self._is_masked, reason=reason)
        )
        dialogue.commit()
        return is_counted

    @property
    def _about(self) -> tuple[Party, str, str]:
        return self._arbiter, self._call.name, self._call.tag
