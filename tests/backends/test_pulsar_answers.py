"""What the Pulsar backend makes of a broker's answers, where no broker is needed to give them."""

import json
import socket
import struct

import pytest

from mq_backends import BackendError, RefusedError, Settings, Topic, admin
from mq_backends.admin import AdminApi
from mq_backends.pulsar.clusters import Clusters
from mq_backends.pulsar.handshake import check_login
from mq_backends.pulsar.protobuf import nested, number, text
from mq_backends.pulsar.routes import read_routes
from mq_backends.settings import Replication, Tls
from tests.jobs import in_background
from tests.testbed.servers import free_port

ROUTE = "pulsar://far.example:6650?token=t"
NAME_IN_RELEASE_2 = "fedbus-c1cff6cee787bcc0"


class Api(AdminApi):
    """Stores what it is given."""

    def __init__(self, version, entries=None, **configuration):
        super().__init__("http://own.example", Tls(), lambda: None)
        self.version, self.stored = version, {f"/clusters/{name}": entry for name, entry in (entries or {}).items()}
        self.stored["/brokers/configuration/runtime"] = {"clusterName": "own", "authenticationEnabled": "false"}
        self.stored["/brokers/configuration/runtime"] |= configuration

    def request(self, method, path, body=None):
        if path == "/brokers/version":
            return 200, self.version.encode()
        if method != "GET":
            self.stored[path] = body
        return (200, json.dumps(self.stored[path]).encode()) if path in self.stored else (404, b"")

    def register(self, route, *spares):
        far = {"routes": {"2": route}, "spare_routes": {"2": spares}, "far_topics": [Topic("far", "2")]}
        settings = Settings(url="pulsar://own.example", replication=Replication(site="1", owner="us", **far))
        Clusters(self, settings).register(routes := read_routes(settings))
        return self.stored[f"/clusters/{routes['2'].cluster}"]


@pytest.mark.parametrize(
    ("urls", "key", "admin_url"),
    [
        ([ROUTE], "serviceUrl", "http://far.example:8080"),
        (["pulsar+ssl://[::1]"], "serviceUrlTls", "https://[::1]:8443"),
        (["pulsar://a.example:6650", "pulsar://b.example"], "serviceUrl", "http://a.example:8080,b.example:8080"),
    ],
)
def test_the_far_admin_api_is_at_its_usual_port_and_unknown_to_an_old_broker(urls, key, admin_url):
    assert Api("4.2.4").register(*urls) == Api("4.0.7").register(*urls) | {key: admin_url}
    assert key not in Api("4.0.7").register(*urls)


def test_no_admin_api_is_guessed_beside_an_unusual_port():
    assert Api("4.0.7").register("pulsar://far.example:7000")["brokerServiceUrl"] == "pulsar://far.example:7000"
    with pytest.raises(RefusedError, match="broker.routes.2, as the option admin_url=http://"):
        Api("4.2.4").register("pulsar://far.example:7000")


@pytest.mark.parametrize(("option", "port"), [("", 8080), ("&admin_url=http://far.example:81", 81)])
def test_the_last_releases_entry_is_completed_after_the_brokers_upgrade(option, port):
    earlier = Api("4.0.7").register(ROUTE)
    (api := Api("4.2.4", {NAME_IN_RELEASE_2: earlier})).register(ROUTE + option)
    assert api.stored[f"/clusters/{NAME_IN_RELEASE_2}"] == earlier | {"serviceUrl": f"http://far.example:{port}"}


def test_a_broker_that_asks_for_no_login_does_not_present_its_own_to_a_far_admin_api():
    entries = {"bare": {"brokerServiceUrl": "pulsar://far.example:6650", "serviceUrl": "http://far.example:8080"}}
    Api("4.0.7", entries, brokerClientAuthenticationParameters="token:ours").register(f"{ROUTE}&cluster=bare")
    with pytest.raises(RefusedError, match="no login of its own"):
        Api("4.2.4", entries, brokerClientAuthenticationParameters="token:ours").register(f"{ROUTE}&cluster=bare")


def test_a_broker_that_insists_on_tls_needs_a_route_with_it():
    with pytest.raises(RefusedError, match="brokerClientTlsEnabled.*broker.routes.2"):
        Api("4.2.4", brokerClientTlsEnabled="true").register(ROUTE)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((429, b""), "limit of requests"),
        ((503, b""), "overloaded"),
        ((412, b"Exceed the maximum number of namespace in tenant :s3cret"), "limit of namespaces$"),
    ],
)
def test_a_limit_of_the_admin_api_is_named(monkeypatch, answer, cause):
    monkeypatch.setattr(admin, "_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(Api, "request", lambda *_: answer)
    with pytest.raises(BackendError, match=cause) as raised:
        Api("").call("GET", "/clusters")
    assert not isinstance(raised.value, RefusedError)


def test_a_busy_admin_api_is_asked_again(monkeypatch):
    answers = iter([(429, b""), (503, b""), (200, b"[]")])
    monkeypatch.setattr(admin, "_BUSY_PAUSE_SECONDS", 0)
    monkeypatch.setattr(Api, "request", lambda *_: next(answers))
    assert Api("").call("GET", "/clusters") == []


def test_an_advertised_address_that_cannot_be_reached_is_named():
    advertised = f"pulsar://127.0.0.1:{free_port()}"

    def answer(listener):
        with listener.accept()[0] as caller:
            for kind, content in (3, b""), (24, text(1, advertised)):
                caller.recv(1000)
                command = number(1, kind) + nested(kind, content)
                caller.sendall(struct.pack(">II", len(command) + 4, len(command)) + command)

    with socket.create_server(("127.0.0.1", port := free_port())) as listener:
        in_background(answer, listener)
        with pytest.raises(BackendError, match=f"advertised address, {advertised}: .*refused"):
            check_login(Settings(url=f"pulsar://127.0.0.1:{port}"), None, "persistent://public/default/topic")
