"""The codec, the tables and the relay under our oldest libraries: numpy 1.26, pandas 2 and pyarrow 21, with torch."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.codec import samples
from tests.codec.helpers import Stream, encoded
from tests.deployments import on
from tests.jobs import GUEST, HOST
from tests.testbed.fate import fate_python, fedbus_environment

ROOT = Path(__file__).parents[2]

ECHO = """
import sys
from tests.codec.helpers import Stream, encoded
sys.stdout.buffer.write(encoded(Stream(sys.stdin.buffer.read()).decoded(), as_is=True).data)
"""

GREET = """
import json, sys, federation, pulsar
guest, host = (federation.connect(config) for config in json.load(sys.stdin))
guest.remote(pulsar.__version__, "greeting", 0, host.party)
print(*host.get("greeting", 0, guest.party))
guest.destroy()
host.destroy()
"""

pytestmark = pytest.mark.timeout(1800)  # The first run installs the environment.


def run_there(*arguments, stdin=b""):
    environment = fedbus_environment()
    done = subprocess.run([fate_python(), *arguments], input=stdin, capture_output=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, (done.stdout[-4000:] + done.stderr[-2000:]).decode(errors="replace")
    return done.stdout


def test_the_codec_tests_pass_there():
    options = ["-q", "-p", "no:cacheprovider", "--noconftest", "--ignore", __file__]
    for name in "jax", "ml_dtypes", "models", "pydantic":  # FATE's environment lacks those libraries.
        options += ["--ignore", f"tests/codec/test_{name}.py"]
    options += ["--ignore", "tests/codec/test_plain.py"]  # Its subject is Python's own types, as with these.
    options += ["-k", "not (plain_values_arrive_equal or large_bytes or test_properties and opcode)"]
    assert b"skipped" not in run_there("-m", "pytest", *options, "tests/codec").splitlines()[-1]


def test_the_table_tests_pass_there():
    files = [f"tests/tables/test_{name}.py" for name in ("csv", "datasets", "exact_values", "files")]
    run_there("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not local and not rabbitmq and not pulsar", *files)


def test_the_relay_works_with_the_oldest_parser_and_cryptography():
    chosen = "bad_requests or however_a_proxy_frames or stuck_reading"
    run_there("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, "tests/relay/test_limits.py")


@on("pulsar_replicated")
def test_replication_works_with_the_oldest_pulsar_client(job):
    """It is replication that needs this version."""
    floor = re.search(r"pulsar-client>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
    configs = json.dumps([job.config(party) for party in (GUEST, HOST)], default=str)
    assert run_there("-c", GREET, stdin=configs.encode()).decode().startswith(f"{floor}.")


def test_a_frame_crosses_versions_and_comes_back():
    returned = Stream(run_there("-c", ECHO, stdin=encoded(samples.FRAME, as_is=True).data)).decoded()
    assert returned.equals(samples.FRAME)
