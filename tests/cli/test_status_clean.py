import json
import os

from federation.config import load_config
from federation.runtime.status import read_status
from federation.sums.messages import replies_name
from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2, MIB, in_background, noise
from tests.testbed.servers import wait_until


def status_of(job, party):
    return read_status(load_config(job.config(party)))


def wait_for_ever(fed):
    fed.get("never", 0, fed.parties())


@on("local")
def test_status_shows_a_running_job_and_takes_nothing(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest, host, name = job.connect(GUEST), job.connect(HOST), "odd\x1b[2J\x9b\nname"
    host.remote(noise(MIB), name, 7, GUEST)
    host.flush()
    guest.remote(1, "model", 8, HOST2)
    guest.remote(1, replies_name("mean"), "1#0.1", HOST2)
    update = in_background(guest.get, "update", 8, HOST)
    wait_until(lambda: (now := status_of(job, GUEST)).waits and now.peers[0].state == "online", "the wait to show")

    file = party_file(job, GUEST, session="other", broker={"url": "amqp://fed:${FEDBUS_UNSET}@127.0.0.1"})
    text, as_json = (fedbus("status", file, "--session", job.session, *flags).stdout for flags in ([], ["--json"]))
    for expected in [
        f"{GUEST} is running in session {job.session}.\nPeers:\n  {HOST}: online",
        f"{HOST2}: not seen",
        f"Waiting for:\n  a value: 'update', tag '8', from {HOST}, for 0:",
        f"Sent, not yet acknowledged:\n  'model', tag '8', to {HOST2}",
        f"  'mean', tag '1' (a reply in step 1 of a sum), to {HOST2}",
        f"Received, not yet fetched:\n  {name!r}, tag '7', from {HOST}: 1.0 MiB",
    ]:
        assert expected in text
    assert (text + as_json).replace("\n", "").isprintable()
    facts = json.loads(as_json)
    assert (facts["is_running"], facts["unfetched"][0]["name"], facts["waits"][0]["peers"]) == (True, name, [HOST])

    host.remote("late", "update", 8, GUEST)
    assert update.result(60) == ["late"]
    assert (guest.get(name, 7, HOST)[0] == noise(MIB)).all()


@on("local")
def test_status_of_a_job_that_never_ran_makes_nothing(job):
    assert "has nothing staged" in fedbus("status", party_file(job, GUEST)).stdout
    assert_fails(fedbus("status", party_file(job, GUEST), "--session", "\udcff"), "not valid utf-8 text")
    assert not (job.folder / "state").exists()


@on("local")
def test_clean_refuses_a_running_job_and_asks_about_a_dead_one(job):
    file, guest, host = party_file(job, GUEST), job.connect(GUEST), job.connect(HOST)
    host.remote(1, "precious", 0, GUEST)
    host.flush()
    assert_fails(fedbus("clean", file, "--yes"), "is running")
    guest.close()
    for answer in "n\n", "":
        declined = fedbus("clean", file, input=answer)
        assert_fails(declined, "nothing was removed")
        assert declined.stdout.index("'precious'") < declined.stdout.index("Remove it?")
    assert status_of(job, GUEST).unfetched
    assert fedbus("clean", file, input="y\n").returncode == 0
    assert not status_of(job, GUEST).has_state


def test_clean_leaves_only_the_audit_logs_of_a_killed_job(job):
    guest, host = job.spawn(wait_for_ever, GUEST), job.connect(HOST)
    host.remote(noise(2 * MIB), "unread", 0, GUEST)
    host.flush()
    guest.kill()
    host.close()
    assert job.deployment.topics(job.session)
    runs = [fedbus("clean", party_file(job, party), "--yes") for party in (GUEST, HOST)]
    assert [(run.returncode, run.stderr) for run in runs] == [(0, ""), (0, "")]
    assert f"'unread', tag '0', from {HOST}: 2.0 MiB" in runs[0].stdout
    assert job.deployment.topics(job.session) == os.listdir(job.folder / "state/staging") == []
    assert len(list(job.folder.glob("state/audit/*.tfrecord"))) == 2
