import http.client
import socket
import ssl
from contextlib import closing

from federation.party import as_party
from federation.runtime.addressing import Topics
from federation.wire.frames import Lane


def topic_of(job, party, lane=Lane.CONTROL, session=None):
    return Topics(session or job.session)[as_party(party), lane]


def open_raw(node):
    plain = socket.create_connection(("127.0.0.1", node.port), 60)
    if node.url.startswith("http:"):
        return plain
    return ssl.create_default_context(cafile=node.ca).wrap_socket(plain, server_hostname="localhost")


def ask_raw(node, request):
    """The status and the content."""
    with open_raw(node) as connection:
        connection.sendall(request)
        with closing(http.client.HTTPResponse(connection)) as response:
            response.begin()
            return response.status, response.read()


def page(node, path, *headers):
    return ask_raw(node, "\r\n".join([f"GET {path} HTTP/1.1", "Host: relay", *headers, "", ""]).encode())


def metrics(node):
    token = (node.bus.parent / "metrics.token").read_text()
    lines = page(node, "/metrics", f"Authorization: Bearer {token}")[1].decode().splitlines()
    return {line.split()[0].removeprefix("fedbus_relay_"): int(line.split()[1]) for line in lines if line[0] != "#"}


def waiting(node, topic):
    return len(list((node.bus / topic.name).glob("*.msg")))
