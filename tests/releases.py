"""Runs a party on an earlier release's own code, for what it leaves behind."""

import json
import os
import re
import subprocess
import sys
import textwrap

from tests.jobs import GUEST, HOST, MIB, in_background
from tests.testbed.releases import code_of

PRELUDE = f"""
import json, os, sys, numpy as np, federation
from federation import Table
assert federation.__file__.startswith(os.environ["PYTHONPATH"])
GUEST, HOST, MIB = {GUEST!r}, {HOST!r}, {MIB}
noise = lambda size, seed=0: np.random.default_rng(seed).integers(0, 1 << 64, size // 8, dtype=np.uint64)
fed = federation.connect(json.loads(sys.argv[1]))
"""


def run_old(job, party, *parts, release="0.1", fails_with=None, **overrides):
    """The program's `parts` find its connection in `fed`."""
    program = "\n".join([PRELUDE, *map(textwrap.dedent, parts)])
    config = json.dumps(job.config(party, **overrides), default=str)
    command = [sys.executable, "-c", program, re.sub(r'\?admin_url=[^"]*', "", config)]  # Their routes had none.
    environment = os.environ | {"PYTHONPATH": str(code_of(release))}
    run = subprocess.run(command, cwd=job.folder, env=environment, stderr=subprocess.PIPE, text=True, timeout=200)
    assert fails_with in run.stderr if fails_with else run.returncode == 0, run.stderr


def run_both_old(job, guest_program, host_program, release="0.1"):
    job.config(GUEST)  # It makes the keys, for which two threads must not race.
    host = in_background(run_old, job, HOST, host_program, release=release)
    run_old(job, GUEST, guest_program, release=release)
    host.result()
