"""The backend of `torch.distributed`. Its tests run where torch is installed."""

import json
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.cli.helpers import fedbus
from tests.codec.test_oldest_libraries import run_there
from tests.deployments import NETWORKED, on
from tests.jobs import GUEST, HOST
from tests.test_manual import blocks
from tests.testbed.fate import fate_python, fedbus_environment

pytestmark = pytest.mark.timeout(1800)  # The first run installs the environment.
ROOT = Path(__file__).parents[2]

CRASH_ONCE = """
import pathlib, sys, time, torch, torch.distributed as dist
import federation.integrations.torch
dist.init_process_group("fedbus", init_method="fedbus://")
dist.all_reduce(total := torch.ones(1))
if dist.get_rank() == 1 and not (mark := pathlib.Path(sys.argv[1], "crashed")).exists():
    while not list(mark.parent.glob("state/audit/*")) or list(mark.parent.glob("state/staging/*-site-1-*/")):
        time.sleep(0.01)  # Until the other has finished.
    mark.touch()
    raise KeyError
print("total", total.item())
"""
FAILING = """
import sys, torch, torch.distributed as dist
import federation.integrations.torch
dist.init_process_group("fedbus", init_method="fedbus://")
dist.all_reduce(torch.ones(1), async_op=True) if dist.get_rank() else dist.recv(torch.ones(1), 1)
"""


@pytest.mark.parametrize("subject", ["collectives", "failures", "objects", "training"])
def test_the_backend_passes_its_tests(subject):
    file = f"tests/distributed/inside_{subject}.py"
    assert b"skipped" not in run_there("-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", file)


@on(*NETWORKED)
def test_a_model_is_trained_twice_through_a_broker(job):
    files = [job.folder / f"{rank}.yaml" for rank in range(2)]
    for file, party in zip(files, [GUEST, HOST], strict=True):
        file.write_text(json.dumps(job.config(party), default=str))
    assert json.loads(run_there("-m", "tests.distributed.over_a_broker", *files)) == [[[[1.5]] * 2] * 2] * 2


def run(folder, *arguments):
    command = [fate_python(), "-m", "federation.cli", "run", folder, "--", fate_python(), *arguments]
    return subprocess.run(command, env=fedbus_environment() | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)


def test_fedbus_run_starts_every_rank_again_though_some_had_finished(tmp_path):
    fedbus("init", tmp_path, "--parties", "site:1,site:2", check=True)
    assert "KeyError" in run(tmp_path, "-c", CRASH_ONCE, tmp_path).stderr
    again = run(tmp_path, "-c", CRASH_ONCE, tmp_path)
    assert (again.returncode, again.stdout.count("total 2.0")) == (0, 2)
    assert ("unfinished" in again.stderr, "Exception" in again.stderr) == (False, False)


@pytest.mark.parametrize(("ending", "told"), [("raise KeyError", "KeyError"), ("sys.exit(1)", "SystemExit")])
def test_a_script_that_fails_with_a_call_under_way_tells_the_others(tmp_path, ending, told):
    fedbus("init", tmp_path, "--parties", "site:1,site:2", check=True)
    start = partial(subprocess.Popen, [fate_python(), "-c", FAILING + ending], stderr=subprocess.PIPE, text=True)
    ranks = [start(env=fedbus_environment() | {"FEDBUS_CONFIG": tmp_path / f"site-{each}.yaml"}) for each in (1, 2)]
    errors = [each.communicate(timeout=200)[1] for each in ranks]
    assert f"DistBackendError: rank 1 (site:2): the peer aborted: {told}" in errors[0]
    assert [(each.returncode, "Exception ignored" in "".join(errors)) for each in ranks] == [(1, False)] * 2


def test_the_diloco_example_learns_the_whole_curve(tmp_path):
    fedbus("init", tmp_path, "--parties", "site:1,site:2,site:3", check=True)
    done = run(tmp_path, ROOT / "examples/diloco.py")
    first, *_, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert (done.returncode, last < 0.01 < first) == (0, True), done.stdout + done.stderr


def test_the_manuals_script(tmp_path):
    (script,), (commands,) = blocks("torch.md", "python"), blocks("torch.md", "sh")
    (tmp_path / "train.py").write_text(script)
    environment = fedbus_environment() | {"PATH": f"{fate_python().parent}{os.pathsep}{os.environ['PATH']}"}
    commands = f'fedbus() {{ python -m federation.cli "$@"; }}\n{commands}'
    output = subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path, env=environment, text=True)
    assert output.count("the mean gradient is 1.5") == 2
