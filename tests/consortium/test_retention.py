"""How long fetched values stay in `state_dir`."""

import json
import subprocess
import sys

import pytest

from federation import DuplicateTransferError
from federation.config import load_config
from federation.runtime.cleanup import remove_fetched
from tests.cli.helpers import assert_fails, fedbus, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, noise
from tests.testbed.servers import wait_until

pytestmark = on("local")
SECRET = b"patient 1234"


def holds_secret(job, role="host"):
    files = [file for file in job.folder.glob(f"state/staging/*-{role}-*/**/*") if file.is_file()]
    return any(SECRET in file.read_bytes() for file in files)


def deliver(job, resume=False, **staging):
    """The host fetches a small and a large value, and leaves a third."""
    guest, host = job.connect(GUEST), job.connect(HOST, resume=resume, staging=staging)
    for name, value in {"small": SECRET, "large": [SECRET, noise(2 * MIB)], "unfetched": noise(MIB)}.items():
        guest.remote(value, name, 0, HOST)
    guest.flush(60)
    assert holds_secret(job)
    host.get("small", 0, GUEST)
    host.get("large", 0, GUEST)
    return host


def test_by_default_none_outlasts_a_clean_close_on_either_side(job):
    deliver(job).close()
    assert not holds_secret(job)
    assert len(job.connect(HOST).get("unfetched", 0, GUEST)[0]) == MIB // 8
    job.end()
    assert not holds_secret(job, "guest")


def test_nor_does_one_that_latest_went_on_without(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    for tag, value in enumerate([SECRET, "newer"]):
        guest.remote(value, "model", tag, HOST)
    guest.flush(60)
    assert (host.latest("model", GUEST)[1], holds_secret(job)) == ("newer", True)
    host.close()
    assert not holds_secret(job)


def test_nor_after_a_command_that_resumes_by_itself_whatever_keep_for_says(job):
    guest, host = job.connect(GUEST), job.connect(HOST, resume=True)
    for tag, value in enumerate([SECRET, "newer"]):
        guest.remote(value, "model", tag, HOST)
    guest.flush(60)
    host.latest("model", GUEST)
    host.close()
    assert holds_secret(job)
    remove_fetched(load_config(party_file(job, HOST, staging={"keep_for": "1d"})))
    assert not holds_secret(job)
    assert job.connect(HOST, resume=True).get("model", 1, GUEST) == ["newer"]


@pytest.mark.parametrize("ending", ["1 / 0", "try: 1 / 0\nfinally: fed.close()"])
def test_they_stay_after_a_crash_outside_a_with_block(job, ending):
    job.connect(GUEST).remote(SECRET, "small", 0, HOST)
    script = f"import federation, sys\nfed = federation.connect(sys.argv[1])\nfed.get('small', 0, {GUEST!r})\n{ending}"
    crashed = subprocess.run([sys.executable, "-c", script, party_file(job, HOST)], capture_output=True, text=True)
    assert "ZeroDivisionError" in crashed.stderr
    assert job.connect(HOST, resume=True).get("small", 0, GUEST) == [SECRET]


@pytest.mark.parametrize("why", ["resume", "keep_for", "abort"])
def test_they_stay_for_a_job_that_may_go_on(job, why):
    host = deliver(job, resume=why == "resume", keep_for="1d" if why == "keep_for" else None)
    host.abort("it failed") if why == "abort" else host.close()
    with job.connect(HOST, resume=True) as host:
        assert host.get("small", 0, GUEST) == [SECRET]
    job.connect(HOST).close()
    assert not holds_secret(job)


def test_the_receive_command_keeps_a_value_only_until_it_is_written(job):
    (file := job.folder / "scan").write_bytes(SECRET)
    for name in "ab":
        fedbus("send", party_file(job, GUEST), file, "--raw", "--to", HOST, "--name", name, check=True)
    receive = "receive", party_file(job, HOST), "--from", GUEST, "--name"
    assert_fails(fedbus(*receive, "a", "--out", f"{job.folder}/folder/"), "the value is kept")
    for name in "ba":
        assert holds_secret(job)
        fedbus(*receive, name, "--out", job.folder / name, check=True)
        assert (job.folder / name).read_bytes() == SECRET
    assert not holds_secret(job)


def test_a_running_job_lets_them_go_in_time(job):
    host = deliver(job, keep_for="1s")
    wait_until(lambda: job.staged_bytes(HOST, "in") < 2 * MIB, "the fetched values to go")
    assert len(host.get("unfetched", 0, GUEST)[0]) == MIB // 8
    host.close()
    assert not holds_secret(job)


def test_with_no_time_none_outlasts_a_close(job):
    deliver(job, keep_for=0).close()
    assert not holds_secret(job)
    with pytest.raises(DuplicateTransferError, match="keep_for"):
        job.connect(HOST, resume=True).get("small", 0, GUEST)


def test_status_shows_them_and_clean_removes_the_expired(job):
    deliver(job, keep_for="1d").close()
    file = party_file(job, HOST, staging={"keep_for": "1d"})
    status = json.loads(fedbus("status", file, "--json").stdout)
    assert ([each["name"] for each in status["kept"]], status["bytes_on_disk"] // MIB) == (["small", "large"], 3)
    assert "Kept for resuming, the oldest for 0:" in fedbus("status", file).stdout
    assert "other sessions (1) take 3." in fedbus("status", file, "--session", "next").stdout
    assert "removed: 0" in fedbus("clean", file, "--expired").stdout
    assert_fails(fedbus("clean", party_file(job, HOST), "--expired"), "no staging.keep_for")

    expired = "clean", party_file(job, HOST, staging={"keep_for": 0}), "--expired", "--session", "next"
    assert "removed: 0" in fedbus(*expired).stdout
    assert "removed: 2" in fedbus(*expired, "--all-sessions").stdout
    assert not holds_secret(job)
    host = job.connect(HOST, resume=True)
    assert len(host.get("unfetched", 0, GUEST)[0]) == MIB // 8
    with pytest.raises(DuplicateTransferError, match="no longer staged"):
        host.get("large", 0, GUEST)


def test_another_party_with_a_like_name_keeps_its_values(job):
    north, south = job.shared["parties"] = ["host:university-hospital-north", "host:university-hospital-south"]
    with job.connect(south, resume=True) as fed:
        fed.remote(SECRET, "small", 0, south)
        fed.get("small", 0, south)
    file = party_file(job, north, staging={"keep_for": 0})
    assert "removed: 0" in fedbus("clean", file, "--expired", "--all-sessions").stdout
    assert job.connect(south, resume=True).get("small", 0, south) == [SECRET]
