from dataclasses import asdict
from urllib.parse import quote

import pytest

from federation import BrokerError, PeerLostError
from mq_backends.rabbitmq import shovels
from tests.backends.test_rabbitmq import exchange
from tests.cli.test_doctor import assert_only_failure, doctor
from tests.deployments import Replicated
from tests.jobs import GUEST, HOST
from tests.testbed.certificates import Authority
from tests.testbed.rabbitmq import RabbitNode, TlsRabbitNode
from tests.testbed.servers import wait_until
from tests.testbed.squid import Squid


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"))
    nodes = [TlsRabbitNode(tmp_path_factory.mktemp("tls"), authority, ["localhost", "*.bank.test"]) for _ in range(2)]
    (names := nodes[0].folder / "inetrc").write_text(
        '{host, {127,0,0,1}, ["mq.bank.test"]}.\n{lookup, [file, native]}.\n'
    )
    nodes[0].environment["ERL_INETRC"] = str(names)
    try:
        for node in nodes:
            node.start()
        yield Replicated(nodes)
    finally:
        for node in nodes:
            node.kill()


@pytest.fixture
def tls(deployment):
    return asdict(deployment.servers[0].tls)


@pytest.fixture
def squid(deployment, tmp_path, monkeypatch):
    """Every connection is to go through it. Name it before `job`, so that it outlasts the parties."""
    ports = [port for node in deployment.servers for port in (node.port, node.admin_port)]
    squid = Squid(tmp_path / "squid", ports, login=("clinic", password := "p@ss: /%"))
    squid.start()
    for name in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", squid.url.replace("//", f"//clinic:{quote(password, safe='')}@"))
    yield squid
    squid.kill()


def by_address(url):
    return url.replace("localhost", "127.0.0.1")


def test_brokers_admin_apis_and_links_all_speak_tls(job, tls):
    guest, host = job.connect(GUEST, broker={"tls": tls}), job.connect(HOST, broker={"tls": tls})
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


def test_an_unknown_authority_or_a_missing_certificate_is_refused(job, tls):
    with pytest.raises(BrokerError, match="certificate verify failed"):
        job.connect(GUEST, broker={"tls": tls | {"ca": None}})
    with pytest.raises(BrokerError, match="cannot use the broker at amqps://"):
        job.connect(GUEST, broker={"tls": {"ca": tls["ca"]}})


@pytest.mark.parametrize("key", ["url", "admin_url"])
def test_host_names_are_verified_unless_that_is_turned_off(job, tls, key):
    address = {key: by_address(job.deployment.broker_for("9999")[key])}
    with pytest.raises(BrokerError, match="mismatch"):
        job.connect(GUEST, broker={"tls": tls, **address})
    guest = job.connect(GUEST, broker={"tls": tls | {"verify_hostname": False}, **address})
    exchange(guest, job.connect(HOST, broker={"tls": tls}))


def test_a_link_verifies_the_far_brokers_name(job, tls):
    routes = {"10000": by_address(job.deployment.servers[1].route)}
    guest = job.connect(GUEST, broker={"tls": tls, "routes": routes}, timeouts={"join": 3, "peer": 3})
    guest.remote(1, "value", 0, HOST)
    with pytest.raises(PeerLostError, match="link to id 10000"):
        guest.flush()
    assert not [name for name in job.deployment.servers[1].topics() if job.session in name]


def test_a_link_from_rabbitmq_3_trusts_the_systems_authorities_and_no_other(job, tls, tmp_path, monkeypatch, request):
    near, far = RabbitNode(tmp_path / "near", version="3.13"), job.deployment.servers[1]
    request.addfinalizer(near.kill)
    near.start()
    job.deployment, without_ca = Replicated([near, far]), {"tls": tls | {"ca": None}}
    guest = job.connect(GUEST, broker=without_ca, timeouts={"join": 2})
    with pytest.raises(PeerLostError, match=r"link to id 10000 .*likely .* broker\.tls\.ca"):
        guest.get("value", 0, HOST)
    assert not [name for name in far.topics() if job.session in name]
    guest.destroy()
    monkeypatch.setattr(shovels, "_SYSTEM_AUTHORITIES", [*shovels._SYSTEM_AUTHORITIES, str(tls["ca"])])
    guest, host = job.connect(GUEST, broker=without_ca), job.connect(HOST, broker={"tls": tls})
    exchange(guest, host)
    guest.destroy()
    host.destroy()


def test_doctor_finds_why_a_link_is_down(job, tls):
    routes = {"10000": job.deployment.servers[1].route.replace("guest:guest", "guest:s3cret")}
    checks = doctor(job, broker={"tls": tls, "routes": routes})
    assert_only_failure(checks, "link to 10000", "tried from this machine, the route fails: the login was refused")


def test_a_link_accepts_a_wildcard_certificate(job, tls):
    routes = {"10000": job.deployment.servers[1].route.replace("localhost", "mq.bank.test")}
    exchange(job.connect(GUEST, broker={"tls": tls, "routes": routes}), job.connect(HOST, broker={"tls": tls}))


@pytest.mark.parametrize("exempt", [0, 1], ids=["all-proxied", "one-site-in-NO_PROXY"])
def test_brokers_and_admin_apis_are_reached_through_a_proxy_unless_exempt(squid, job, tls, monkeypatch, exempt):
    targets = [f"localhost:{port}" for node in job.deployment.servers for port in (node.port, node.admin_port)]
    direct, proxied = targets[: 2 * exempt], set(targets[2 * exempt :])
    monkeypatch.setenv("NO_PROXY", ",".join(direct))
    guest, host = job.connect(GUEST, broker={"tls": tls}), job.connect(HOST, broker={"tls": tls})
    exchange(guest, host)
    guest.destroy()
    host.destroy()

    def tunnels():
        return {line.split()[6] for line in squid.requests() if "TCP_TUNNEL/200" in line and " clinic " in line}

    wait_until(lambda: tunnels() >= proxied, "squid to log the closed tunnels")
    assert {line.split()[6] for line in squid.requests()} == proxied
