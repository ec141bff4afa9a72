"""Brokers that speak only TLS, and demand a client certificate and a login."""

import math
import socket
import ssl
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict
from urllib.parse import quote

import pytest

from federation import BrokerError, PeerLostError
from mq_backends.pulsar import links
from tests.backends.test_pulsar_replication import exchange
from tests.deployments import Deployment, Replicated
from tests.jobs import GUEST, HOST
from tests.releases import run_old
from tests.testbed.certificates import Authority
from tests.testbed.pulsar import NEWEST, OLDEST, SecurePulsarNode
from tests.testbed.servers import free_port, wait_until


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"))
    nodes = [SecurePulsarNode(tmp_path_factory.mktemp("secure"), authority, each) for each in (NEWEST, OLDEST)]
    try:
        for node in nodes:
            node.start(wait=False)
        for node in nodes:
            node.wait_until_ready()
            node.admin("POST", "namespaces/public/default/permissions/peer", ["produce"])
        yield nodes
    finally:
        for node in nodes:
            node.kill()


@pytest.fixture(scope="module")
def deployment(nodes):
    """A tenant of its own, in which `party` may produce and consume, and `keeper` is the admin."""
    node = nodes[0]
    node.admin("PUT", "tenants/bank", {"allowedClusters": [node.cluster], "adminRoles": ["keeper"]})
    node.admin("PUT", "namespaces/bank/jobs")
    node.admin("POST", "namespaces/bank/jobs/permissions/party", ["produce", "consume"])
    settings = {"tenant": "bank", "namespace": "jobs", "tls": asdict(node.tls), "token": node.token("party")}
    return Deployment(node.url, [node], settings)


def is_old(node):
    return node.release.startswith("4.0.")


def as_admin(node):
    return {"tls": asdict(node.tls), "token": node.token("admin"), "cluster": node.cluster}


def test_a_party_needs_only_to_produce_and_consume(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    exchange(guest, host)
    assert {name.rpartition("/")[0] for name in job.deployment.topics(job.session)} == {"persistent://bank/jobs"}
    guest.destroy()
    host.destroy()


def test_a_tenant_admin_deletes_topics_at_once(job, nodes):
    keeper = {"admin_url": nodes[0].admin_url, "token": nodes[0].token("keeper")}
    guest, host = job.connect(GUEST, broker=keeper), job.connect(HOST, broker=keeper)
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


def test_a_bad_token_is_refused_and_not_repeated(job, nodes):
    for token, complaint in [(nodes[1].token("party"), "check the token"), (nodes[0].token("other"), "no permission")]:
        with pytest.raises(BrokerError, match=complaint) as raised:
            job.connect(GUEST, broker={"token": token})
        assert token not in str(raised.value)


def test_an_unknown_authority_or_a_missing_certificate_is_refused(job):
    tls = job.deployment.settings["tls"]
    with pytest.raises(BrokerError, match="certificate verify failed"):
        job.connect(GUEST, broker={"tls": tls | {"ca": None}})
    with pytest.raises(BrokerError, match="cannot use the broker"):
        job.connect(GUEST, broker={"tls": {"ca": tls["ca"]}})


@pytest.mark.parametrize("has_bundle", [False, True])
def test_the_systems_folder_of_authorities_is_trusted(job, monkeypatch, has_bundle):
    tls, folder = job.deployment.settings["tls"], job.folder / "certs"
    folder.mkdir()
    (folder / "ours.pem").write_bytes(tls["ca"].read_bytes())
    subprocess.run(["openssl", "rehash", folder], check=True)
    (folder / "00000000.0").write_text("-----BEGIN CERTIFICATE-----\ndamaged\n-----END CERTIFICATE-----\n")
    monkeypatch.setenv("SSL_CERT_DIR", f"{job.folder / 'absent'}:{folder}")
    monkeypatch.setenv("SSL_CERT_FILE", str(Authority(job.folder).ca if has_bundle else job.folder / "absent"))
    broker = {"tls": tls | {"ca": None}}
    exchange(job.connect(GUEST, broker=broker), job.connect(HOST, broker=broker))


@pytest.mark.parametrize("key", ["url", "admin_url"])
def test_host_names_are_verified_unless_that_is_turned_off(job, nodes, key):
    job.deployment = Replicated(nodes)
    broker = as_admin(nodes[0]) | {"tenant": "new", key: getattr(nodes[0], key).replace("localhost", "127.0.0.1")}
    with pytest.raises(BrokerError, match="mismatch"):
        job.connect(GUEST, broker=broker)
    job.connect(GUEST, broker=broker | {"tls": broker["tls"] | {"verify_hostname": False}}).destroy()


def test_links_speak_tls_and_need_only_to_produce(job, nodes, monkeypatch):
    monkeypatch.setattr(links, "_CONTENTION_SECONDS", math.inf)  # A wait for what never comes must not pass unseen.
    job.deployment = Replicated(nodes)
    guest, host = job.connect(GUEST, broker=as_admin(nodes[0])), job.connect(HOST, broker=as_admin(nodes[1]))
    exchange(guest, host)
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


def test_a_refused_link_is_reported_without_its_token(job, nodes):
    job.deployment, wrong = Replicated(nodes), nodes[1].token("stranger")
    routes = {"10000": nodes[1].route.replace(nodes[1].token("peer"), wrong)}
    job.connect(HOST, broker=as_admin(nodes[1]))
    guest = job.connect(GUEST, broker=as_admin(nodes[0]) | {"routes": routes}, timeouts={"join": 4, "peer": 4})
    guest.remote(1, "value", 0, HOST)
    with pytest.raises(PeerLostError, match="link to id 10000 .* is disconnected") as raised:
        guest.flush()
    assert wrong not in str(raised.value)
    assert (f"{nodes[1].admin_url}, which is the route's admin_url" in str(raised.value)) != is_old(nodes[0])


def test_a_job_outlives_its_token_if_the_file_is_renewed(job, nodes, caplog):
    file, expiry = job.folder / "token", int(time.time()) + 15
    file.write_text(f"\ufeff{nodes[0].token('keeper', expiry)}\r\n")
    from_file = {"token": None, "token_file": str(file), "admin_url": nodes[0].admin_url}
    guest, host = job.connect(GUEST, broker=from_file), job.connect(HOST)
    guest.remote("before", "word", 0, HOST)
    assert host.get("word", 0, GUEST) == ["before"]
    wait_until(lambda: "lost the broker" in caplog.text, "the token to expire")
    guest.remote("after", "word", 1, HOST)
    file.write_text(nodes[0].token("keeper"))
    assert host.get("word", 1, GUEST) == ["after"]
    guest.destroy()


@pytest.mark.parametrize("content", [b"", b"s3cret\ns3cret\n", b"s3cret\xff", b"s3cret" * 200_000], ids=len)
def test_a_token_file_without_one_token_is_named_and_not_repeated(job, content):
    (file := job.folder / "token").write_bytes(content)
    with pytest.raises(BrokerError, match="token_file") as raised:
        job.connect(GUEST, broker={"token": None, "token_file": str(file)})
    assert "s3cret" not in str(raised.value)


def test_a_links_token_can_come_from_a_file(job, nodes):
    job.deployment, token = Replicated(nodes), nodes[1].token("peer")
    (file := job.folder / "peer token").write_text(f"{token}\n")
    routes = {"10000": nodes[1].route.replace(f"token={token}", f"token_file={quote(str(file))}")}
    guest = job.connect(GUEST, broker=as_admin(nodes[0]) | {"routes": routes})
    exchange(guest, job.connect(HOST, broker=as_admin(nodes[1])))


class FarEnd:
    """Stands where another site's broker would, and shows what our broker presents to it."""

    def __init__(self, tls):
        self.listener = socket.create_server(("127.0.0.1", port := free_port()))
        self.listener.settimeout(60)
        self.route = f"pulsar+ssl://localhost:{port}?ca={tls.ca}"
        self.admin_url = f"https://localhost:{port}"
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca)
        self._context.load_cert_chain(tls.cert, tls.key)
        self._context.verify_mode = ssl.CERT_OPTIONAL

    def next_login(self):
        """The CONNECT command or admin request, and the client certificate if there is one."""
        while True:
            plain = self.listener.accept()[0]
            plain.settimeout(60)
            # The broker may have given up on a connection before we came to it.
            with suppress(ssl.SSLEOFError, ConnectionError), self._context.wrap_socket(plain, True) as caller:
                if login := caller.recv(1 << 14):
                    return login, caller.getpeercert()


@pytest.fixture
def far_end(job, nodes):
    job.deployment, far_end = Replicated(nodes), FarEnd(nodes[1].tls)
    with far_end.listener:
        yield far_end


@pytest.mark.parametrize(("option", "order"), [("", 1), ("&cluster=named", -1), ("&cert={cert}&key={key}", -1)])
def test_a_route_without_a_token_presents_nothing_of_our_brokers(job, nodes, far_end, option, order):
    own, far = nodes[::order]
    job.deployment = Replicated([own, far])
    route = f"{far_end.route}&admin_url={far_end.admin_url}{option.format(**asdict(far.tls))}"
    guest = job.connect(GUEST, broker=as_admin(own) | {"routes": {"10000": route}})
    login, certificate = far_end.next_login()
    assert b"Pulsar-Java" in login
    assert own.token("admin").encode() not in login
    assert (far.cluster in str(certificate)) if "cert" in option else certificate is None
    far_end.listener.close()
    guest.destroy()


def test_a_link_can_log_in_with_its_certificate(job, nodes):
    job.deployment, (own, far) = Replicated(nodes), nodes
    far.admin("POST", f"namespaces/public/default/permissions/{far.cluster}", ["produce"])
    guest = job.connect(GUEST, broker=as_admin(own) | {"routes": {"10000": far.route.partition("&token")[0]}})
    exchange(guest, job.connect(HOST, broker=as_admin(far)))


@pytest.mark.skipif(not OLDEST.startswith("4.0."), reason="that release replicates only on Pulsar 4.0")
def test_a_cluster_that_the_first_release_registered_stops_presenting_our_brokers_token(job, nodes, far_end):
    own = nodes[1]
    broker, secret = as_admin(own) | {"routes": {"9999": far_end.route}}, own.token("admin").encode()
    before = set(own.admin("GET", "clusters"))
    run_old(job, HOST, "os._exit(0)", broker=broker)
    (former,) = set(own.admin("GET", "clusters")) - before
    assert secret in far_end.next_login()[0]
    routes = {"9999": f"{far_end.route}&admin_url={far_end.admin_url}"}
    job.connect(HOST, broker=broker | {"routes": routes}, resume=True)
    wait_until(lambda: secret not in far_end.next_login()[0], "a login without the token", seconds=20)
    namespaces = [name for name in job.deployment.topics(job.session) if "://" not in name]
    assert not [name for name in namespaces if former in own.admin("GET", f"namespaces/{name}/replication")]
    assert own.admin("GET", f"clusters/{former}")["authenticationPlugin"].endswith("Disabled")


@pytest.mark.skipif(NEWEST.startswith("4.0."), reason="Pulsar 4.0 needs no far admin API")
def test_an_entry_from_before_the_brokers_upgrade_gets_the_far_admin_api(job, nodes):
    job.deployment, (own, far) = Replicated(nodes), nodes
    entry = {
        "brokerServiceUrlTls": far.url,
        "brokerClientTlsEnabled": True,
        "brokerClientTrustCertsFilePath": str(far.tls.ca),
        "brokerClientCertificateFilePath": str(far.tls.cert),
        "brokerClientKeyFilePath": str(far.tls.key),
        "authenticationPlugin": "org.apache.pulsar.client.impl.auth.AuthenticationToken",
        "authenticationParameters": f"token:{far.token('peer')}",
    }
    own.admin("PUT", "clusters/earlier", entry)

    def connect(options):
        return job.connect(GUEST, broker=as_admin(own) | {"routes": {"10000": f"{far.url}?{options}"}})

    for options in "cluster=earlier", "token=s3cret":
        with pytest.raises(BrokerError, match="admin API of id 10000 .*broker.routes.10000.*admin_url=https://"):
            connect(options)
    exchange(guest := connect(f"cluster=earlier&admin_url={far.admin_url}"), job.connect(HOST, broker=as_admin(far)))
    guest.close()
    with pytest.raises(BrokerError, match="another admin API than the admin_url of the route to 10000"):
        connect(f"cluster=earlier&admin_url=https://localhost:{free_port()}")


def test_a_named_cluster_without_a_login_of_its_own_is_refused(job, nodes, far_end):
    entry = {"brokerServiceUrlTls": far_end.route.partition("?")[0], "brokerClientTlsEnabled": True}
    nodes[0].admin("PUT", "clusters/bare", entry)
    with pytest.raises(BrokerError, match="'bare' has no login"):
        job.connect(GUEST, broker=as_admin(nodes[0]) | {"routes": {"10000": f"{far_end.route}&cluster=bare"}})
