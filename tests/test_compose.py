"""What can be checked of docker-compose.yml without a Docker engine."""

import json
import os
import re
import secrets
import subprocess
import sys
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from mq_backends.settings import login_of
from tests.cli.helpers import assert_demo_agrees
from tests.jobs import in_background
from tests.testbed.programs import conda_forge
from tests.testbed.servers import Server, free_port

ROOT = Path(__file__).parents[1]
BROKERS = {
    "rabbitmq": {"rabbitmq"},
    "pulsar": {"pulsar"},
    "replication": {"rabbitmq-9999", "rabbitmq-10000"},
    "relay": {"relay"},
    "test": {"rabbitmq", "pulsar"},
}
DEPLOYMENTS = {"rabbitmq": "rabbitmq", "pulsar": "pulsar", "replication": "rabbitmq_replicated"}
ADMIN_PORTS = {8080, 15672}
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def run(*command, folder=ROOT, **environment):
    environment = os.environ | {"PATH": PATH} | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tool(name):
    return conda_forge("compose-tools", "docker-compose", "actionlint") / name


def compose_config(*options):
    return run(tool("docker-compose"), "--file", "docker-compose.yml", *options)


@cache
def services(profile):
    return json.loads(compose_config("--profile", profile, "config", "--format", "json"))["services"]


def programs(profile):
    built = {name: service for name, service in services(profile).items() if "build" in service}
    return {name: service for name, service in built.items() if name not in ("keys", "relay")}


def make_keys(folder, relay_address="relay:8443"):
    """As the `keys` service does, with `keys` and `relay` in the folder for its volumes."""
    # Compose prints a dollar sign doubled.
    command = [
        word.replace("$$", "$").replace("relay:8443", relay_address) for word in services("*")["keys"]["command"]
    ]
    (folder / "relay").mkdir()
    for _ in range(2):  # The volumes outlast a demo.
        run(*command, KEYS=str(folder / "keys"), RELAY=str(folder / "relay"))


def mounts(service):
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def urls(service):
    return {key: value for key, value in service["environment"].items() if "://" in value}


def login(broker):
    settings = broker["environment"]
    return settings["RABBITMQ_DEFAULT_USER"], settings["RABBITMQ_DEFAULT_PASS"]


def test_these_are_all_the_profiles():
    assert set(compose_config("config", "--profiles").split()) == BROKERS.keys()


def test_ports_bind_loopback_and_do_not_clash():
    ports = [port for service in services("*").values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)


@pytest.mark.parametrize("profile", BROKERS)
def test_programs_wait_for_healthy_brokers(profile):
    assert services(profile).keys() - programs(profile).keys() - {"keys"} == BROKERS[profile]
    for name in BROKERS[profile]:
        assert services(profile)[name]["healthcheck"]["test"][0] == "CMD"
    for service in programs(profile).values():
        used = {urlsplit(url).hostname for key, url in urls(service).items() if not key.startswith("ROUTE")}
        awaited = dict.fromkeys(used, "service_healthy")
        if "KEYS" in service["environment"]:
            awaited["keys"] = "service_completed_successfully"
            assert mounts(service) == {"/keys": mounts(services(profile)["keys"])["/keys"]}
        assert {name: need["condition"] for name, need in service["depends_on"].items()} == awaited


@pytest.mark.parametrize("profile", BROKERS)
def test_every_url_fits_a_broker_of_the_profile(profile):
    for url in [url for service in programs(profile).values() for url in urls(service).values()]:
        broker = services(profile)[urlsplit(url).hostname]
        if url.startswith("https:"):
            assert broker["command"][-2:] == ["--listen", f"0.0.0.0:{urlsplit(url).port}"]
            continue
        assert urlsplit(url).port in [port["target"] for port in broker["ports"]]
        assert (urlsplit(url).port in ADMIN_PORTS) == url.startswith("http:")
        if url.startswith("amqp:"):
            assert login_of(url) == login(broker)
            assert login(broker)[0] != "guest"


def test_the_linked_brokers_have_the_plug_ins_that_the_tests_run_with(rabbit_node):
    for name in BROKERS["replication"]:
        (volume,) = services("replication")[name]["volumes"]
        assert Path(volume["source"]).read_text() == (rabbit_node.folder / "plugins").read_text()


def test_every_build_target_is_in_the_dockerfile():
    stages = re.findall(r"^FROM \S+ AS (\w+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert {service["build"]["target"] for service in programs("*").values()} == set(stages)


@pytest.mark.parametrize("profile", DEPLOYMENTS, ids=DEPLOYMENTS.values())
def test_the_parties_commands_train_against_local_brokers(profile, request, tmp_path):
    deployment, session = request.getfixturevalue(DEPLOYMENTS[profile]), f"t{secrets.token_hex(6)}"

    def local(url):
        """The local broker that stands in for the container in this URL."""
        broker = deployment.broker_for(urlsplit(url).hostname.partition("-")[2])
        return broker["admin_url" if url.startswith("http:") else "url"]

    def play(name, service):
        environment = service["environment"] | {key: local(url) for key, url in urls(service).items()}
        own = {"SESSION": session, "XDG_STATE_HOME": str(tmp_path / name), "KEYS": str(tmp_path / "keys")}
        return run(*service["command"], **environment | own)

    make_keys(tmp_path)
    parties = [in_background(play, name, service) for name, service in programs(profile).items()]
    assert_demo_agrees("".join(party.result() for party in parties))


def test_the_relay_and_the_parties_do_not_get_each_others_keys(tmp_path):
    keys, relay = services("relay")["keys"], services("relay")["relay"]
    assert keys["environment"] == {"KEYS": "/keys", "RELAY": relay["working_dir"]}
    assert mounts(relay) == {"/relay": mounts(keys)["/relay"]}
    assert mounts(keys)["/relay"] != mounts(keys)["/keys"]
    assert relay["depends_on"]["keys"]["condition"] == "service_completed_successfully"
    assert "--owner fedbus /app /keys /relay" in (ROOT / "Dockerfile").read_text()  # A new volume takes that owner.
    make_keys(tmp_path)
    assert set(os.listdir(tmp_path / "relay")) == {"federation.yaml", "relay.pem", "relay.key"}
    assert not (tmp_path / "keys" / "relay.key").exists()


def test_the_relay_becomes_healthy_and_the_parties_train_through_it(tmp_path):
    relay, address = services("relay")["relay"], f"127.0.0.1:{free_port()}"
    own = {"PATH": PATH, "KEYS": str(tmp_path / "keys"), "no_proxy": "127.0.0.1"}

    def local(words):
        return [re.sub(r"(relay|0\.0\.0\.0):8443", address, word) for word in words]

    def is_healthy():
        check = local(relay["healthcheck"]["test"][1:])
        return subprocess.run(check, cwd=tmp_path / "relay", env=own, capture_output=True).returncode == 0

    def play(name, service):
        environment = dict(zip(service["environment"], local(service["environment"].values()), strict=True))
        return run(*service["command"], **environment | own, XDG_STATE_HOME=str(tmp_path / name))

    make_keys(tmp_path, address)
    assert not is_healthy()
    server = Server(local(relay["command"]), tmp_path / "relay" / "output.log", own)
    try:
        server.wait_until(is_healthy)
        parties = [in_background(play, name, service) for name, service in programs("relay").items()]
        assert_demo_agrees("".join(party.result() for party in parties))
    finally:
        server.kill()


@pytest.fixture(scope="module")
def plan_in_image(tmp_path_factory):
    """What a `pytest` command would set up, among only the files that .dockerignore lets through."""
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert [rule for rule in rules if not rule.startswith("!")] == ["*", "**/__pycache__"]
    image = tmp_path_factory.mktemp("image")
    run("cp", "-Rp", *(rule[1:] for rule in rules if rule.startswith("!")), image)
    # An editable install would supply what is missing.
    script = f"import sys, pytest; sys.path = [p for p in sys.path if p != {str(ROOT)!r}]; sys.exit(pytest.main())"

    def plan(program, *arguments):
        assert program == "pytest"
        return run(sys.executable, "-c", script, *arguments, "--setup-plan", "-p", "no:cacheprovider", folder=image)

    return plan


def deployments_in(plan):
    return set(re.findall(r"SETUP +F deployment\b.*\['?(\w+)'?\]", plan))


def test_the_test_service_selects_tests_that_need_only_its_two_brokers(plan_in_image):
    plan = plan_in_image(*services("test")["tests"]["command"])
    assert deployments_in(plan) == {"rabbitmq", "pulsar"}
    assert "start_server" not in plan


def test_the_test_image_by_itself_selects_tests_that_need_no_broker(plan_in_image):
    command = (ROOT / "Dockerfile").read_text().rpartition("CMD")[2].replace("\\\n", "")
    plan = plan_in_image(*json.loads(command))
    assert deployments_in(plan) == {"local"}
    assert "start_server" not in plan


def test_make_test_can_take_its_brokers_from_compose():
    plan = run("make", "--dry-run", "--print-data-base", "test", "BROKERS=compose")
    assert "docker compose up --wait rabbitmq pulsar" in plan
    for key, inside in urls(services("test")["tests"]).items():
        url = urlsplit(inside)
        (port,) = [port for port in services("test")[url.hostname]["ports"] if port["target"] == url.port]
        outside = inside.replace(f"{url.hostname}:{url.port}", f"127.0.0.1:{port['published']}")
        assert f"test: {key} = {outside}\n" in plan


def test_the_workflows_pass_actionlint():
    workflows = list(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    run(tool("actionlint"), *workflows)
