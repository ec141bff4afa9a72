"""Lets listed parties in, finds the login that a request proves, and ends those that are silent or no longer listed."""

import hmac
import secrets
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from federation.errors import ConfigError
from federation.party import Party, as_party
from federation.relay import log
from federation.relay.login import Login, Shared
from federation.relay.request import BadRequestError, as_number, hung_up
from federation.relay.sessions import Sessions
from federation.relay.store import Store, behind_the_relay
from federation.wire.keys import PublicKey
from mq_backends import BackendError, RefusedError
from mq_backends.https.proofs import Challenge, Claim, Secret, SignedClaim

MOST_LOGINS = 256
"""Of one party at a time. Each task of Spark has one."""

_CHALLENGE_SECONDS, _LONGEST_SESSION_NAME = 60, 1000
_NONCE = struct.Struct(">d16s")


class Logins:
    def __init__(
        self, store: Store, sessions: Sessions, shared: Shared, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._store, self._sessions, self._shared, self._now = store, sessions, shared, now
        # Both end with the process, so no other relay takes a login that was meant for this one.
        self._exchange_key, self._nonce_key = X25519PrivateKey.generate(), secrets.token_bytes(32)
        self._began = now()
        self._lock = threading.Lock()
        self._logins: dict[str, Login] = {}
        self._counts: Counter[Party] = Counter()
        self._answered: dict[bytes, float] = {}
        """Nonces, each with the time at which it expires."""

    def open_ones(self) -> list[Login]:
        return [login for login in list(self._logins.values()) if not login.fault]

    def challenge(self) -> Challenge:
        """It leaves nothing behind, so strangers can ask for any number."""
        return self._challenge(_NONCE.pack(self._now() - self._began, secrets.token_bytes(16)))

    def identify(self, signed: SignedClaim) -> tuple[Party, PublicKey]:
        """The answer is the same whether or not the party is listed."""
        members, key = self._shared.members, None
        for is_last_try in False, True:
            with suppress(ConfigError):
                key = members.keys.get(party := as_party(signed.claim.party))
                if key and key.has_signed(signed.claim.form, signed.signatures.get(key.hint, b"")):
                    self._spend(signed.claim.challenge)
                    return party, key
            if not is_last_try:
                members.follow()  # It may have been added just now.
        if key:
            log.warning("refused a login as %s, which was not signed with its listed key", party)
        raise RefusedError("the login was refused: the relay's file does not list this party with this key")

    def admit(self, claim: Claim, party: Party, key: PublicKey) -> None:
        if len(claim.session) > _LONGEST_SESSION_NAME:
            raise RefusedError(f"a session's name has at most {_LONGEST_SESSION_NAME} characters")
        try:
            secret = Secret(claim, self._exchange_key, claim.exchange_key)
        except ValueError:
            raise BadRequestError("the exchange key is of no use") from None
        with ExitStack() as undo:
            undo.callback(self._count, party, -1)
            if self._count(party, 1) > MOST_LOGINS:
                raise BackendError(f"{party} has {MOST_LOGINS} logins at this relay, which is the most")
            self._sessions.use(claim.session, party, self._shared.members.keys)
            with behind_the_relay():
                backend = self._store.open()
            heartbeat = min(30.0, max(1.0, claim.heartbeat))
            self._logins[secret.login] = Login(party, claim.session, key, secret, heartbeat, backend, self._shared)
            undo.pop_all()
        self._shared.metrics.count("logins_total")
        log.info("%s logged in to session %.100r", party, claim.session)

    def find(self, proof: str, target: str) -> Login | None:
        name, number, _ = [*proof.split(".", 2), "", ""][:3]
        login = self._logins.get(name)
        if not (login and login.accepts(proof, as_number(number), target)):
            return None
        self._end_if_unlisted(login)
        return login

    def end_dead_reader(self, name: str) -> None:
        for login in self.open_ones():
            if login.reads(name) and login.seems_dead():
                login.end(BackendError("another connection of this party has taken its place"))

    def most_lent(self) -> dict[str, int]:
        """For each topic that is read here."""
        return {outlet.topic.name: outlet.most_lent for login in self.open_ones() for outlet in login.outlets()}

    def forget(self, login: Login) -> None:
        login.close()
        if self._logins.pop(login.name, None):
            self._count(login.party, -1)

    def tidy(self) -> None:
        readers = {request: login for login in self.open_ones() for request in login.requests()}
        for request in hung_up(readers):
            if hung_up(readers[request].requests()):  # That request may have ended meanwhile.
                log.info("%s has hung up", readers[request].party)
                readers[request].end(BackendError("a connection to the relay was lost"))
        for login in self.open_ones():
            self._end_if_unlisted(login)
            try:
                login.check()
            except BackendError as fault:
                login.end(BackendError(str(fault)))
        for login in [login for login in list(self._logins.values()) if login.deadline() < time.monotonic()]:
            self.forget(login)
        with self._lock:
            self._answered = {nonce: end for nonce, end in self._answered.items() if end >= self._now()}

    def renew_leases(self) -> None:
        for login in self.open_ones():
            self._sessions.use(login.session, login.party, self._shared.members.keys)

    def _end_if_unlisted(self, login: Login) -> None:
        if self._shared.members.keys.get(login.party) != login.key:
            login.end(BackendError("the relay's file no longer lists this party with this key"))

    def _challenge(self, content: bytes) -> Challenge:
        nonce = content + hmac.digest(self._nonce_key, content, "sha256")
        return Challenge(nonce, self._exchange_key.public_key().public_bytes_raw())

    def _spend(self, challenge: Challenge) -> None:
        nonce, ours = challenge.nonce, self._challenge(content := challenge.nonce[: _NONCE.size])
        with self._lock:
            is_ours = hmac.compare_digest(*map(msgspec.msgpack.encode, (challenge, ours)))
            end = self._began + _NONCE.unpack(content)[0] + _CHALLENGE_SECONDS if is_ours else -1
            if not is_ours or end < self._now() or nonce in self._answered:
                # A restart between the two requests has this effect too.
                raise BackendError("the login answers a challenge that is used, too old, or from another relay")
            self._answered[nonce] = end

    def _count(self, party: Party, change: int) -> int:
        with self._lock:
            self._counts[party] += change
            return self._counts[party]
