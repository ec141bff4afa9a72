import json
import re
from dataclasses import asdict

import pytest

from federation.audit.verification import verify
from federation.cli.checks import peers
from federation.config import load_config
from federation.config.key_file import rotate_key_file
from mq_backends import BackendError
from tests.backends.test_rabbitmq import RIGHTS
from tests.cli.helpers import assert_fails, fedbus, finish, party_file
from tests.deployments import Deployment, on
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.testbed.certificates import Authority
from tests.testbed.rabbitmq import TlsRabbitNode
from tests.testbed.servers import free_port


def doctor(job, wait=0, **overrides):
    """Each check's outcome, detail and advice as one text, by name."""
    run = fedbus("doctor", party_file(job, GUEST, **{"staging": {"limit": MIB}} | overrides), "--json", "--wait", wait)
    assert "s3cret" not in run.stdout + run.stderr
    report = json.loads(run.stdout)
    failures = [check for check in report["checks"] if check["outcome"] == "failed"]
    assert (run.returncode, report["ok"]) == ((1, False) if failures else (0, True))
    assert all(check["advice"] for check in failures)
    return {check["name"]: "{outcome}: {detail} => {advice}".format(**check) for check in report["checks"]}


def assert_only_failure(checks, name, pattern):
    assert [each for each in checks if checks[each].startswith("failed")] == [name], checks
    assert re.search(pattern, checks[name]), checks[name]


def test_a_running_job_is_found_healthy_and_loses_nothing(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    host.remote(noise(2 * MIB), "before", 0, GUEST)
    checks = doctor(job, wait=90)
    assert all(check.startswith(("ok", "skipped")) for check in checks.values()), checks
    assert checks[f"peer {HOST}"].startswith("ok: it is online, and its keys and settings agree")
    assert (guest.get("before", 0, HOST)[0] == noise(2 * MIB)).all()
    guest.remote("after", "after", 0, HOST)
    assert host.get("after", 0, GUEST) == ["after"]
    guest.destroy()
    host.destroy()
    assert job.deployment.topics(job.session) == []


def test_two_doctors_that_run_at_once_see_each_other(job, start):
    other = start("doctor", party_file(job, HOST), "--wait", 90)
    assert doctor(job, wait=90)[f"peer {HOST}"].startswith("ok: it is online, and its keys and settings agree")
    assert f"ok       peer {GUEST}: it is online" in finish(other).stdout


@on("local", "rabbitmq_replicated")
def test_an_absent_peer_is_a_warning_and_nothing_is_left(job):
    checks = doctor(job, wait=3)
    assert checks[f"peer {HOST}"].startswith("warning: it did not answer")
    assert not [check for check in checks.values() if check.startswith("failed")]
    assert job.deployment.topics(job.session) == []


@on("local")
def test_a_check_in_the_middle_of_a_rotation_disturbs_nobody(job):
    listed = [job.member(GUEST), job.member(HOST)]
    rotate_key_file(job.key_file(HOST))
    guest, host = job.connect(GUEST, parties=listed), job.connect(HOST, parties=listed)
    host.remote("before", "value", 0, GUEST)
    host.flush()
    rotate_key_file(job.key_file(GUEST))  # The running guest has yet to load it.
    assert doctor(job, wait=90, parties=listed)[f"peer {HOST}"].startswith("ok: it is online")
    host.remote("after", "value", 1, GUEST)
    assert guest.get("value", 1, HOST) == ["after"]
    assert not {"keys", "refusal"} & {entry.kind for entry in verify(job.log_of(HOST)).entries}


@on("local")
def test_a_bad_file_is_reported_in_words(job):
    run = fedbus("doctor", party_file(job, GUEST, windw=1))
    assert_fails(run, "these checks failed: file")
    assert re.fullmatch(r"failed +file: .*guest-9999.yaml: windw: .*did you mean window.*\n +To mend: .*\n", run.stdout)


@on("local")
def test_keys_and_staging(job):
    checks = doctor(job, private_key=str(job.key_file(HOST)), staging={"limit": "1000TB"})
    assert_only_failure(checks, "keys", "does not match the public_key")
    assert (checks["broker"][:2], checks["staging"][:7]) == ("ok", "warning")
    assert_only_failure(doctor(job, state_dir=job.key_file(HOST) / "state"), "staging", "Not a directory")
    job.key_file(GUEST).chmod(0o644)
    assert_only_failure(doctor(job), "keys", "mode 644.*chmod 600")


@on("local")
def test_peers_that_disagree_are_told_apart(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    job.connect(HOST, max_message_size="64KiB")
    job.connect(HOST2, parties=[job.member(GUEST, key_owner="stranger"), job.member(HOST), job.member(HOST2)])
    checks = doctor(job, wait=90)
    assert checks[f"peer {HOST}"].startswith("failed: it is online, but max_message_size is 65536 there and 1048576")
    assert re.match(f"failed: .*keys do not match: its public_key for {GUEST}", checks[f"peer {HOST2}"])


@on("rabbitmq")
def test_an_absent_broker_a_wrong_login_and_missing_rights(job, rabbit_node):
    assert_only_failure(doctor(job, broker={"url": f"amqp://a:s3cret@127.0.0.1:{free_port()}"}), "broker", "refused")
    broker = {"url": f"amqp://{job.session}:s3cret@127.0.0.1:{rabbit_node.port}"}
    assert_only_failure(doctor(job, broker=broker), "login", "correct the login")
    rabbit_node.admin("PUT", f"users/{job.session}", {"password": "s3cret", "tags": ""})
    rabbit_node.admin("PUT", f"permissions/%2F/{job.session}", RIGHTS | {"write": "^$"})
    assert_only_failure(doctor(job, broker=broker), "permissions", "write access")


@on("rabbitmq_replicated")
def test_a_wrong_route_or_admin_url(job):
    admin_url = f"http://127.0.0.1:{free_port()}"
    assert_only_failure(doctor(job, broker={"admin_url": admin_url}), "links", "cannot reach the admin API")
    routes = {"10000": f"amqp://a:s3cret@127.0.0.1:{free_port()}"}
    assert_only_failure(doctor(job, wait=1, broker={"routes": routes}), "link to 10000", "broker.routes.10000")
    assert job.deployment.topics(job.session) == []


class SmallTlsRabbitNode(TlsRabbitNode):
    def _listeners(self):
        return f"{super()._listeners()}\nmax_message_size = {2 * MIB}"


@pytest.fixture
def rabbitmq_small_with_tls(tmp_path):
    node = SmallTlsRabbitNode(tmp_path / "node", Authority(tmp_path / "authority"))
    try:
        node.start()
        yield Deployment(node.url, [node])
    finally:
        node.kill()


@on("rabbitmq_small_with_tls")
def test_tls_and_the_size_limit(job):
    tls = asdict(job.deployment.servers[0].tls)
    checks = doctor(job, broker={"tls": tls}, max_message_size="3MiB")
    assert_only_failure(checks, "size", "lower max_message_size")
    assert checks["tls"].startswith("ok")
    assert_only_failure(doctor(job, broker={"tls": tls | {"ca": None}}), "tls", "set broker.tls.ca")
    by_address = {"tls": tls, "url": job.deployment.url.replace("localhost", "127.0.0.1")}
    assert_only_failure(doctor(job, broker=by_address), "tls", "use the host name")
    without_certificate = doctor(job, broker={"tls": {"ca": tls["ca"]}})
    assert any(check.startswith("failed") and "broker.tls.cert" in check for check in without_certificate.values())


@on("local")
@pytest.mark.parametrize(
    ("entry", "finding"),
    [
        ("builtins.eval", "warning: with builtins.eval, any peer can run any code"),
        ("tests.jobs.Jbo", "warning: tests.jobs.Jbo cannot be imported here"),
        ("federation.Stats", "warning: .* => write federation.progress.Stats instead"),
        ("federation.progress.Stats", "ok"),
        ("preset:sklearn", "ok"),
    ],
)
def test_entries_of_the_allow_list(job, entry, finding):
    assert re.match(finding, doctor(job, serialization={"allow": [entry, "__main__.Own"]})["allow"])


@on("rabbitmq")
@pytest.mark.parametrize(
    ("kind", "definition", "finding"),
    [
        ("policies", {"message-ttl": 60_000}, "warning: the policy .* has waited 60 s"),
        ("policies", {"max-length": 1000}, "warning: .*drop-head"),
        ("operator-policies", {"expires": 600_000}, "warning: .*deletes a queue"),
        ("policies", {"max-length": 1000, "overflow": "reject-publish"}, "ok"),
    ],
)
def test_policies_that_drop_messages(job, rabbit_node, kind, definition, finding):
    policy = {"pattern": job.session, "definition": definition, "apply-to": "queues"}
    rabbit_node.admin("PUT", f"{kind}/%2F/{job.session}", policy)
    assert re.match(finding, doctor(job, broker={"admin_url": rabbit_node.admin_url})["policies"])


@on("local")
@pytest.mark.parametrize(
    ("own", "route", "is_tried"),
    [
        ("localhost", "amqp://far.example", True),
        ("own.example", "amqps://far.example", True),
        ("own.example", "amqp://far.example", False),
        ("own.example", "amqps://localhost", False),
    ],
)
def test_a_routes_password_goes_no_new_way_in_the_clear(job, monkeypatch, own, route, is_tried):
    def refuse(settings):
        raise BackendError(settings.url)

    monkeypatch.setattr(peers, "open_backend", refuse)
    broker = {"url": f"amqps://{own}", "admin_url": f"https://{own}", "mode": "replication", "routes": {"10000": route}}
    config = load_config(job.config(GUEST, broker=broker))
    assert peers._try_route(config, "10000") == (f"the route fails: {route}" if is_tried else None)
