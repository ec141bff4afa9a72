"""Starts `fedbus flower`, with each party in a process of its own, and steers the scripted app."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from federation.protocol.rows import Received
from federation.staging.area import look_at
from tests.cli.helpers import party_file
from tests.jobs import ARBITER, HOST, HOST2
from tests.testbed.releases import code_of
from tests.testbed.servers import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/flower_app"
SCRIPTED, PROBING = Path(__file__).parent / "scripted_app", Path(__file__).parent / "probing_app"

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
