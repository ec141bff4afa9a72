"""Jobs and `doctor` on the ways that hospitals have: real squid, and real nginx."""

from federation.config import load_config
from federation.runtime import probing
from tests.cli.test_doctor import assert_only_failure, doctor
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, noise
from tests.relay.helpers import metrics
from tests.relay_deployments import BEHIND_PROXIES, IN_FRONT_OF_BROKERS, PROXY_LOGIN, use_proxy
from tests.testbed.servers import free_port, wait_until
from tests.testbed.squid import Squid

STEPS = ["proxy", "connection", "tls", "relay", "login", "broker", "size"]


@on(*BEHIND_PROXIES, *IN_FRONT_OF_BROKERS)
def test_a_job_runs_with_the_largest_messages_and_never_reconnects(job, caplog):
    job.shared["max_message_size"] = 4 * MIB
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(20 * MIB), "large", 0, HOST)
    assert (host.get("large", 0, GUEST)[0] == noise(20 * MIB)).all()
    for tag in range(20):
        host.remote(tag, "small", tag, GUEST)
        assert guest.get("small", tag, HOST) == [tag]
    guest.destroy()
    host.destroy()
    assert "lost the broker" not in caplog.text
    assert job.deployment.topics(job.session) == []


@on("relay")
def test_a_quiet_job_outlasts_a_proxys_patience(job, behind_nginx, caplog):
    """nginx waits 60 s and a read lasts 20 s. Here both are much shorter."""
    job.deployment, nginx = behind_nginx("proxy_read_timeout 3s; keepalive_timeout 100ms;")
    guest, host = (job.connect(party, timeouts={"broker": 8}) for party in (GUEST, HOST))
    wait_until(lambda: sum("/fedbus/read?" in line for line in nginx.requests()) >= 4 * 4, "each topic's fourth read")
    guest.remote("late", "value", 0, HOST)
    assert host.get("value", 0, GUEST) == ["late"]
    assert "lost the broker" not in caplog.text
    assert {line.split('" ')[1].split()[0] for line in nginx.requests()} == {"200"}


@on("relay_behind_nginx")
def test_answers_stream_through_a_stock_nginx(job, behind_nginx):
    job.deployment, nginx = behind_nginx()
    guest, host = job.connect(GUEST), job.connect(HOST)
    for tag in range(50):
        guest.remote(tag, "value", tag, HOST)
        assert host.get("value", tag, GUEST) == [tag]
    assert sum("/fedbus/read?" in line for line in nginx.requests()) < 25


@on("relay")
def test_a_slice_for_several_is_uploaded_once(job):
    job.shared["parties"] = [GUEST, *(hosts := [f"host:{number}" for number in range(3)])]
    guest, *receivers = (job.connect(party) for party in job.shared["parties"])
    for each in receivers:
        each.remote(None, "hello", 0, GUEST)
    guest.get("hello", 0, hosts)
    job.wait_until_online(GUEST, *hosts)
    before = metrics(job.deployment.node)
    guest.remote(noise(8 * MIB), "model", 0, hosts)
    assert all((each.get("model", 0, GUEST)[0] == noise(8 * MIB)).all() for each in receivers)
    assert metrics(job.deployment.node)["stored_bytes_total"] - before["stored_bytes_total"] < 9 * MIB


@on("relay_through_squid")
def test_doctor_follows_the_way_through_a_proxy_that_inspects(job, inspecting_squid):
    checks = doctor(job)
    assert [name for name in checks if name in STEPS and checks[name].startswith("ok")] == STEPS
    assert f"127.0.0.1:{inspecting_squid.port}" in checks["proxy"]
    assert "signed by 'test authority" in checks["tls"]
    wait_until(lambda: any("/publish" in line for line in inspecting_squid.requests()), "squid to have read it all")
    assert_only_failure(doctor(job, broker=job.deployment.node.settings), "tls", "if a proxy inspects TLS")


@on("relay")
def test_doctor_names_the_step_that_fails(job, start_server, behind_nginx, monkeypatch):
    node, closed = job.deployment.node, free_port()
    assert_only_failure(doctor(job, broker={"url": f"https://localhost:{closed}"}), "connection", "set HTTPS_PROXY")
    assert_only_failure(doctor(job, broker={"url": f"https://127.0.0.1:{node.port}"}), "tls", "use the host name")
    spy = {"parties": [job.member(GUEST, "spy"), job.member(HOST)], "private_key": job.key_file("spy")}
    assert_only_failure(doctor(job, **spy), "login", "`fedbus member`")
    spare = doctor(job, broker={"url": [node.url, absent := f"https://localhost:{closed}/spare"]})
    assert (spare[f"connection for {absent}"][:7], spare["size"][:2]) == ("warning", "ok")

    squid = start_server(Squid, [node.port, closed], ("nurse", "s3cret"))
    for login, port, step, complaint in [
        (None, node.port, "proxy", "wants a user name and password"),
        (("nurse", "not s3cret"), node.port, "proxy", "refuses the user name and password"),
        (("nurse", "s3cret"), free_port(), "proxy", "forbids connections .* only port 443"),
        (("nurse", "s3cret"), closed, "connection", "that the proxy can reach"),
    ]:
        use_proxy(monkeypatch, squid, login)
        assert_only_failure(doctor(job, broker={"url": f"https://localhost:{port}"}), step, complaint)
    use_proxy(monkeypatch, squid, PROXY_LOGIN)
    monkeypatch.setenv("NO_PROXY", "localhost")
    assert doctor(job)["proxy"].startswith("skipped")

    job.deployment, nginx = behind_nginx("client_max_body_size 4k;")
    assert_only_failure(
        doctor(job, broker={"url": f"https://localhost:{nginx.port}/other"}), "relay", "not a fedbus relay"
    )
    assert_only_failure(doctor(job), "size", r"\(413\).*raise its limit")


@on("relay")
def test_requests_shrink_to_what_a_proxy_takes(job, behind_nginx, caplog):
    job.deployment, nginx = behind_nginx("client_max_body_size 20k;")
    guest, host = job.connect(GUEST), job.connect(HOST)
    for tag, size in enumerate([30_000, 100_000, 5 * MIB]):
        guest.remote(noise(size), "value", tag, HOST)
    assert all((host.get("value", tag, GUEST)[0] == noise(size)).all() for tag, size in [(0, 30_000), (2, 5 * MIB)])
    assert "lost the broker" not in caplog.text
    assert 0 < sum('" 413 ' in line for line in nginx.requests()) < 20


@on("relay")
def test_doctor_gives_a_slow_line_its_time(job, proxy_to, monkeypatch):
    """The largest message needs more than twice the time that a small one is given."""
    monkeypatch.setattr(probing, "_ECHO_SECONDS", 1.0)
    monkeypatch.setattr(probing._Prober._echo, "__defaults__", (60,))
    slow = {"url": proxy_to(job.deployment.url, 800_000).url}
    assert probing.probe(load_config(job.config(GUEST, broker=slow)), 0).size_problem is None
