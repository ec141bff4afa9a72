"""The compose file's topologies, with each service in a network namespace. `make test-hosts` runs these."""

import subprocess
import time
from contextlib import closing

import pytest

from tests.cli.helpers import assert_demo_agrees, finish
from tests.jobs import GUEST, HOST, MIB, noise
from tests.test_compose import BROKERS, DEPLOYMENTS, PATH, ROOT, login, make_keys, programs, services
from tests.testbed.network import Network
from tests.testbed.pulsar import PulsarNode, write_config
from tests.testbed.rabbitmq import RabbitService
from tests.testbed.servers import wait_until

OUTAGE_SECONDS = 100
"""Longer than heartbeats keep a silent connection, and shorter than the default `timeouts.peer`."""


def start_broker(network, name, service, folder):
    if name == "relay":
        network.serve(name, service["command"], folder, {"PATH": PATH})
    elif "pulsar" in service["image"]:
        advertised = service["command"][service["command"].index("--advertised-address") + 1]
        ports = {"brokerServicePort": "6650", "webServicePort": "8080"}
        node = PulsarNode(folder, ports | {"bindAddress": "0.0.0.0", "advertisedAddress": advertised})
        write_config(folder / "pulsar.conf", node.config)
        network.serve(name, node.command(), folder, None)
    else:
        node = RabbitService(folder, *login(service))
        network.serve(name, ["rabbitmq-server"], folder, node.environment)


def built(network):
    with closing(network):
        network.build()
        yield network


@pytest.fixture(params=[*DEPLOYMENTS, "relay"])
def profile(request):
    return request.param


@pytest.fixture
def network(profile, tmp_path):
    """The guest and its own broker, if it has one, are at the first site."""
    sites = {name: 0 if "guest" in name or "9999" in name else 1 for name in services(profile)}
    yield from built(Network(tmp_path, sites))


@pytest.fixture
def start(network, profile, tmp_path):
    """Runs a service's own command, or else `fedbus` with its party file and these arguments."""
    processes = []
    make_keys(tmp_path)

    def start(name, *arguments, **variables):
        service = programs(profile)[name]
        command = service["command"]
        if arguments:
            command = ["fedbus", arguments[0], command[-1], *map(str, arguments[1:])]
        own = {"PATH": PATH, "XDG_STATE_HOME": str(tmp_path / name), "KEYS": str(tmp_path / "keys")}
        options = {"env": service["environment"] | own | variables, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(network.on(name, command, ROOT), stderr=subprocess.STDOUT, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def output_of(processes):
    ended = list(map(finish, processes))
    assert [each.returncode for each in ended] == [0] * len(ended), [each.stdout for each in ended]
    return "".join(each.stdout for each in ended)


def test_parties_train_and_a_transfer_outlives_a_cut_link(network, start, profile, tmp_path):
    parties = [start(name) for name in programs(profile)]  # Before their brokers, which they must wait for.
    for name in BROKERS[profile]:
        start_broker(network, name, services(profile)[name], tmp_path / name)
    assert_demo_agrees(output_of(parties))

    sent, received, before = tmp_path / "sent", tmp_path / "received", network.bytes_from_first_site()
    sent.write_bytes(noise(64 * MIB))
    common = "--raw", "--name", "file"
    ends = [
        start(f"guest-{profile}", "send", sent, "--to", HOST, *common, SESSION="cut"),
        start(f"host-{profile}", "receive", "--out", received, "--from", GUEST, *common, SESSION="cut"),
    ]
    wait_until(lambda: network.bytes_from_first_site() - before > 20 * MIB, "a third of the file", pause=0.2)
    network.set_link(is_up=False)
    time.sleep(OUTAGE_SECONDS)
    assert [end.poll() for end in ends] == [None, None]
    network.set_link(is_up=True)
    output_of(ends)
    assert received.read_bytes() == sent.read_bytes()
