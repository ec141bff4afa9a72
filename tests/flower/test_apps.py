"""`fedbus flower`, with each party in a process of its own."""

import json
import os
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
from testbed.releases import code_of
from testbed.servers import wait_until
from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.deployments import on
from tests.jobs import ARBITER, HOST, HOST2, HOST3

EXAMPLE, SCRIPTED = Path(__file__).parents[2] / "examples/flower_app", Path(__file__).parent / "scripted_app"

DYING = """
import os, sys
from federation.cli import main
from federation.integrations.flower import grid, state
from federation.runs.joined import JoinedFederation
from federation.staging.area import HeldArea

def die(owner, name, *, after, when=lambda *_: True):
    real = getattr(owner, name)

    def call(*arguments, **options):
        is_due = when(*arguments)
        result = None if is_due and not after else real(*arguments, **options)
        return os._exit(9) if is_due else result

    setattr(owner, name, call)

is_reply = lambda fed, value, name, *_: name == "flower.reply"
{}
main()
"""
"""The command, killed at a call that the test names."""


class Sites:
    def __init__(self, job):
        self.job, self.folder, self.app = job, job.folder, SCRIPTED
        self._processes, self._round = {}, 0
        job.shared["parties"] = [ARBITER, HOST, HOST2]

    def start(self, party, *options, app=None, release=None, dies=None, **overrides):
        file = party_file(self.job, party, **overrides)
        program = ["-c", DYING.format(dies)] if dies else ["-m", "federation.cli"]
        command = [sys.executable, *program, "flower", app or self.app, "--server", ARBITER, *options]
        place = {"cwd": self.folder, "env": os.environ | {"PYTHONPATH": str(code_of(release))}} if release else {}
        if (app or self.app) != EXAMPLE:
            command += ["-c", f'folder="{self.folder}"']
        with (self.folder / f"{party}.log").open("a") as log:
            self._processes[party] = subprocess.Popen([*command, "--party-file", file], stdout=log, stderr=log, **place)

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

    def kill_all(self):
        for party in self._processes:
            self.kill(party)

    def forget(self, since=0):
        """The rounds from that one on."""
        for file in [*self.folder.glob("plan-*"), *self.folder.glob("outcome-*")]:
            if int(file.name.partition("-")[2]) >= since:
                file.unlink()
        self._round = since

    def run_id(self):
        return int((self.folder / "run-id").read_text())

    def left_on_disk(self):
        return [file for file in (self.folder / "state").rglob("*") if file.is_file() and file.suffix != ".tfrecord"]

    def changed_app(self, *changes):
        shutil.copytree(SCRIPTED, app := self.folder / "app")
        for old, new in changes:
            (app / "pyproject.toml").write_text((app / "pyproject.toml").read_text().replace(old, new))
        return app


@pytest.fixture
def sites(job):
    yield (sites := Sites(job))
    sites.kill_all()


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
