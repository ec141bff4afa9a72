"""One broker per party id. The rest of the contract is in the suites that run on every deployment."""

import itertools

import pytest

from federation import ConfigError, PeerLostError
from mq_backends.admin import AdminApi
from tests.deployments import REPLICATED, Replicated, on
from tests.jobs import ARBITER, GUEST, HOST, HOST2, MIB, Job, in_background, noise
from tests.testbed.servers import free_port, wait_until

pytestmark = on(*REPLICATED)

THREE = [GUEST, HOST, ARBITER]


@pytest.fixture
def spare_broker(deployment, tmp_path):
    """One more broker of the deployment's kind, not yet started."""
    server = type(deployment.servers[0])(tmp_path / "spare")
    yield server
    server.kill()


def greet_everyone(fed):
    fed.remote(str(fed.party), "greeting", 0, fed.parties())
    assert fed.get("greeting", 0, fed.parties()) == [str(party) for party in fed.parties()]
    fed.destroy()


def test_jobs_started_in_every_order_leave_nothing(deployment, tmp_path):
    sessions = []
    for order in itertools.permutations(THREE):
        job = Job(deployment, tmp_path)
        job.shared["parties"] = THREE
        sessions.append(job.session)
        try:
            for greeted in [in_background(greet_everyone, job.connect(party)) for party in order]:
                greeted.result(120)
        finally:
            job.end()
    assert [name for name in deployment.topics("") if any(session in name for session in sessions)] == []


def test_the_far_broker_may_be_down_at_first_and_a_third_sees_nothing(job, spare_broker):
    first, third = job.deployment.servers
    job.deployment = Replicated([first, spare_broker, third])
    job.shared["parties"] = [GUEST, HOST, HOST2]
    job.allow_for_a_broker_start()
    guest, bystander = job.connect(GUEST), job.connect(HOST2)
    guest.remote(noise(5 * MIB), "secret", 0, HOST)
    spare_broker.start()
    assert (job.connect(HOST).get("secret", 0, GUEST)[0] == noise(5 * MIB)).all()
    guest.remote("public", "note", 0, HOST2)
    assert bystander.get("note", 0, GUEST) == ["public"]
    wait_until(lambda: spare_broker.bytes_received(job.session) >= 5 * MIB, "the far broker's statistics")
    assert 0 < wait_until(lambda: third.bytes_received(job.session), "the third broker's statistics") < MIB


def test_a_wrong_route_names_the_peer_and_the_state_of_the_link(job):
    scheme = job.deployment.url.partition(":")[0]
    options = f"?admin_url=http://127.0.0.1:{free_port()}" if scheme == "pulsar" else ""
    routes = {"10000": f"{scheme}://127.0.0.1:{free_port()}{options}"}
    guest = job.connect(GUEST, broker={"routes": routes}, timeouts={"join": 2})
    guest.remote(1, "value", 0, HOST)
    with pytest.raises(PeerLostError, match=f"link to id 10000 .*{HOST}"):
        guest.flush()


def test_a_missing_route_is_a_config_error(job):
    with pytest.raises(ConfigError, match=f"no route for id 10000, to reach {HOST}"):
        job.connect(GUEST, broker={"routes": {}})


def test_admin_calls_do_not_grow_with_what_is_sent(job, monkeypatch):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(0, "first", 0, HOST)
    guest.flush(120)
    calls, request = [], AdminApi.request
    monkeypatch.setattr(AdminApi, "request", lambda *call: calls.append(call[1:3]) or request(*call))
    for number in range(20):
        guest.remote(noise(MIB * (number % 3)), f"name-{number}", number, HOST)
        host.get(f"name-{number}", number, GUEST)
    assert len(calls) <= 4  # A backend may prepare the data topic on its first use.
