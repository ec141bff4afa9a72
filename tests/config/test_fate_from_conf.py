import secrets
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import yaml

from federation import ConfigError, FederationBase, Party
from mq_backends.settings import login_of
from tests.config.fate_files import JOB, RABBITMQ
from tests.deployments import on
from tests.jobs import in_background


def address(url):
    entry = {"host": urlsplit(url).hostname, "port": urlsplit(url).port}
    return entry | dict(zip(["user", "password"], login_of(url) or (), strict=False))


def section(server, **settings):
    return address(server.url) | {"mng_port": urlsplit(server.admin_url).port} | settings


def exchange(guest_arguments, host_arguments, guest="guest:9999"):
    session = f"t{secrets.token_hex(6)}"
    with (
        FederationBase.from_conf(session, guest, JOB, unsealed=True, **guest_arguments) as guest,
        FederationBase.from_conf(session, ("host", 10000), JOB, unsealed=True, **host_arguments) as host,
    ):
        assert (guest.party, guest.session_id) == (Party("guest", 9999), session)
        guest.remote({"weights": [1, 2]}, "model", 1, guest.parties("host"))
        assert host.get("model", 1, host.parties("guest"), timeout=90) == [{"weights": [1, 2]}]
        for destroyed in [in_background(guest.destroy), in_background(host.destroy)]:
            destroyed.result(90)


@pytest.mark.parametrize(
    "party", [Party("guest", 9999), "guest:9999", ["guest", "9999"], SimpleNamespace(role="guest", party_id=9999)]
)
def test_a_value_crosses_rabbitmq(rabbit_node, tmp_path, party):
    arguments = {"rabbitmq_config": section(rabbit_node, mode="client"), "state_dir": tmp_path / "chosen"}
    exchange(arguments, arguments, party)
    assert (tmp_path / "chosen").is_dir()


def test_a_password_with_special_characters_logs_in(rabbit_node):
    user, password = f"u{secrets.token_hex(4)}", "p@s/s:${HOME}#%41? é"
    rabbit_node.admin("PUT", f"users/{user}", {"password": password, "tags": ""})
    rabbit_node.admin("PUT", f"permissions/%2F/{user}", dict.fromkeys(["configure", "read", "write"], ".*"))
    arguments = {"rabbitmq_config": section(rabbit_node, mode="client", user=user, password=password)}
    exchange(arguments, arguments)


@on("rabbitmq_replicated", "pulsar_replicated")
def test_a_value_crosses_linked_brokers(deployment, tmp_path):
    near, far = deployment.servers
    if near.url.startswith("pulsar") and not near.release.startswith("4.0."):
        pytest.skip("FATE's route table cannot name a far admin API, and our brokers' ports are not the usual ones")
    key = "pulsar_config" if near.url.startswith("pulsar") else "rabbitmq_config"
    table, file = {9999: address(near.route), 10000: address(far.route)}, tmp_path / "routes.yaml"
    file.write_text(yaml.safe_dump(table))
    exchange({key: section(near, route_table=table)}, {key: section(far, route_table=file)})


def test_a_value_crosses_pulsar(pulsar_node):
    arguments = {"pulsar_config": section(pulsar_node, mode="client", tenant="fl-tenant", topic_ttl=5)}
    exchange(arguments, arguments)


CLIENT = {"rabbitmq_config": RABBITMQ | {"host": "127.0.0.1", "mode": "client"}}


@pytest.mark.parametrize(
    ("party", "arguments", "message"),
    [
        ("guest:9999", {}, "exactly one of rabbitmq_config and pulsar_config"),
        ("guest:9999", CLIENT | {"pulsar_config": {}}, "exactly one of"),
        ("guest:9999", {"rabbitmq_config": {}}, "rabbitmq_config: host: is required"),
        ("guest:9999", {"rabbitmq_config": 5}, "rabbitmq_config must be a mapping or a path"),
        ("guest:9999", CLIENT | {"state_folder": "x"}, "state_folder: unknown key"),
        ("guest:1", CLIENT, "runtime_conf: role: guest:1 is not among the parties"),
        (9999, CLIENT, "9999 is not a party"),
    ],
)
def test_bad_arguments(party, arguments, message):
    with pytest.raises(ConfigError, match=message):
        FederationBase.from_conf("job", party, JOB, **arguments)
