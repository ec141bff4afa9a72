"""Abandoned sessions are removed, and no others."""

import json
import secrets

import pytest

from federation.party import as_party
from federation.relay import sessions
from federation.relay.members import topics_of
from federation.relay.sessions import Sessions
from federation.relay.store import Store
from mq_backends import RefusedError, Settings, Topic
from tests.backends.test_conformance import send
from tests.deployments import on
from tests.jobs import GUEST, HOST
from tests.relay.helpers import metrics, topic_of, waiting
from tests.testbed.servers import wait_until

DAY = 86400
A, B = LISTED = as_party("a:1"), as_party("b:2")


class World:
    """Relays on one backend, with a clock that the test moves."""

    def __init__(self, deployment):
        self.deployment, self.now, self.session = deployment, 1e9, f"t{secrets.token_hex(6)}"
        self.store = Store([Settings(url=deployment.url, **deployment.settings)])
        self.backend, self.topic = self.store.open(), topics_of(self.session, [B])[0][1]

    def relay(self):
        return Sessions(self.store, 7 * DAY, lambda: self.now)

    def removed_after(self, days, relay):
        self.now += days * DAY
        relay.sweep((removed := []).extend)
        return self.topic in removed


@pytest.fixture
def world(deployment, monkeypatch):
    monkeypatch.setattr(sessions, "LEASES", Topic(f"fedbus-leases-{secrets.token_hex(6)}"))
    yield (world := World(deployment))
    world.backend.close()
    world.store.close()


@on("local", "rabbitmq", "pulsar")
def test_a_session_lasts_while_any_relay_uses_it_and_any_relay_removes_it(world):
    first, second = world.relay(), world.relay()
    first.use(world.session, A, LISTED)
    send(sender := world.store.open(), world.topic, b"waiting")
    sender.close()
    assert not world.removed_after(6, first)
    second.use(world.session, A, LISTED)
    assert not world.removed_after(6.9, first)
    assert world.store.count_waiting(world.topic.name) == 1
    assert world.removed_after(0.6, first)
    assert world.deployment.topics(world.session) == []
    assert not world.removed_after(1, second)


@on("local")
def test_a_session_that_is_read_straight_from_the_backend_stays(world):
    (relay := world.relay()).use(world.session, A, LISTED)
    world.backend.subscribe(world.topic, bool)
    assert not world.removed_after(8, relay)
    world.backend.release(world.topic)
    assert world.removed_after(0, relay)


@on("local")
def test_parties_may_come_back_to_a_relay_that_was_down_for_long(world):
    world.relay().use(world.session, A, LISTED)
    world.now += 30 * DAY
    assert not world.removed_after(0, restarted := world.relay())
    assert world.removed_after(0.01, restarted)


@on("local")
def test_the_topics_of_a_party_that_was_removed_meanwhile_go_too(world):
    (relay := world.relay()).use(world.session, A, LISTED)
    relay.use(world.session, A, (A,))
    assert world.removed_after(8, relay)


@on("local")
@pytest.mark.parametrize("version", [1, 2])
def test_a_lease_of_version_1_is_honoured_and_a_later_one_is_left_alone(world, version):
    lease = {"version": version, "session": world.session, "parties": ["b:2"], "until": world.now + DAY}
    send(world.backend, sessions.LEASES, b"\xff", json.dumps(lease).encode())
    assert not world.removed_after(0.5, relay := world.relay())
    assert world.removed_after(1, relay) == (version == 1)
    assert world.store.count_waiting(sessions.LEASES.name) == version - 1


@on("local")
def test_a_party_begins_only_so_many_sessions_at_a_time(world, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_SESSIONS", 2)
    relay = world.relay()
    for session, party in ("one", A), ("two", A), ("one", A), ("three", B), ("three", A):
        relay.use(session, party, LISTED)
    with pytest.raises(RefusedError, match="a:1 has begun 2 sessions"):
        relay.use("four", A, LISTED)
    world.removed_after(8, relay)
    relay.use("four", A, LISTED)


def test_a_relay_keeps_a_session_for_as_long_as_a_login_lasts(job_at, start_relay):
    job = job_at(start_relay("--keep-for", "1s"))
    topics = topic_of(job, HOST), topic_of(job, HOST, session="abandoned")
    send(job.log_in(GUEST), topics[0], b"in use")
    send(gone := job.log_in(GUEST, session="abandoned"), topics[1], b"left")
    gone.close()
    wait_until(lambda: metrics(job.node)["removed_sessions_total"], "a session to be removed")
    assert [waiting(job.node, topic) for topic in topics] == [1, 0]
