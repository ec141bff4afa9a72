"""Two hospitals that can reach only their own proxies, a coordinator, and a relay on a host of its own."""

import re
import shlex
import shutil
import subprocess
from urllib.parse import quote

import pytest

from tests.cli.helpers import assert_demo_agrees, finish
from tests.hosts.test_topologies import built, output_of
from tests.jobs import MIB, noise
from tests.relay_deployments import PROXY_LOGIN
from tests.test_compose import PATH
from tests.testbed.network import Network
from tests.testbed.servers import wait_until
from tests.testbed.squid import Squid

PARTIES = {"north": "guest:9999", "south": "host:10000", "coordinator": "arbiter:10000"}
STEMS = {host: party.replace(":", "-") for host, party in PARTIES.items()}
HOSPITALS = "north", "south"
SITES = {"north": 0, "north-proxy": 0, "south": 1, "south-proxy": 1, "coordinator": 1, "relay": 1}


@pytest.fixture
def network(tmp_path):
    for host in SITES:
        (tmp_path / host).mkdir()
    yield from built(Network(tmp_path, SITES))


@pytest.fixture
def proxies(network, tmp_path):
    """Each hospital's `HTTPS_PROXY`."""
    urls = {}
    for hospital in HOSPITALS:
        host = f"{hospital}-proxy"
        network.confine(hospital, only=host)
        squid = Squid(tmp_path / host, [443], PROXY_LOGIN, hosts={"relay": network.addresses["relay"]})
        # As root it would try to become nobody, whom the namespace does not have.
        command = ["unshare", "--map-user=1", "--map-group=1", *squid.command]
        server = network.serve(host, command, squid.folder, squid.environment | {"PATH": PATH})
        server.wait_until(lambda log=squid.folder / "output.log": "Accepting HTTP" in log.read_text())
        urls[hospital] = f"http://{':'.join(map(quote, PROXY_LOGIN))}@{host}:{squid.port}"
    return urls


@pytest.fixture
def fedbus(network, proxies, tmp_path):
    """Starts the command on a host, in that host's folder."""
    processes = []

    def start(host, *arguments, **variables):
        command = network.on(host, ["fedbus", *arguments], tmp_path / host)
        own = {"PATH": PATH, "XDG_STATE_HOME": str(tmp_path / host), "HTTPS_PROXY": proxies.get(host, "")}
        options = {"env": own | variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def start_relay(network, fedbus, tmp_path):
    """The whole setup. No party's private key leaves its host, and the relay's command is the one that `init` gives."""
    keys = {PARTIES[host]: output_of([fedbus(host, "keygen", f"{stem}.key")]).strip() for host, stem in STEMS.items()}
    listed = ",".join(f"{party}={key}" for party, key in keys.items())
    advice = output_of([fedbus("coordinator", "init", ".", "--parties", listed, "--relay", "relay")])
    for host, own in [("relay", "relay.key"), *((host, f"{STEMS[host]}.yaml") for host in HOSPITALS)]:
        for name in "federation.yaml", "relay.pem", own:
            shutil.copy(tmp_path / "coordinator" / name, tmp_path / host)
    command = shlex.split(re.search("Start the relay with: (.*)", advice)[1])
    return lambda: network.serve("relay", command, tmp_path / "relay", {"PATH": PATH})


def test_hospitals_train_through_their_proxies(fedbus, start_relay, tmp_path):
    relay = start_relay()
    relay.wait_until(lambda: "Serving 3 parties" in (tmp_path / "relay" / "output.log").read_text())
    for hospital in HOSPITALS:
        direct = finish(fedbus(hospital, "doctor", f"{STEMS[hospital]}.yaml", HTTPS_PROXY=""))
        assert direct.returncode == 1
        assert "Network is unreachable" in direct.stdout
    assert_demo_agrees(
        output_of([fedbus(host, "demo", "--party-file", f"{stem}.yaml") for host, stem in STEMS.items()])
    )


def test_a_transfer_between_hospitals_outlives_a_killed_relay(network, fedbus, start_relay, tmp_path):
    (sent := tmp_path / "north" / "sent").write_bytes(noise(64 * MIB))
    common = "--raw", "--name", "file"
    ends = [  # Before the relay, which they must wait for.
        fedbus("north", "send", f"{STEMS['north']}.yaml", "sent", "--to", PARTIES["south"], *common),
        fedbus("south", "receive", f"{STEMS['south']}.yaml", "--out", "received", "--from", PARTIES["north"], *common),
    ]
    relay = start_relay()
    wait_until(lambda: network.bytes_from_first_site() > 20 * MIB, "a third of the file", pause=0.2)
    relay.kill()
    log = tmp_path / "north-proxy" / "access.log"
    before = log.read_text().count("/503 ")
    wait_until(lambda: log.read_text().count("/503 ") > before, "the proxy to find the relay gone")
    assert [end.poll() for end in ends] == [None, None]
    start_relay()
    output_of(ends)
    assert (tmp_path / "south" / "received").read_bytes() == sent.read_bytes()
    assert network.bytes_from_first_site() < 84 * MIB  # It went on from where it was.
