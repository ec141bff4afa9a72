"""The newest Python, into which the checkout is installed as users install it. The other tests run on the oldest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from federation import UnsafePayloadError
from tests.cli.helpers import assert_demo_agrees, assert_fails
from tests.codec import samples
from tests.codec.helpers import Stream, encoded
from tests.testbed.programs import conda_forge

ROOT = Path(__file__).parents[1]
NEWEST = "3.15"

ECHO = """
import sys
from tests.codec.helpers import Stream, encoded
value = Stream(sys.stdin.buffer.read()).decoded(trust_code=True)
sys.stdout.buffer.write(encoded(eval(sys.argv[1]), as_is=True).data)
"""

pytestmark = [pytest.mark.timeout(1800), pytest.mark.xdist_group("newest-python")]  # The first run downloads Python.


@pytest.fixture(scope="module")
def there(tmp_path_factory):
    """Runs a program of the new environment."""
    python, folder = conda_forge(f"python-{NEWEST}", f"python={NEWEST}", "pip") / "python", tmp_path_factory.mktemp("v")
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    install = [python, "-m", "pip", "--python", folder, "install", "--quiet", "--no-compile"]
    subprocess.run([*install, ROOT, "pandas", "pytest", "pytest-timeout", "scipy"], check=True)

    def run(program, *arguments, cwd=folder, text=True, **options):
        environment = os.environ | {"PYTHONWARNINGS": "error::DeprecationWarning"}
        command = [folder / "bin" / program, *arguments]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=text, **options)

    return run


def echo(there, value, expression="value"):
    return there("python", "-c", ECHO, expression, cwd=ROOT, text=False, input=encoded(value, as_is=True).data)


def test_the_demo_runs(there):
    done = there("fedbus", "demo")
    assert (done.returncode, done.stderr) == (0, "")
    assert_demo_agrees(done.stdout)


def test_the_tests_of_what_differs_between_pythons_pass(there):
    files = [f"tests/codec/test_{name}.py" for name in ("classes", "data", "guards")] + ["tests/backends/test_tls.py"]
    done = there("pytest", "-q", "-p", "no:cacheprovider", "--noconftest", *files, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


def test_those_who_use_pulsar_are_told_what_it_needs(there, tmp_path):
    complaint, url = "pulsar:// needs pulsar-client, .*up to Python 3.14", "pulsar://127.0.0.1"
    assert there("fedbus", "init", tmp_path, "--parties", "guest:1,host:2").returncode == 0
    assert_fails(there("fedbus", "relay", tmp_path / "federation.yaml", "--broker", url), complaint)
    with (file := tmp_path / "guest-1.yaml").open("a") as text:
        text.write(f"broker: {{url: '{url}'}}\n")
    assert "needs pulsar-client" in (report := there("fedbus", "doctor", file).stdout)
    assert "To mend: install it" in report


def test_data_crosses_and_comes_back(there):
    value = [samples.PYTHON[4:], bytes(3 << 20), samples.FRAME]
    *returned, frame = Stream(echo(there, value).stdout).decoded()
    assert (returned, frame.equals(samples.FRAME)) == (value[:2], True)


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="this is the newest Python")
def test_what_cannot_cross_is_refused_in_words(there):
    assert f"which Python {NEWEST} cannot run".encode() in echo(there, lambda: 1).stderr
    with pytest.raises(UnsafePayloadError, match=f"holds code from Python {NEWEST}"):
        Stream(echo(there, None, "lambda: 1").stdout).decoded(trust_code=True)
    with pytest.raises(UnsafePayloadError, match="frozendict, which needs Python 3.15"):
        Stream(echo(there, {"a": 1}, "frozendict(value)").stdout).decoded()
