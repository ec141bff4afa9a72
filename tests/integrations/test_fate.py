"""FATE 2.2 over fedbus. FATE runs in its own environment, where our dependencies are at their floors."""

import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.fate_job import PARTIES, WEIGHT_TOLERANCE, fate_settings, run, running
from federation.audit import TornTailError, read_records
from tests.deployments import on
from tests.testbed.fate import fate_python, fedbus_environment
from tests.testbed.servers import wait_until

pytestmark = pytest.mark.timeout(1800)  # The first run installs the environment.


@pytest.fixture(scope="module")
def over_fates_transport(rabbit_node):
    return run("fate", fate_settings(rabbit_node))


@pytest.fixture
def settings(job):
    job.shared["parties"] = list(PARTIES.values())
    return {role: job.config(party) for role, party in PARTIES.items()}


def assert_same_model(result, expected):
    for role, features in [("guest", 11), ("host", 20)]:
        assert result[role]["rows"] == expected[role]["rows"] == list(range(40, 520))
        assert result[role]["weights"] == pytest.approx(expected[role]["weights"], abs=WEIGHT_TOLERANCE)
        assert len(set(result[role]["weights"])) == features  # They all start at zero.


def gradients_sent(job):
    """The values in the guest's audit log that went to the arbiter, which has no part before the training."""
    count = 0
    for log in job.folder.glob("state/audit/*-guest-*"):
        with suppress(TornTailError):  # It is being written.
            for record in read_records(log):
                count += b'"kind":"send"' in record and PARTIES["arbiter"].encode() in record
    return count


@on("local", "rabbitmq")
def test_the_job_gives_what_it_does_over_fates_rabbitmq_transport(job, settings, over_fates_transport):
    assert_same_model(run("fedbus", settings), over_fates_transport)
    assert not list(job.folder.glob("state/staging/*"))


@on("rabbitmq")
def test_the_job_outlives_its_broker(job, settings, over_fates_transport):
    (broker,) = job.deployment.private_servers()
    with running("fedbus", settings) as result:
        wait_until(lambda: gradients_sent(job), "the training to begin", seconds=300)
        broker.kill()
        sent_before = gradients_sent(job)
        broker.start()
        assert_same_model(result(), over_fates_transport)
    assert gradients_sent(job) > sent_before


@on("local")
def test_secureboost_learns_while_its_rows_are_checked(job):
    settings = {role: job.config(PARTIES[role]) for role in ("guest", "host")}
    result = run("fedbus", settings, ["tests.integrations.fate_algorithms", "secureboost"])
    assert result["guest"]["secureboost"] > 0.85  # The share of rows that it labels correctly.


def test_the_adapter_in_fates_environment(tmp_path):
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inside"]
    command = [fate_python(), "-m", "pytest", *options, *sorted(Path(__file__).parent.glob("inside_fate*.py"))]
    done = subprocess.run(command, env=fedbus_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
