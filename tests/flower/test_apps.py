"""`fedbus flower`, with each party in a process of its own."""

import shutil
import signal

import numpy as np
import pytest

from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.deployments import on
from tests.flower.sites import SCRIPTED
from tests.jobs import ARBITER, HOST, HOST2, HOST3
from tests.testbed.servers import wait_until


@on("local")
def test_state_lasts_between_rounds_and_across_a_restart_of_either_side(sites):
    sites.start(ARBITER, "-c", "mebibytes=3")
    sites.start(HOST)
    sites.start(HOST2, "--node-config", "step=10")
    assert sites.play() == [1, 10]
    sites.plan(site1="die")
    assert sites.status(HOST2) == 9
    sites.start(HOST2, "--node-config", "step=10")
    assert sites.outcome() == [2, 20]
    sites.kill(ARBITER)
    (sites.folder / "outcome-1").unlink()
    sites.start(ARBITER, "--wait", "200")
    wait_until((sites.folder / "outcome-1").exists, "the last round again", 200)
    assert sites.play() == [4, 40]
    sites.finish()


@on("local")
def test_a_lost_client_is_left_out_and_comes_back(sites):
    sites.start(ARBITER, "-c", "mebibytes=3", timeouts={"peer": 8}, window="1MiB")
    sites.start(HOST)
    sites.start(HOST2)
    assert sites.play() == [1, 1]
    assert sites.play(site1="die") == [2, f"{HOST2}: it has left or gone silent"]
    assert sites.play(nodes=1) == [3]
    sites.start(HOST2)
    assert sites.play() == [4, 2]
    sites.kill(HOST2)
    assert len(sites.play(nodes=1)) in (1, 2)
    del sites._processes[HOST2]
    sites.finish()
    sites.start(HOST2)
    assert (sites.status(HOST2), sites.left_on_disk()) == (0, []), sites.log(HOST2)


@on("local")
def test_a_failing_or_slow_client_spoils_one_round_and_its_error_stays_at_home(sites):
    sites.start_all()
    assert sites.play(site0="raise") == ["ValueError", 1]
    assert "patient 4711" in sites.log(HOST)
    assert "patient 4711" not in sites.log(ARBITER)
    assert sites.play(site0="stall", site1="stall", timeout=0.5) == []
    (sites.folder / "go-on").touch()
    assert sites.play() == [2, 3]
    sites.finish()


@on("local")
@pytest.mark.parametrize("loss", ["state_dir", "keep_for"])
def test_a_client_that_comes_back_without_the_request_spoils_one_round(sites, loss):
    own = {"state_dir": str(sites.folder / "own"), "staging": {"keep_for": 0} if loss == "keep_for" else {}}
    sites.start(ARBITER)
    sites.start(HOST)
    sites.start(HOST2, **own)
    sites.plan(nodes=2, site1="stall")
    wait_until((sites.folder / "at-work-1").exists, "the client to begin", 200)
    wait_until(lambda: not sites.job.staged_bytes(ARBITER, "out"), "its acknowledgement")
    if loss == "keep_for":
        wait_until(lambda: not sites.kept(sites.folder / "own"), "the request to expire")
    sites.kill(HOST2)
    if loss == "state_dir":
        shutil.rmtree(sites.folder / "own")
    sites.start(HOST2, **own)
    assert sites.outcome() == [1, f"{HOST2}: it came back without the request"]
    assert sites.play() == [2, 1]
    sites.finish()


@on("local")
def test_a_slow_client_skips_the_requests_that_expired_meanwhile(sites):
    sites.job.shared["parties"] = [ARBITER, HOST]
    sites.start_all()
    sites.plan(nodes=1, site0="stall", timeout=0)
    wait_until((sites.folder / "at-work-0").exists, "the client to begin", 200)
    expired = [f"{HOST}: the message's ttl has passed"]
    assert sites.outcome() == []
    assert [sites.play(nodes=1, ttl=1) for _ in range(2)] == [expired] * 2
    (sites.folder / "go-on").touch()
    assert sites.play(nodes=1) == [2]
    sites.finish()


@on("local")
def test_a_send_that_waits_for_room_ends_at_the_timeout_and_at_a_signal(sites):
    sites.job.shared["parties"] = [ARBITER, HOST]
    sites.start(ARBITER, "-c", "mebibytes=8", timeouts={"peer": 600}, window="1MiB")
    sites.start(HOST)
    assert sites.play(nodes=1) == [1]
    sites.kill(HOST)
    assert sites.play(nodes=1, timeout=0.5) == []
    sites.plan(nodes=1)
    sites._processes[ARBITER].terminate()
    assert sites.status(ARBITER) == 128 + signal.SIGTERM


@on("local")
@pytest.mark.parametrize("allowed", ["flower.welcome", "flower.request"])
def test_the_servers_own_failure_ends_an_older_app_too(sites, allowed):
    sites.app = sites.changed_app(("counting:", "legacy:"))
    sites.start(ARBITER, "--wait", "200", egress=[{"to": ["host"], "names": [allowed]}])
    sites.start(HOST)
    sites.start(HOST2)
    assert sites.status(ARBITER) == 1
    assert "egress" in sites.log(ARBITER).splitlines()[-1]


@on("local")
def test_an_error_in_the_servers_app_says_where_it_is(sites):
    sites.plan(open="no-such-file")
    sites.start(ARBITER, "--wait", "0")
    assert sites.status(ARBITER) == 1
    assert 'counting.py", line' in sites.log(ARBITER)


@on("local")
def test_numpy_clients(sites):
    sites.app = sites.changed_app(("counting:", "legacy:"))
    sites.start_all("--wait", "200")
    sites.finish()
    np.testing.assert_array_equal(np.load(sites.folder / "weights.npy"), [3, 3, 3])


@on("local")
def test_secure_aggregation_drops_a_client_which_then_does_not_wait_for_the_server_that_has_left(sites):
    sites.job.shared["parties"].append(HOST3)
    sites.app = sites.changed_app(("counting:", "legacy:masking_"))
    for party in ARBITER, HOST, HOST2:
        sites.start(party, "--wait", "200")
    sites.start(HOST3, "--node-config", "drops=true", timeouts={"peer": 600})
    assert sites.status(ARBITER) == 0, sites.log(ARBITER)
    (sites.folder / "go-on").touch()
    sites.finish()
    np.testing.assert_allclose(np.load(sites.folder / "weights.npy"), [2 + 1.5] * 3, atol=0.01)


@on("local")
def test_a_running_app_takes_changes_of_members_and_keys(sites):
    sites.job.shared["parties"] = [ARBITER, HOST]
    sites.start_all()
    assert sites.play(nodes=1) == [1]
    sites.job.shared["parties"] = [HOST]
    party_file(sites.job, HOST)
    wait_until(lambda: f"as it was: {ARBITER} is not among" in sites.log(HOST), "the client to refuse its file", 200)
    sites.job.shared["parties"] = [ARBITER, HOST, HOST2]
    sites.job.key_file(ARBITER).unlink()  # It gets a new one, which its old one does not vouch for.
    for party in ARBITER, HOST:
        party_file(sites.job, party)
    sites.start(HOST2)
    assert sites.play() == [2, 1]
    (sites.folder / "at-work-0").unlink()
    sites.plan(nodes=2, site0="stall")
    sites.job.shared["parties"] = [ARBITER, HOST2]
    wait_until((sites.folder / "at-work-0").exists, "the client to begin", 200)
    party_file(sites.job, ARBITER)
    count, reason = sites.outcome()
    assert (count, reason.partition(": ")[0]) == (2, HOST)
    assert sites.play(nodes=1) == [3]
    sites.kill(HOST)
    del sites._processes[HOST]
    sites.finish()


@on("local")
def test_a_site_runs_only_its_own_app(sites):
    sites.start(ARBITER, "--wait", "0")
    sites.start(HOST)
    sites.start(HOST2, app=sites.changed_app(("1.0.0", "2.0.0")))
    assert sites.status(HOST2) == 1
    assert "runs the app fedbus/scripted 1.0.0, but this site was given fedbus/scripted 2.0.0" in sites.log(HOST2)
    del sites._processes[HOST2]
    assert sites.play(nodes=1)[0] == 1
    sites.finish()


@on("local")
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["-c", "rnuds=3"], "'rnuds', which is not in the app's"),
        (["-c", "rounds"], "expected KEY=VALUE"),
        (["--server", "nobody:1"], "nobody:1"),
    ],
)
def test_a_mistake_is_named_in_one_line(sites, options, complaint):
    file = party_file(sites.job, ARBITER)
    assert_fails(fedbus("flower", SCRIPTED, "--server", ARBITER, "--party-file", file, *options), complaint)


@on("local")
def test_the_same_command_starts_a_new_run_and_each_leaves_only_its_audit_log(sites):
    run_ids = set()
    for _ in range(2):
        sites.start_all("-c", "mebibytes=3")
        assert [sites.play() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
        kept = sites.kept(sites.folder / "state")
        assert {row.tag for row in kept if row.name in ("flower.request", "flower.reply")} <= {"2"}
        sites.finish()
        assert sites.left_on_disk() == []
        run_ids.add(sites.run_id())
        sites.forget()
    assert len(run_ids) == 2


@on("local")
@pytest.mark.parametrize("release", [None, "0.2"])
def test_an_interrupted_run_goes_on_unless_the_server_starts_over(sites, release):
    sites.start_all(release=release)
    assert sites.play() == [1, 1]
    first = sites.run_id()
    sites.kill_all()
    sites.forget()
    sites.start(HOST)
    sites.start(HOST2)
    sites.start(ARBITER, "--fresh")
    assert sites.play() == [1, 1]
    assert (second := sites.run_id()) != first
    sites.plan(open="no-such-file")
    assert [sites.status(party) for party in (ARBITER, HOST, HOST2)] == [1, 1, 1]
    sites.forget(since=1)
    sites.start_all()
    assert (sites.play(), sites.run_id()) == ([2, 2], second)
    sites.finish()
    assert sites.left_on_disk() == []


@on("local")
def test_an_interrupted_run_of_the_last_release_goes_on_even_if_its_migration_is_killed(sites):
    sites.start_all(release="0.2")
    assert sites.play() == [1, 1]
    run_id = sites.run_id()
    for file in sites.folder.glob("at-work-*"):
        file.unlink()
    sites.plan(nodes=2, site0="stall", site1="stall")
    wait_until(lambda: len(list(sites.folder.glob("at-work-*"))) == 2, "the second round", 200)
    sites.kill_all()
    sites.forget(since=1)
    assert [file.name for file in sites.left_on_disk()].count("flower-state") == 3
    for dies in 'die(HeldArea, "destroy", after=False)', *(f'die(state, "save", after={n})' for n in (0, 1)):
        sites.start(ARBITER, dies=dies)
        assert sites.status(ARBITER) == 9, sites.log(ARBITER)
    sites.start_all()
    assert (sites.play(), sites.run_id()) == ([2, 2], run_id)
    sites.finish()
    assert sites.left_on_disk() == []


@on("local")
@pytest.mark.parametrize("name", ["flower.join", "model"])
def test_only_another_jobs_undelivered_values_are_in_the_way(sites, name):
    with sites.job.connect(ARBITER) as fed:
        fed.remote(None, name, 1, HOST)
    sites.plan(end=True)
    sites.start(ARBITER, "--wait", "0")
    assert sites.status(ARBITER) == (name == "model"), sites.log(ARBITER)
    assert ("not yet fetched or delivered" in sites.log(ARBITER)) == (name == "model")


@on("local")
@pytest.mark.parametrize("after", [False, True])
def test_a_client_that_is_killed_at_its_reply_counts_each_request_once(sites, after):
    sites.job.shared["parties"] = [ARBITER, HOST]
    sites.start(ARBITER)
    sites.start(HOST, dies='die(JoinedFederation, "save", after=False)')
    sites.plan(nodes=1, twice=True)
    assert sites.status(HOST) == 9, sites.log(HOST)
    sites.start(HOST, dies=f'die(JoinedFederation, "remote", after={after}, when=is_reply)')
    assert sites.status(HOST) == 9, sites.log(HOST)
    sites.start(HOST)
    assert sorted(sites.outcome()) == [1, 2]
    assert sites.play(nodes=1) == [3]
    sites.finish()


@on("local")
def test_a_reply_that_changes_no_state_is_not_made_again_once_it_is_sent(sites):
    sites.job.shared["parties"] = [ARBITER, HOST]
    sites.start(ARBITER)
    dies = 'die(JoinedFederation, "remote", after=True, when=lambda *call: is_reply(*call) and call[3] == "1")'
    sites.start(HOST, dies=dies)
    assert sites.play(nodes=1) == [1]
    sites.plan(nodes=1, site0="draw")
    assert sites.status(HOST) == 9, sites.log(HOST)
    sites.start(HOST)
    drawn = sites.outcome()
    assert sites.play(nodes=1) == [2]
    assert drawn == list(map(int, (sites.folder / "draws").read_text().split()))
    sites.finish()


@on("local")
def test_a_server_that_is_killed_before_its_welcome_or_as_it_ends_goes_on(sites):
    sites.job.shared["parties"] = [ARBITER, HOST]
    forgetting = "grid.FederatedGrid._welcome = lambda self, *_: (self._save(0), os._exit(9))"
    sites.start(ARBITER, dies=forgetting)
    sites.start(HOST)
    assert sites.status(ARBITER) == 9, sites.log(ARBITER)
    sites.start(ARBITER, dies='die(JoinedFederation, "close", after=False)')
    assert sites.play(nodes=1) == [1]
    sites.plan(end=True)
    assert sites.status(ARBITER) == 9, sites.log(ARBITER)
    sites.forget()
    sites.start(ARBITER)
    assert [sites.status(party) for party in (ARBITER, HOST)] == [0, 0]
    assert sites.left_on_disk() == []
