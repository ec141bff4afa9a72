"""jax runs in a process of its own, since its threads would make the other tests' forks unsafe."""

import subprocess
import sys


def test_the_tests_of_jax_pass():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest"]
    done = subprocess.run([*command, "tests/codec/jax_arrays.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
