"""Setting a relay up, running it and stopping it."""

import os
import shlex
import signal
import ssl
import stat

import pytest

import federation
from federation.relay.certificates import make_certificate
from tests.backends.test_conformance import read, send
from tests.cli.conftest import start  # noqa: F401
from tests.cli.helpers import assert_fails, fedbus, finish
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, noise
from tests.relay.helpers import metrics, open_raw, page, topic_of
from tests.testbed.servers import free_port, is_listening, wait_until


def test_four_organisations_need_a_command_each_and_two_more(tmp_path, start):  # noqa: F811
    parties, port = [f"site:{number}" for number in range(4)], free_port()
    keys = [fedbus("keygen", tmp_path / f"{party.replace(':', '-')}.key").stdout.strip() for party in parties]
    listed = ",".join(map("=".join, zip(parties, keys, strict=True)))
    said = fedbus("init", tmp_path, "--parties", listed, "--relay", f"https://127.0.0.1:{port}/").stdout
    assert stat.S_IMODE((tmp_path / "relay.key").stat().st_mode) == 0o600
    relay = start(*shlex.split(said.partition("Start the relay with: fedbus ")[2].splitlines()[0]))
    assert relay.stdout.readline() == f"Serving 4 parties at https://127.0.0.1:{port}\n"
    feds = [federation.connect(file) for file in sorted(tmp_path.glob("site-*.yaml"))]
    for fed in feds:
        fed.remote(str(fed.party), "hello", 0, fed.parties())
    for fed in feds:
        assert fed.get("hello", 0, fed.parties()) == list(map(str, fed.parties()))
    for fed in feds:
        fed.close()
    relay.terminate()
    assert (ended := finish(relay)).returncode == 0
    assert "WARNING" not in ended.stderr


def test_the_certificate_of_init_passes_strict_checks_and_is_no_authority(relay_node):
    context = ssl.create_default_context(cafile=relay_node.ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    assert context.cert_store_stats()["x509_ca"] == 0
    plain = open_raw(type("Plain", (), {"port": relay_node.port, "url": "http:"}))
    with context.wrap_socket(plain, server_hostname="localhost") as secured:
        assert secured.version() == "TLSv1.3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fedbus("init", folder := tmp_path_factory.mktemp("job"), "--parties", "a:1,b:2")
    (folder / "keyless.yaml").write_text("parties: [a:1]")
    (folder / "replicated.yaml").write_text("broker: {url: 'amqp://localhost', mode: replication}")
    (folder / "one.pem").write_text(make_certificate("localhost")[0])
    (folder / "other.key").write_text(make_certificate("localhost")[1])
    return folder


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("relay federation.yaml --listen 0.0.0.0:1", "listening on 0.0.0.0 needs TLS"),
        ("relay federation.yaml --listen [::]:1", "listening on :: needs TLS"),
        ("relay federation.yaml --listen 8443", "--listen: expected HOST or HOST:PORT"),
        ("relay federation.yaml --listen localhost:99999", "--listen: expected HOST or HOST:PORT"),
        ("relay federation.yaml --listen localhost:{used}", "cannot listen on localhost:.*in use"),
        ("relay federation.yaml --cert one.pem --key other.key", "expected a certificate and its own key"),
        ("relay federation.yaml --cert absent.pem", "cannot read absent.pem"),
        ("relay federation.yaml --quota 1KiB", "--quota: expected at least"),
        ("relay federation.yaml --keep-for soon", "--keep-for: expected a duration"),
        ("relay federation.yaml --broker https://localhost", "stands in front of RabbitMQ, Pulsar or"),
        ("relay federation.yaml --broker replicated.yaml", "remove mode"),
        (
            "relay federation.yaml --listen localhost:0 --broker amqp://a:s3cret@localhost:{free}",
            "cannot use the broker",
        ),
        ("relay federation.yaml --listen localhost:0 --state-dir one.pem/state", "cannot write in .*give --state-dir"),
        ("relay keyless.yaml", "a:1 has none"),
        ("relay absent.yaml", "cannot be read"),
        ("init new --parties a:1 --relay 0.0.0.0", "by which the parties reach it"),
        ("init new --parties a:1 --relay http://host", "--relay: expected HOST"),
        ("init new --parties a:1 --relay a..b", "--relay: expected HOST"),
        ("init new --parties a:1 --relay host --broker amqp://host", "not both"),
    ],
)
def test_a_wrong_command_says_why(folder, relay_node, command, complaint):
    run = fedbus(*command.format(used=relay_node.port, free=free_port()).split(), cwd=folder)
    assert_fails(run, complaint)
    assert "s3cret" not in run.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_what_was_confirmed_and_not_taken_outlasts_the_relay(job_at, start_relay, number):
    job = job_at(start_relay())
    messages, topic = [os.urandom(size) for size in (1, 3 * MIB, 100)], topic_of(job, HOST)
    send(job.log_in(GUEST), topic, *messages)
    assert read(job.log_in(HOST), topic, take=lambda message: False)() == messages[0]
    os.kill(job.node.pid, number)
    wait_until(lambda: not is_listening(job.node.port), "the relay to stop")
    if number == signal.SIGTERM:
        wait_until(lambda: job.node.log().endswith("Stopped. Messages that wait are kept.\n"), "its last words")
    job.node.kill()
    job.node.start()
    next_message = read(job.log_in(HOST), topic)
    assert [next_message() for _ in messages] == messages


@on("rabbitmq", "pulsar")
def test_parties_meet_through_different_relays_and_move_when_one_is_killed(job_at, start_relay, deployment):
    job, other = job_at(start_relay("--broker", deployment.url)), start_relay("--broker", deployment.url)
    other.admit([job.member(GUEST), job.member(HOST)])
    (both := job.folder / "both.pem").write_text(job.node.ca.read_text() + other.ca.read_text())
    urls = [job.node.url, other.url]
    guest = job.connect(GUEST, broker={"url": urls, "tls": {"ca": both}})
    host = job.connect(HOST, broker={"url": urls[::-1], "tls": {"ca": both}})
    assert [metrics(node)["logins"] for node in (job.node, other)] == [1, 1]
    for tag in range(2):
        guest.remote(noise(5 * MIB, tag), "value", tag, HOST)
        job.node.kill()
        assert (host.get("value", tag, GUEST)[0] == noise(5 * MIB, tag)).all()


def test_metrics_need_the_token_and_name_nobody(job_at, start_relay):
    job = job_at(start_relay())
    send(job.log_in(GUEST), topic_of(job, HOST), bytes(5000))
    assert [page(job.node, "/metrics", *headers)[0] for headers in ([], ["Authorization: Bearer \xe9"])] == [403, 403]
    expected = {"stored_bytes_total": 5000, "charged_bytes": 5000, "logins": 1, "parties": 2, "refusals_total": 2}
    assert expected.items() <= metrics(job.node).items()
    assert stat.S_IMODE((job.node.bus.parent / "metrics.token").stat().st_mode) == 0o600


def test_health_follows_the_broker(start_relay, rabbitmq, proxy_to):
    line = proxy_to(rabbitmq.url)
    node = start_relay("--broker", line.url)
    assert page(node, "/health")[0] == 200
    line.go_down()
    wait_until(lambda: page(node, "/health")[0] == 503, "the relay to notice")
    line.come_back()
    wait_until(lambda: page(node, "/health")[0] == 200, "the relay to recover")


def test_a_renewed_certificate_is_used_without_a_restart(start_relay):
    node = start_relay()
    for name, text in zip(("relay.pem", "relay.key"), make_certificate("localhost"), strict=True):
        (node.folder / name).write_text(text)

    def is_trusted():
        try:
            return page(node, "/health")[0] == 200
        except ssl.SSLCertVerificationError:
            return False

    wait_until(is_trusted, "the new certificate", pause=0.2)
