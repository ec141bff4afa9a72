"""The commands, with a script that uses `join`."""

import json
import os
import sys

import pytest

import federation
from tests.cli.helpers import assert_fails, fedbus, finish, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, in_background
from tests.testbed.servers import wait_until

pytestmark = on("local")

COUNT = """
import os, sys, time, federation
with federation.join(fresh="ANEW" in os.environ) as fed:
    print("state", fed.state)
    if fed.state is None:
        fed.save("saved")
    fed.remote(1, "hello", 0, fed.parties())
    fed.get("hello", 0, fed.parties())
    fed.flush()
    if os.environ.get("HOLD"):
        print("holding")
        fed.get("never", 0, fed.parties())
    if os.environ.get("CRASH") == str(fed.party):
        list(fed.incoming())  # Until the other has finished.
        while len(os.listdir(sys.argv[1] + "/state/staging")) > 1:
            time.sleep(0.01)
        os._exit(3)
"""


@pytest.fixture
def command(job):
    for party in GUEST, HOST:
        party_file(job, party)
    return lambda *flags: ["run", job.folder, *flags, "--", sys.executable, "-c", COUNT, job.folder]


def session_of(run):
    return run.stderr.splitlines()[0].removeprefix("Session ")


def states_in(run):
    return sorted(line.split()[0] + " " + line.split()[-1] for line in run.stdout.splitlines() if "state" in line)


def leaves_nothing(job):
    return job.deployment.topics(job.session) == os.listdir(job.folder / "state/staging") == []


@pytest.mark.parametrize(("flags", "state", "words"), [([], "saved", "Going on"), (["--fresh"], None, "Starting over")])
def test_the_same_command_goes_on_or_starts_over_in_the_same_session(job, command, start, flags, state, words):
    held = start(*command(), env=os.environ | {"HOLD": "1"})
    for _ in GUEST, HOST:
        assert any("holding" in line for line in held.stdout)
    beside = None if flags else fedbus(*command())
    held.terminate()
    session = session_of(finish(held))
    for other in [beside, fedbus(*command(), "another argument")] if beside else []:
        assert (session_of(other) != session, states_in(other)) == (True, [f"{GUEST} None", f"{HOST} None"])

    again = fedbus(*command(*flags))
    assert (again.returncode, session_of(again), words in again.stderr) == (0, session, True), again.stderr
    assert states_in(again) == [f"{GUEST} {state}", f"{HOST} {state}"]
    assert leaves_nothing(job)


@pytest.mark.parametrize(("crashing", "audit"), [(GUEST, True), (HOST, False)])
def test_a_party_that_has_finished_the_run_is_not_started_again(job, command, crashing, audit):
    for party in GUEST, HOST:
        party_file(job, party, audit=audit)
    assert_fails(fedbus(*command(), env=os.environ | {"CRASH": crashing}), f"{crashing} exited with status 3")
    again = fedbus(*command())
    assert (again.returncode, states_in(again)) == (0, [f"{crashing} saved"]), again.stderr
    assert leaves_nothing(job)


@pytest.mark.parametrize("crashing", [GUEST, HOST])
def test_a_program_that_starts_over_is_not_said_to_go_on_and_gets_every_party(job, command, crashing):
    assert_fails(fedbus(*command(), env=os.environ | {"CRASH": crashing}), f"{crashing} exited with status 3")
    again = fedbus(*command(), env=os.environ | {"ANEW": "1"})
    assert (again.returncode, states_in(again)) == (0, [f"{GUEST} None", f"{HOST} None"]), again.stderr
    assert [words in again.stderr.lower() for words in ("starting over", "going on", "not started")] == [1, 0, 0]


def test_status_follows_a_run_and_the_other_commands_lose_nothing_of_it(job):
    job.shared["staging"] = {"keep_for": 3600}
    file, out = party_file(job, HOST), job.folder / "out"
    send = ["send", file, file, "--raw", "--to", GUEST, "--name", "n"]
    receive = ["receive", file, "--from", GUEST, "--name", "model", "--out", out]

    joining = in_background(federation.join, job.config(HOST))
    wait_until(lambda: job.status(HOST).is_waiting_for_run, "the lobby")
    assert "It is waiting to enter a run." in fedbus("status", file).stdout
    with federation.join(job.config(GUEST)) as guest:
        with joining.result(60) as host:
            run = host.run_id
            host.save(bytes(2048))
            guest.remote("unsaved", "model", 0, HOST)
            host.get("model", 0, GUEST)
            assert f"It is in run {run}, led by {GUEST}.\nIt has a checkpoint of 2." in fedbus("status", file).stdout
            assert_fails(fedbus(*send), "already connected")
            assert f"ok       peer {GUEST}: it is online" in fedbus("doctor", file).stdout
            host.abort("stopped")

        text, facts = fedbus("status", file).stdout, json.loads(fedbus("status", file, "--json").stdout)["run"]
        assert f"Run {run}, led by {GUEST}, is unfinished." in text
        assert "start the same command again" in text
        assert (facts["id"], facts["checkpoint_bytes"] // 1024, bool(facts["saved_at"])) == (run, 2, True)
        for arguments in send, receive:
            assert_fails(fedbus(*arguments), f"has not finished run {run}")
        assert f"The unfinished run {run}, which has a checkpoint of 2." in fedbus("clean", file, input="n\n").stdout
        party_file(job, HOST, staging={"keep_for": "1d"})
        assert "Expired values removed: 0" in fedbus("clean", file, "--expired").stdout

        with federation.join(job.config(HOST)) as host:
            assert (host.run_id, host.state, host.get("model", 0, GUEST)) == (run, bytes(2048), ["unsaved"])
    assert fedbus("status", file).stdout.splitlines()[:2] == [
        f"{HOST} has nothing staged in session {job.session}.",
        f"The last run that it finished is {run}.",
    ]
