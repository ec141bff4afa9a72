"""Who may log in, and what a login may do."""

import http.server
import threading
from collections import defaultdict

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import federation
from federation import BrokerError, ConfigError
from federation.config import load_config
from federation.config.key_file import read_key_file, rotate_key_file
from federation.party import as_party
from federation.relay.login import Shared
from federation.relay.logins import Logins
from federation.relay.members import Members
from federation.wire.frames import Lane
from federation.wire.keys import PrivateKey
from mq_backends import BackendError, RefusedError, Topic
from mq_backends.https.connection import Connection
from mq_backends.https.proofs import Claim, SignedClaim
from mq_backends.https.protocol import VERSION, VERSION_HEADER
from tests.backends.test_conformance import read, send
from tests.cli.helpers import party_file
from tests.cli.test_doctor import assert_only_failure, doctor
from tests.jobs import GUEST, HOST, HOST2
from tests.relay.helpers import ask_raw, metrics, topic_of, waiting
from tests.testbed.relay import write_members
from tests.testbed.servers import wait_until


@pytest.fixture
def job(job_at, relay_node):
    return job_at(relay_node)


@pytest.mark.parametrize("party", [GUEST, "spy:1"])
def test_an_unlisted_key_is_told_at_once_and_learns_nothing_of_the_list(job, party):
    parties = [job.member(party, key_owner="spy"), job.member(HOST)]
    settings = {"parties": parties, "private_key": job.key_file("spy"), "timeouts": {"connect": 3600}}
    with pytest.raises(BrokerError, match="the relay's file does not list this party with this key; `fedbus doctor`"):
        job.connect(party, **settings)
    assert job.deployment.topics(job.session) == []


def test_a_party_reads_and_removes_only_its_own_topics_of_its_session(job):
    theirs = topic_of(job, HOST)
    send(job.log_in(GUEST), theirs, b"private")
    for topic in theirs, topic_of(job, GUEST, session="other"), Topic("fedbus-relay-leases"), Topic("../bus"):
        with pytest.raises(RefusedError, match="is not a topic of guest:9999"):
            job.log_in(GUEST).subscribe(topic, bool)
        with pytest.raises(RefusedError, match="is not a topic of guest:9999"):
            job.log_in(GUEST).remove([topic_of(job, GUEST), topic])
    assert read(job.log_in(HOST), theirs)() == b"private"


@pytest.mark.parametrize("name", ["never listed", "other session", "fedbus-relay-leases", "../escape"])
def test_a_party_writes_only_to_listed_parties(job, name):
    named = {"never listed": topic_of(job, "nobody:1"), "other session": topic_of(job, HOST, session="other")}
    topic, guest = named.get(name, Topic(name)), job.log_in(GUEST)
    before = metrics(job.node)["stored_messages_total"]
    send(guest, topic, b"dropped", keep=False)
    assert guest.diagnose(topic) == "the relay's file does not list it"
    told = {}
    guest.on_dropped = told.__setitem__
    send(guest, topic, b"dropped, with a word")
    assert list(told) == [topic.name]
    assert "`fedbus member remove`" in told[topic.name].remedy
    assert metrics(job.node)["stored_messages_total"] == before


def test_a_recording_is_of_no_use_later_or_elsewhere(job_at, start_relay, monkeypatch):
    job, other = job_at(start_relay(tls=False)), start_relay(tls=False)
    other.admit([job.member(GUEST), job.member(HOST)])
    recorded, original = defaultdict(bytes), Connection.putrequest

    def begin(connection, method, url, **options):
        connection.url = url
        original(connection, method, url, **options)

    def record(connection, data, send=Connection.send):
        recorded[connection.url] += bytes(data)
        send(connection, data)

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "putrequest", begin)
        patch.setattr(Connection, "send", record)
        (guest := job.log_in(GUEST)).subscribe(topic := topic_of(job, GUEST), lambda message: False)
        send(guest, topic_of(job, HOST), b"once")
        guest.release(topic)
    requests = [recorded[url] for url in ("/login", f"/subscribe?topic={topic.name}", "/publish?offset=0")]
    proof = requests[1].split(b"Fedbus-Proof: ")[1].split()[0]
    login, _, code = proof.split(b".")
    requests += [requests[1].replace(b"/subscribe", b"/remove"), requests[1].replace(proof, login + b".999." + code)]
    for node in job.node, other:
        assert [ask_raw(node, request)[0] for request in requests] == [503] * len(requests)
    assert [metrics(node)["logins_total"] for node in (job.node, other)] == [1, 0]
    send(guest, topic_of(job, HOST), b"still logged in")
    assert waiting(job.node, topic_of(job, HOST)) == 2


def test_a_challenge_is_good_for_a_minute_and_for_the_claim_that_was_signed(tmp_path):
    key, now = PrivateKey.generate(), [1000.0]
    write_members(file := tmp_path / "f.yaml", [{"role": "a", "id": "1", "public_key": str(key.public)}])
    logins = Logins(None, None, Shared(Members(file), None, None, None), lambda: now[0])

    def signed(**changes):
        claim = Claim(logins.challenge(), X25519PrivateKey.generate().public_key().public_bytes_raw(), "s", "a:1", 30.0)
        return SignedClaim(msgspec.structs.replace(claim, **changes), {key.public.hint: key.sign(claim.form)})

    for change in {"session": "other"}, {"exchange_key": bytes(32)}, {"challenge": logins.challenge()}:
        with pytest.raises(RefusedError):
            logins.identify(signed(**change))
    prompt, late = signed(), signed()
    now[0] += 59
    assert logins.identify(prompt) == (as_party("a:1"), key.public)
    now[0] += 2
    logins.tidy()
    for each in prompt, late:
        with pytest.raises(BackendError, match="used, too old"):
            logins.identify(each)


def test_the_others_go_on_when_a_party_is_removed(job_at, start_relay, caplog):
    job = job_at(start_relay())
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest, host, removed = job.connect(GUEST), job.connect(HOST), job.log_in(HOST2)
    write_members(job.node.file, [job.member(GUEST), job.member(HOST)])
    wait_until(lambda: f"{HOST2} is removed" in job.node.log(), "the relay to follow its file")
    with pytest.raises(BackendError):
        send(removed, topic_of(job, GUEST, Lane.PROBE), b"too late")
    guest.remote("model", "model", 0, [HOST, HOST2])
    assert host.get("model", 0, GUEST) == ["model"]
    wait_until(lambda: f"what we send {HOST2} stays" in caplog.text, "the sender's warning")
    guest.close()
    assert waiting(job.node, topic_of(job, HOST2)) == waiting(job.node, topic_of(job, GUEST, Lane.PROBE)) == 0


def test_a_party_that_the_relay_never_listed_holds_up_no_other_and_loses_nothing(job_at, start_relay):
    job = job_at(start_relay())
    listed = {"parties": [job.member(GUEST), job.member(HOST), job.member(HOST2, key_owner=HOST2)]}
    guest, host = job.connect(GUEST, **listed), job.connect(HOST, **listed)
    for party in HOST2, HOST:
        guest.remote(party, "value", 0, party)
    assert host.get("value", 0, GUEST) == [HOST]
    with pytest.raises(BrokerError, match=f"file does not list it.*peer {HOST2}"):
        guest.close()
    assert_only_failure(doctor(job, **listed), f"peer {HOST2}", "the relay's file does not list it")
    job.member(HOST2)
    guest = job.connect(GUEST, **listed)
    assert job.connect(HOST2, **listed).get("value", 0, GUEST) == [HOST2]
    guest.close()


def test_a_rotated_key_logs_in_until_the_file_replaces_it_and_the_old_one_no_longer(job_at, start_relay):
    job = job_at(start_relay())
    listed = {"parties": [job.member(GUEST), job.member(HOST)]}
    (stolen := job.folder / "stolen.key").write_text(job.key_file(GUEST).read_text())
    configs = [job.config(GUEST, **listed, private_key=file) for file in (stolen, job.key_file(GUEST))]
    job.config = lambda is_owner: configs[is_owner]  # Which would otherwise list the newest key.
    rotate_key_file(job.key_file(GUEST))
    thief = job.log_in(False)
    job.log_in(True).close()
    job.member(GUEST)
    wait_until(lambda: f"{GUEST} has a new key" in job.node.log(), "the relay to follow its file")
    with pytest.raises(BackendError):
        thief.subscribe(topic_of(job, GUEST), bool)
    with pytest.raises(RefusedError, match="does not list this party with this key"):
        job.log_in(False)
    assert f"refused a login as {GUEST}" in job.node.log()
    job.log_in(True).subscribe(topic_of(job, GUEST), bool)


def test_a_job_logs_in_again_with_the_key_file_that_it_has_reloaded(job_at, start_relay):
    job = job_at(start_relay())
    host, moved = job.connect(HOST), job.folder / "moved.key"
    with federation.connect(party_file(job, GUEST)) as guest:
        party_file(job, GUEST, private_key=moved)
        job.key_file(GUEST).rename(moved)
        guest.reload()
        job.node.kill()
        job.node.start()
        guest.remote("again", "value", 0, HOST)
        assert host.get("value", 0, GUEST) == ["again"]


def test_a_file_that_is_broken_or_half_saved_removes_nobody(job, tmp_path, caplog):
    write_members(file := tmp_path / "f.yaml", both := [job.member(GUEST), job.member(HOST)])
    members, keys = Members(file), {as_party(each): read_key_file(job.key_file(each)).public for each in (GUEST, HOST)}
    for text in "parties: [", "", "parties: [guest:9999]":
        file.write_text(text)
        members.follow()
        assert members.keys == keys
    assert caplog.text.count("the parties stay as they were") == 3
    for listed in both[:1], both, both[:1]:
        write_members(file, listed)
        members.follow()
        assert members.keys == keys
    members.follow()
    assert list(members.keys) == [as_party(GUEST)]


@pytest.mark.parametrize(
    ("status", "version", "complaint"),
    [
        (200, VERSION + 1, "so we must upgrade fedbus"),
        (200, VERSION - 1, "so it must upgrade fedbus"),
        (200, None, r"what answers \(200\) is not a fedbus relay"),
        (302, None, r"what answers \(302\) is not a fedbus relay"),
        (502, None, r"a proxy on the way could not .* \(502\)"),
        (200, VERSION, "an answer of the relay was damaged"),
    ],
)
def test_what_is_not_our_relay_is_named(job, status, version, complaint):
    class Other(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(status)
            if version is not None:
                self.send_header(VERSION_HEADER, version)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(BrokerError, match=complaint):
            job.connect(GUEST, broker={"url": f"http://127.0.0.1:{server.server_port}"})


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("http://relay.example.org", "a relay on another machine needs https://"),
        ("https://user:s3cret@relay.example.org", "our key is the login"),
        ("https://relay example.org", "expected a relay's address"),
        ("https:///path", "expected a relay's address"),
    ],
)
def test_a_url_that_cannot_be_a_relay_is_refused_as_the_file_is_read(job, url, complaint):
    with pytest.raises(ConfigError, match=f"broker.url: .*{complaint}") as caught:
        load_config(job.config(GUEST, broker={"url": url}))
    assert "s3cret" not in str(caught.value)


def test_a_relay_needs_keys_even_if_the_file_says_unsealed(job):
    job.is_sealed = False
    with pytest.raises(ConfigError, match="a relay knows each party by its key"):
        job.connect(GUEST)
