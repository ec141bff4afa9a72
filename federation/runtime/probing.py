"""Tries a party's broker and asks after its peers, reading no topic but the one kept for that."""

import queue
import secrets
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from federation.config import Config
from federation.config.key_file import load_keys
from federation.errors import BrokerError, ConfigError, CorruptDataError
from federation.party import Party
from federation.protocol.core import shared_settings
from federation.runtime.addressing import Topics, nodes_of, open_any
from federation.wire.envelope import VERSION, Envelopes, message_capacity, version_mismatch
from federation.wire.frames import Lane, Probe, Profile, as_reason, encode_frame
from mq_backends import Backend, BackendError, Settings, Topic, TopicBusyError
from mq_backends.base import Risk

_ASKING_SECONDS = 0.5
_ECHO_SECONDS, _TRIAL_BYTES = 15.0, 64 << 10


@dataclass
class PeerFinding:
    settings: dict[str, str] | None = None
    """Its `shared_settings`, if it answered."""
    mismatch: str | None = None
    """Why its answer could not be opened, if it could not."""
    link: str | None = None
    """What the broker says of the way to a peer that did not answer."""


@dataclass
class Findings:
    round_trip_seconds: float
    size_problem: str | None = None
    peers: dict[Party, PeerFinding] = field(default_factory=dict)
    risks: list[Risk] | None = None
    review_problem: str | None = None
    nodes: int = 1


def probe(config: Config, seconds: float) -> Findings:
    """Waits that long for the peers. Raises `BrokerError` if we cannot log in, link, publish or consume."""
    try:
        with closing(open_any([_with_own_links(node, config) for node in nodes_of(config)])) as backend:
            return _Prober(config, backend).run(seconds)
    except TopicBusyError:
        raise ConfigError(f"another check of {config.party} is running in this session") from None
    except BackendError as error:
        raise BrokerError(f"cannot use the broker at {config.broker.address}: {error}") from None


def _with_own_links(settings: Settings, config: Config) -> Settings:
    """We make links of our own, since removing the job's could cut it off."""
    if not (replication := settings.replication) or not replication.manage_links:
        return settings
    asked = {Topics(config.session)[party, lane] for party in config.everyone for lane in (Lane.CONTROL, Lane.PROBE)}
    far_topics = [replace(topic, is_occasional=True) for topic in replication.far_topics if topic in asked]
    return replace(
        settings, replication=replace(replication, owner=f"{replication.owner}-probe", far_topics=far_topics)
    )


class _Prober:
    def __init__(self, config: Config, backend: Backend) -> None:
        self._config, self._backend, self._topics = config, backend, Topics(config.session)
        self._own = self._topics[config.party, Lane.PROBE]
        incarnation = secrets.token_bytes(16)
        self._envelopes = Envelopes(config.session, config.party, config.everyone, incarnation, load_keys(config))
        self._profile = encode_frame(Profile(shared_settings(config)))
        self._received: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def run(self, seconds: float) -> Findings:
        self._backend.subscribe(self._own, self._take)
        try:
            self._echo(16)  # The first opens the way.
            findings = Findings(self._echo(16), peers=self._ask_peers(seconds))
            findings.nodes = max(len(self._config.broker.url), self._backend.count_nodes())
            try:
                lanes = Lane.CONTROL, Lane.DATA
                topics = [self._topics[party, lane] for party in self._config.everyone for lane in lanes]
                findings.risks = self._backend.review(topics)
            except BackendError as error:
                findings.review_problem = str(error)
            try:
                largest = message_capacity(self._config.max_message_size)
                trial = min(largest, _TRIAL_BYTES)  # It shows how long a slow line needs.
                self._echo(largest, _ECHO_SECONDS + 3 * self._echo(trial) * largest / trial)
            except BackendError as error:
                findings.size_problem = str(error)
            return findings
        finally:
            with suppress(BackendError):
                self._backend.remove([self._own])

    def _take(self, message: bytes) -> bool:
        self._received.put(message)
        return True

    def _echo(self, size: int, seconds: float = _ECHO_SECONDS) -> float:
        message, began = secrets.token_bytes(size), time.monotonic()
        self._backend.publish(self._own, message, keep=True)
        while time.monotonic() - began < seconds:
            if message in self._arrivals():
                return time.monotonic() - began
        problem = f"a message of {size:,} bytes did not come back in {seconds:.0f} s"
        raise BackendError(self._backend.diagnose(self._own) or problem)

    def _ask_peers(self, seconds: float) -> dict[Party, PeerFinding]:
        peers = [party for party in self._config.everyone if party != self._config.party]
        found: dict[Party, PeerFinding] = {}
        began, asked_at = time.monotonic(), -_ASKING_SECONDS
        while (silent := [party for party in peers if party not in found]) and time.monotonic() - began < seconds:
            if time.monotonic() - asked_at >= _ASKING_SECONDS:
                asked_at = time.monotonic()
                for party in silent:
                    for question in self._questions(party, is_late=asked_at - began >= seconds / 2):
                        self._backend.publish(self._way_to(party), question, keep=False)
                    self._greet(party, [Probe()])
            for message in self._arrivals():
                found |= self._read(message)
        found |= {party: PeerFinding(link=self._backend.diagnose(self._way_to(party))) for party in silent}
        return {party: found[party] for party in peers}

    def _questions(self, party: Party, *, is_late: bool) -> list[bytes]:
        """With several keys we try each. A preamble could move the peer to one that our running job has yet to load."""
        envelopes = self._envelopes
        if not is_late and envelopes.keyring and len(envelopes.keyring.own) > 1:
            return [envelopes.wrap_optional(party, Probe(), key) for key in envelopes.keyring.own]
        return [envelopes.wrap(party, [encode_frame(Probe())])]

    def _greet(self, party: Party, more: list[Probe]) -> None:
        """For the peer's own doctor, if one runs. It learns our newest key in memory only, so a preamble is safe."""
        frames = [self._profile, *map(encode_frame, more)]
        preamble = self._envelopes.preamble(party, Lane.PROBE, time.monotonic(), keep=False)
        for message in [*preamble, self._envelopes.wrap(party, frames)]:
            self._backend.publish(self._topics[party, Lane.PROBE], message, keep=False)

    def _way_to(self, party: Party) -> Topic:
        return replace(self._topics[party, Lane.CONTROL], is_occasional=True)

    def _read(self, raw: bytes) -> dict[Party, PeerFinding]:
        try:
            message = self._envelopes.unwrap_and_learn(raw)
        except (ConfigError, CorruptDataError) as error:
            return {error.peer: PeerFinding(mismatch=error.args[0])} if error.peer else {}
        match message.frames:
            case _ if message.version != VERSION:
                return {message.sender: PeerFinding(mismatch=version_mismatch(message.version))}
            case [(Profile(settings), _), *more]:
                if more:  # It is a doctor too, and our own greetings may have come before it listened.
                    self._greet(message.sender, [])
                return {message.sender: PeerFinding({as_reason(key): as_reason(settings[key]) for key in settings})}
        return {}

    def _arrivals(self) -> Iterable[bytes]:
        self._backend.check()
        try:
            return [self._received.get(timeout=0.1)]
        except queue.Empty:
            return []
