"""What one party may have waiting."""

import threading

import pytest

from federation import BrokerError, ConfigError
from federation.relay import quota
from federation.relay.ledger import read_ledger
from federation.relay.quota import Quota
from federation.relay.store import Store
from federation.wire.frames import Lane
from mq_backends import BackendError, RefusedError, Settings, Topic
from tests.backends.test_conformance import read, send
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.relay.helpers import topic_of
from tests.testbed.servers import wait_until

OVER = "guest:9999 has messages of .* bytes waiting at the relay, and its --quota is 4,194,304"


@on("local", "rabbitmq", "pulsar")
def test_a_party_over_its_quota_is_refused_until_they_are_taken_at_any_relay(job_at, start_relay, deployment):
    """Pulsar has no admin API here."""
    arguments = "--quota", "4MiB", "--broker", deployment.url
    job, other = job_at(start_relay(*arguments)), start_relay(*arguments)
    topic, released = topic_of(job, HOST, Lane.DATA), threading.Event()
    (stuck := job.log_in(HOST)).subscribe(topic, lambda message: released.wait() and False)
    with pytest.raises(RefusedError, match=OVER):
        send(job.log_in(GUEST), topic, *[bytes(MIB)] * 6)
    send(job.log_in(GUEST), topic, b"it can still answer")
    send(job.log_in(HOST), topic_of(job, GUEST), bytes(MIB))
    released.set()
    stuck.close()
    other.admit([job.member(HOST)])
    next_message = read(reader := job.log_in(HOST, broker={"url": other.url, **other.settings}), topic)
    assert [len(next_message()) for _ in range(5)] == [MIB] * 4 + [19]
    reader.close()
    send(job.log_in(GUEST), topic, *[bytes(MIB)] * 3)


def test_a_restart_frees_no_quota_and_a_job_is_told_why(job_at, start_relay):
    job = job_at(start_relay("--quota", "4MiB"))
    send(job.log_in(GUEST), topic_of(job, HOST, Lane.DATA), *[bytes(MIB)] * 4)
    ledger = job.node.bus.parent / "ledger-1.json"
    wait_until(lambda: sum(batch.size for batch in read_ledger(ledger).batches.get(GUEST, ())) == 4 * MIB, "the ledger")
    job.node.kill()
    job.node.start()
    with pytest.raises(BrokerError, match=OVER), job.connect(GUEST) as guest:
        guest.remote(noise(MIB), "value", 0, HOST)


def test_a_value_larger_than_the_quota_reaches_receivers_that_are_at_work(job_at, start_relay):
    job = job_at(start_relay("--quota", "12MiB"))
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest, *hosts = (job.connect(party) for party in job.shared["parties"])
    for host in hosts:
        host.remote(None, "hello", 0, GUEST)
    guest.get("hello", 0, [HOST, HOST2])
    guest.remote(noise(30 * MIB), "value", 0, [HOST, HOST2])
    assert all((host.get("value", 0, GUEST)[0] == noise(30 * MIB)).all() for host in hosts)


class Bench:
    """A quota over a real embedded bus, with no wait for room."""

    def __init__(self, folder, limit):
        self.store = Store([Settings(url=folder.as_uri())])
        self.quota, self.bus = Quota(limit, self.store, dict, {}, {}), self.store.open()

    def charge(self, party, names, size, keep=True):
        self.quota.charge(party, tuple(names), size, keep=keep, before_waiting=lambda: None)

    def send(self, party, names, size):
        self.charge(party, names, size)
        for name in names:
            self.bus.publish(Topic(name), b"", keep=True)
        self.quota.on_stored(tuple(names))

    def take(self, name, count):
        loan = self.bus.borrow(Topic(name), count)
        for _ in range(count):
            loan.next(0).close()
        loan.settle(count)
        self.bus.release(Topic(name))

    def charged(self):
        self.quota.recount()
        return self.quota.charged_bytes


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "_PATIENCE_SECONDS", 0)
    return Bench(tmp_path, 10 * MIB)


def test_a_shared_message_is_charged_once_and_until_its_last_receiver_has_it(bench):
    bench.send("a:1", "xyz", MIB)
    bench.send("b:2", "x", 2 * MIB)
    assert bench.charged() == 3 * MIB
    bench.take("x", 1)
    bench.take("y", 1)
    assert bench.charged() == 3 * MIB
    bench.take("z", 1)
    assert bench.charged() == 2 * MIB
    bench.take("x", 1)
    assert bench.charged() == 0


def test_a_message_on_its_way_to_the_backend_is_not_taken_for_gone(bench):
    bench.charge("a:1", "x", MIB)
    assert bench.charged() == MIB
    bench.quota.on_stored(("x",))
    assert bench.charged() == 0


def test_one_stuck_receiver_among_many_does_not_use_up_the_senders_places(bench, monkeypatch):
    monkeypatch.setattr(quota, "MOST_PLACES", 1000)
    others = [f"site{number}" for number in range(50)]
    for number in range(30):
        bench.send("a:1", ["stuck", *others[:number], *others[number + 1 :]], 20_000)
        for name in {*others} - {others[number]}:
            bench.take(name, 1)
    assert bench.charged() == 30 * 20_000


@pytest.mark.parametrize(
    ("limit", "complaint"), [("MOST_MESSAGES", "16 messages waiting"), ("MOST_PLACES", "too many topics")]
)
def test_counts_are_limited_as_well_as_bytes(bench, monkeypatch, limit, complaint):
    monkeypatch.setattr(quota, limit, 16)
    with pytest.raises(RefusedError, match=complaint):  # noqa: PT012
        for number in range(17):
            bench.send("a:1", [f"topic{number}"], 20_000)


def test_a_party_leaves_the_others_half_of_the_disk(bench, monkeypatch):
    monkeypatch.setattr(bench.store, "free_bytes", lambda: 6 * MIB - bench.quota.charged_bytes)
    bench.quota.look_at_disk()
    for _ in range(3):
        bench.send("a:1", "x", MIB)
        bench.quota.look_at_disk()
    with pytest.raises(BackendError, match="the relay's disk has room for only 3,145,728") as caught:
        bench.charge("a:1", "x", MIB, keep=False)
    assert not isinstance(caught.value, RefusedError)
    bench.send("b:2", "y", MIB)


@pytest.mark.parametrize(("text", "complaint"), [('{"version": 2, "counts": 1}', "later release"), ("{", "damaged")])
def test_a_ledger_that_cannot_be_read_is_named(tmp_path, text, complaint):
    (file := tmp_path / "ledger-1.json").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        read_ledger(file)


def test_a_ledger_of_version_1_opens(tmp_path):
    text = '{"version":1,"ever_listed":["a:1"],"batches":{"a:1":[[{"x":2},8192,2]]},"counts":{"x":[2,1]}}'
    (file := tmp_path / "ledger-1.json").write_text(text)
    ledger = read_ledger(file)
    assert (ledger.ever_listed, ledger.counts["x"].taken, ledger.batches["a:1"][0].size) == (["a:1"], 1, 8192)
