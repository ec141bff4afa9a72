"""`fedbus flower`, with each party in a process of its own."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from federation.protocol.rows import Received
from federation.staging.area import look_at
from testbed.flower import run_on_flower
from testbed.servers import wait_until
from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.deployments import on
from tests.jobs import ARBITER, HOST, HOST2, HOST3

EXAMPLE, SCRIPTED = Path(__file__).parents[2] / "examples/flower_app", Path(__file__).parent / "scripted_app"


class Sites:
    def __init__(self, job):
        self.job, self.folder, self.app = job, job.folder, SCRIPTED
        self._processes, self._round = {}, 0
        job.shared["parties"] = [ARBITER, HOST, HOST2]

    def start(self, party, *options, app=None, **overrides):
        file = party_file(self.job, party, **overrides)
        command = [sys.executable, "-m", "federation.cli", "flower", app or self.app, "--server", ARBITER, *options]
        if (app or self.app) != EXAMPLE:
            command += ["-c", f'folder="{self.folder}"']
        with (self.folder / f"{party}.log").open("a") as log:
            self._processes[party] = subprocess.Popen([*command, "--party-file", file], stdout=log, stderr=log)

    def start_all(self, *options, **overrides):
        for party in self.job.shared["parties"]:
            self.start(party, *options, **overrides)

    def plan(self, **orders):
        (self.folder / "plan").write_text(json.dumps({key.removeprefix("site"): each for key, each in orders.items()}))
        (self.folder / "plan").rename(self.folder / f"plan-{self._round}")

    def outcome(self):
        file, self._round = self.folder / f"outcome-{self._round}", self._round + 1
        wait_until(lambda: file.exists() or self._processes[ARBITER].poll() is not None, "the round", 200)
        assert file.exists(), self.log(ARBITER)
        return json.loads(file.read_text())

    def play(self, nodes=2, **orders):
        self.plan(nodes=nodes, **orders)
        return self.outcome()

    def status(self, party):
        return self._processes[party].wait(200)

    def kill(self, party):
        self._processes[party].kill()
        self._processes[party].wait()

    def log(self, party):
        return (self.folder / f"{party}.log").read_text()

    def kept(self, state_dir):
        rows = [row for folder in state_dir.glob("staging/*") for row in look_at(folder) or []]
        return [row for row in rows if isinstance(row, Received) and row.is_kept]

    def finish(self):
        self.plan(end=True)
        for party in self._processes:
            assert self.status(party) == 0, self.log(party)

    def changed_app(self, *changes):
        shutil.copytree(SCRIPTED, app := self.folder / "app")
        for old, new in changes:
            (app / "pyproject.toml").write_text((app / "pyproject.toml").read_text().replace(old, new))
        return app


@pytest.fixture
def sites(job):
    yield (sites := Sites(job))
    for party in sites._processes:
        sites.kill(party)


@on("local")
def test_the_weights_equal_those_from_flowers_own_runtime(sites, tmp_path):
    settings = "rounds=2 learning-rate=0.25"
    run_on_flower(EXAMPLE, 2, f'{settings} out="{tmp_path}/theirs"', tmp_path / "flower")
    sites.app = EXAMPLE
    sites.start_all("--run-config", f'{settings} out="{tmp_path}/ours"', "--wait", "200")
    sites.finish()
    assert np.load(tmp_path / "ours.npy").any()
    np.testing.assert_array_equal(np.load(tmp_path / "ours.npy"), np.load(tmp_path / "theirs.npy"), strict=True)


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
    sites.plan(nodes=1, site0="stall", ttl=1)
    wait_until((sites.folder / "at-work-0").exists, "the client to begin", 200)
    expired = [f"{HOST}: the message's ttl has passed"]
    assert sites.outcome() == expired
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
@pytest.mark.parametrize("kind", ["", "masking_"])
def test_numpy_clients_and_secure_aggregation(sites, kind):
    sites.job.shared["parties"].append(HOST3)
    sites.app = sites.changed_app(("counting:", f"legacy:{kind}"))
    sites.start_all("--wait", "200")
    sites.finish()
    np.testing.assert_allclose(np.load(sites.folder / "weights.npy"), [4, 4, 4], atol=0.01 if kind else 0)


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
def test_a_run_that_ended_well_leaves_no_fetched_value(sites):
    sites.start_all()
    sites.play()
    assert sites.kept(sites.folder / "state")
    sites.finish()
    assert sites.kept(sites.folder / "state") == []
