import socket
import traceback
from urllib.parse import quote

import pytest

from mq_backends.base import BackendError, RefusedError
from mq_backends.proxies import Proxy, open_socket, proxy_for
from tests.jobs import in_background
from tests.testbed.servers import free_port, wait_until
from tests.testbed.squid import Squid

USER, PASSWORD = "Ward 7", "hunter2 @:/%41?#é"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return lambda **values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        yield listener


@pytest.fixture(scope="module")
def port(listener):
    return listener.getsockname()[1]


@pytest.fixture(scope="module")
def dead_port():
    return free_port()


@pytest.fixture(scope="module")
def squid(tmp_path_factory, port, dead_port):
    squid = Squid(tmp_path_factory.mktemp("squid"), [port, dead_port], login=(USER, PASSWORD))
    squid.start()
    yield squid
    squid.kill()


def with_login(url, password=PASSWORD):
    return url.replace("//", f"//{quote(USER)}:{quote(password, safe='')}@")


def failure(function, *arguments):
    """Nothing that a traceback would show of it holds the password."""
    with pytest.raises(BackendError) as caught:
        function(*arguments)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return caught.value


@pytest.mark.parametrize(
    ("values", "chosen"),
    [
        ({}, None),
        ({"HTTPS_PROXY": ""}, None),
        ({"HTTPS_PROXY": " "}, None),
        ({"HTTP_PROXY": "http://plain:1", "ALL_PROXY": "http://all:1"}, None),
        ({"HTTPS_PROXY": "http://upper:1"}, "upper"),
        ({"https_proxy": "http://lower:1"}, "lower"),
        ({"https_proxy": "http://lower:1", "HTTPS_PROXY": "http://upper:1"}, "lower"),
        ({"https_proxy": "", "HTTPS_PROXY": "http://upper:1"}, None),
        ({"HTTPS_PROXY": "http://upper:1", "no_proxy": "bank.test"}, None),
        ({"HTTPS_PROXY": "http://upper:1", "no_proxy": "other.test", "NO_PROXY": "*"}, "upper"),
    ],
)
def test_lower_case_variables_come_first(variables, values, chosen):
    variables(**values)
    assert proxy_for("mq.bank.test", 5671) == (chosen and Proxy(chosen, 1, None))


@pytest.mark.parametrize(
    ("value", "proxy"),
    [
        ("http://proxy:3128/", ("proxy", 3128, None)),
        (" HTTP://Proxy:3128\n", ("proxy", 3128, None)),
        ("http://proxy", ("proxy", 80, None)),
        ("proxy:3128", ("proxy", 3128, None)),
        ("http://[fd00::1]:3128", ("fd00::1", 3128, None)),
        ("me:secret@proxy:3128", ("proxy", 3128, ("me", "secret"))),
        ("http://me@proxy:3128", ("proxy", 3128, ("me", ""))),
        ("http://me:a@b:c@proxy:3128", ("proxy", 3128, ("me", "a@b:c"))),
        (with_login("http://proxy:3128"), ("proxy", 3128, (USER, PASSWORD))),
    ],
)
def test_ways_to_name_a_proxy(variables, value, proxy):
    variables(HTTPS_PROXY=value)
    assert proxy_for("mq.bank.test", 5671) == proxy


@pytest.mark.parametrize(
    "value",
    [
        "socks5://me:hunter2@proxy:1080",
        "https://me:hunter2@proxy:3128",
        "http://",
        "http://me:hunter2",
        "http://me:hunter2@:3128",
        "http://me:hunter2@proxy:port",
        "http://me:hunter2@proxy:65536",
        "http://me:hunter2@proxy:0",
        "http://me:hunter2@[fd00::1:3128",
        "http://me:hunter2@proxy..test:3128",
        "http://me:hunter2/x@proxy:3128",
        "http://me:12/hunter2@proxy:3128",
        "http://me:12?hunter2@proxy:3128",
        "http://me:12#hunter2@proxy:3128",
    ],
)
def test_what_is_no_http_proxy_is_refused_unless_the_host_is_exempt(variables, value):
    variables(HTTPS_PROXY=value, NO_PROXY="inside.test")
    error = failure(proxy_for, "mq.bank.test", 5671)
    assert isinstance(error, RefusedError)
    assert "HTTPS_PROXY must name an HTTP proxy" in str(error)
    assert proxy_for("inside.test", 5671) is None


@pytest.mark.parametrize(
    ("listed", "exempt", "proxied"),
    [
        ("", "", "mq.bank.test localhost 127.0.0.1"),
        ("*", "mq.bank.test 10.0.0.1 fd00::1", ""),
        ("other.test, *", "mq.bank.test", ""),
        ("bank.test", "bank.test mq.bank.test MQ.Bank.Test", "databank.test bank.test.example"),
        (".BANK.test", "bank.test mq.bank.test", "databank.test"),
        ("*.bank.test", "mq.bank.test", "databank.test"),
        ("bank.test:5671", "bank.test mq.bank.test", "other.test"),
        ("bank.test:443", "", "bank.test mq.bank.test"),
        (" a.test , b.test c.test;d.test,,.", "a.test b.test c.test d.test", "e.test"),
        ("10.0.0.1", "10.0.0.1", "10.0.0.10 110.0.0.1"),
        ("10.0.0.1:5671,10.0.0.2:443", "10.0.0.1", "10.0.0.2"),
        ("10.1.0.0/16,192.168.1.7/24", "10.1.255.1 192.168.1.1", "10.2.0.1 mq.bank.test fd00::1"),
        ("10.0.0.0/33,[,bank.test", "bank.test", "10.0.0.1"),
        ("::1,[fd00::1]", "::1 fd00:0:0::1", "fd00::2"),
        ("[fd00::1]:5671,[fd00::2]:443", "fd00::1", "fd00::2"),
        ("fd00::/16,[fd01::]/16", "fd00::7 fd01::7", "fd02::7 10.0.0.1"),
    ],
)
def test_no_proxy(variables, listed, exempt, proxied):
    variables(HTTPS_PROXY="http://proxy:3128", NO_PROXY=listed)
    assert [host for host in f"{exempt} {proxied}".split() if proxy_for(host, 5671)] == proxied.split()


def test_a_proxy_is_shown_without_its_login():
    proxy = Proxy("fd00::1", 3128, (USER, PASSWORD))
    assert f"{proxy}" == repr(proxy) == "the proxy at [fd00::1]:3128"


def test_a_tunnel_carries_bytes_both_ways(variables, squid, listener, port):
    variables(HTTPS_PROXY=with_login(squid.url))
    with open_socket("localhost", port, 10) as near, listener.accept()[0] as far:
        near.sendall(b"?")
        assert far.recv(1) == b"?"
        far.sendall(b"!")
        assert near.recv(1) == b"!"
    wait_until(lambda: any("TCP_TUNNEL/200" in line for line in squid.requests()), "squid to log the tunnel")


@pytest.mark.parametrize(("password", "problem"), [("hunter2", "refuses the user name"), (None, "wants a user name")])
def test_a_wrong_or_missing_login_is_refused(variables, squid, port, password, problem):
    variables(HTTPS_PROXY=with_login(squid.url, password) if password else squid.url)
    error = failure(open_socket, "localhost", port, 10)
    assert isinstance(error, RefusedError)
    assert f"the proxy at 127.0.0.1:{squid.port} {problem}" in str(error)


def test_a_forbidden_port_is_refused(variables, squid):
    variables(HTTPS_PROXY=with_login(squid.url))
    error = failure(open_socket, "localhost", forbidden := free_port(), 10)
    assert isinstance(error, RefusedError)
    assert f"forbids connections to localhost:{forbidden}" in str(error)


def test_a_server_that_is_down_behind_the_proxy_may_come_back(variables, squid, dead_port):
    variables(HTTPS_PROXY=with_login(squid.url))
    error = failure(open_socket, "localhost", dead_port, 10)
    assert not isinstance(error, RefusedError)
    assert f"answered 503 when asked for localhost:{dead_port}" in str(error)


def test_a_proxy_that_is_down_may_come_back_and_an_exempt_host_does_without(variables, listener, port, dead_port):
    variables(HTTPS_PROXY=with_login(f"http://127.0.0.1:{dead_port}"))
    error = failure(open_socket, "localhost", port, 10)
    assert not isinstance(error, RefusedError)
    assert f"cannot reach the proxy at 127.0.0.1:{dead_port}" in str(error)
    variables(NO_PROXY="localhost")
    with open_socket("localhost", port, 10) as near, listener.accept()[0] as far:
        assert far.getpeername() == near.getsockname()


def test_a_server_that_is_no_proxy_is_named(variables, listener, port, dead_port):
    variables(HTTPS_PROXY=with_login(f"http://127.0.0.1:{port}"))
    error = in_background(failure, open_socket, "localhost", dead_port, 10)
    with listener.accept()[0] as far:
        far.sendall(b"SSH-2.0\r\n")
        assert "does not answer as an HTTP proxy" in str(error.result(10))
