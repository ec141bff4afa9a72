"""Sees what connections hand to their backends and get from them, whether the broker is real or in memory."""

from functools import cached_property

from federation.config import load_config
from federation.config.key_file import load_keys
from federation.party import as_party
from federation.runtime.addressing import Topics
from federation.runtime.system import System
from federation.wire.envelope import Envelopes
from federation.wire.frames import Lane, Patch, Small, ValueFrame
from federation.wire.notices import is_notice
from federation.wire.sharing import is_shared


class Tapped:
    """A message on a topic. It is opened, with its receiver's keys, only if a test looks inside."""

    def __init__(self, tap, topic, raw):
        self._tap, self.topic, self.raw = tap, topic, raw

    @property
    def receiver(self):
        return self._tap.address_of(self.topic)[0]

    @property
    def lane(self):
        return self._tap.address_of(self.topic)[1]

    @cached_property
    def opened(self):
        """None for a notice or a shared payload, which have no frames."""
        if is_notice(self.raw) or is_shared(self.raw):
            return None
        return self._tap.envelopes_of(self.receiver).unwrap(self.raw)

    @property
    def frames(self):
        return [frame for frame, _ in self.opened.frames] if self.opened else []

    @property
    def kinds(self):
        return list(map(type, self.frames))

    @property
    def values(self):
        """How many values it carries, in whole or in part."""
        frames = [frame.header if isinstance(frame, Small) else frame for frame in self.frames]
        return len({frame.attempt for frame in frames if isinstance(frame, ValueFrame | Patch)})


def unaltered(message):
    return [message.raw]


def dropping(is_lost):
    return lambda message: [] if is_lost(message) else [message.raw]


class Tap:
    def __init__(self, job, alter=unaltered):
        self._job, self._envelopes = job, {}
        self.alter = alter
        """From a message to the bytes that are really published. It may be replaced at any time."""
        self.before_reading = lambda message: None
        self.sent = []
        """As the connections made them, before `alter`."""

    @property
    def sizes(self):
        return [len(message.raw) for message in self.sent]

    @property
    def kinds(self):
        return [kind for message in self.sent for kind in message.kinds]

    def install(self, patch=setattr):
        """For the connections that this process opens from now on, and not for an engine's workers."""
        set_up = System.__init__

        def set_up_tapped(system, *arguments, **options):
            set_up(system, *arguments, **options)
            open_backend = system.open_backend
            system.open_backend = lambda settings: self.attach(open_backend(settings))

        patch(System, "__init__", set_up_tapped)
        return self

    def attach(self, backend):
        publish, share, subscribe = backend.publish, backend.share, backend.subscribe

        def tapped_publish(topic, raw, *, keep):
            for each in self._pass(topic, raw):
                publish(topic, each, keep=keep)

        def tapped_share(topics, raw):
            for each in self._pass(topics[0], raw):
                share(topics, each)

        def tapped_subscribe(topic, handler, **options):
            def read(raw):
                self.before_reading(Tapped(self, topic, raw))
                return handler(raw)

            subscribe(topic, read, **options)

        backend.publish, backend.share, backend.subscribe = tapped_publish, tapped_share, tapped_subscribe
        return backend

    def address_of(self, topic):
        topics = Topics(self._job.session)
        addresses = [(party, lane) for party in self._job.shared["parties"] for lane in Lane]
        return next((party, lane) for party, lane in addresses if topics[as_party(party), lane] == topic)

    def envelopes_of(self, party, incarnation=bytes(16)):
        """They open what the party gets, and wrap in its name."""
        if (party, incarnation) not in self._envelopes:
            config = load_config(self._job.config(party))
            envelopes = Envelopes(config.session, config.party, config.everyone, incarnation, load_keys(config))
            self._envelopes[party, incarnation] = envelopes
        return self._envelopes[party, incarnation]

    def _pass(self, topic, raw):
        self.sent.append(message := Tapped(self, topic, raw))
        return self.alter(message)
