import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import assert_fails, fedbus, finish, party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST
from tests.testbed.servers import wait_until

pytestmark = on("local")

GREET = """
import sys, federation
with federation.connect() as fed:
    fed.remote(sys.argv[1], "word", 0, fed.parties())
    print(*fed.get("word", 0, fed.parties()), "in", fed.session_id)
"""


@pytest.fixture
def folder(job):
    for party in GUEST, HOST:
        party_file(job, party)
    (job.folder / "training.yaml").write_text("rounds: 3")
    return job.folder


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_two_runs_do_not_mix_and_leave_only_their_audit_logs(job, folder):
    for word in "first", "second":
        run = fedbus("run", folder, "--", sys.executable, "-c", GREET, word)
        session = run.stderr.removeprefix("Session ").strip()
        assert sorted(run.stdout.splitlines()) == [f"{party} | {word} in {session}" for party in (GUEST, HOST)]
    assert job.deployment.topics(job.session) == os.listdir(folder / "state/staging") == []
    assert len(list(folder.glob("state/audit/*.tfrecord"))) == 4


def test_a_given_session_is_kept_exactly_and_with_its_state(folder):
    command = ["run", folder, "--session", "007 ${HOME}", "--", sys.executable, "-c", GREET, "$HOME; *"]
    assert f"{HOST} | $HOME; * in 007 ${{HOME}}\n" in fedbus(*command).stdout
    assert "an earlier process already sent this" in fedbus(*command).stderr


def test_one_failure_stops_every_party_and_its_children(folder):
    script = """
        if grep -q guest-9999 "$FEDBUS_CONFIG"; then sleep 600 & echo $! > child; echo > ready; wait; fi
        read line < ready; printf 'last words' >&2; exit 3
    """
    os.mkfifo(folder / "ready")
    run = fedbus("run", ".", "--", "sh", "-c", script, cwd=folder)
    assert run.returncode == 1
    assert run.stderr.splitlines()[1:] == [f"{HOST} | last words", f"Error: {HOST} exited with status 3"]
    wait_until(lambda: not is_alive((folder / "child").read_text()), "the child to end")


@pytest.mark.parametrize(("number", "trap"), [(signal.SIGINT, ""), (signal.SIGTERM, "trap '' TERM;")])
def test_a_signal_stops_even_parties_that_ignore_it(folder, start, number, trap):
    run = start("run", folder, "--", "sh", "-c", f"{trap} sleep 600 & echo $!; wait")
    children = [run.stdout.readline().partition("|")[2] for _ in (GUEST, HOST)]
    run.send_signal(number)
    assert_fails(finish(run), "interrupted", status=128 + number)
    wait_until(lambda: not any(map(is_alive, children)), "the children to end")


def test_a_reader_that_leaves_ends_the_run_quietly(folder, start):
    run = start("run", folder, "--", "yes")
    assert run.stdout.readline().endswith(" | y\n")
    run.stdout.close()
    assert run.wait(60) == 1
    assert len(run.stderr.readlines()) == 1  # The session.


def test_what_cannot_be_run_is_named(folder):
    assert_fails(fedbus("run", folder, "--", "no-such-program"), "no-such-program: No such file")
    (folder / "copy.yaml").write_text("_base_: guest-9999.yaml")
    assert_fails(fedbus("run", folder, "--", "true"), f"copy.yaml and .*guest-9999.yaml are both for {GUEST}")
    for name in "copy.yaml", "guest-9999.yaml":
        (folder / name).unlink()
    assert_fails(fedbus("run", folder, "--", "true"), f"no party file for {GUEST}")


def test_it_runs_where_there_is_no_waitid(folder):
    program = "import os, runpy; del os.waitid; runpy.run_module('federation.cli', run_name='__main__')"
    command = [sys.executable, "-c", program, "run", folder, "--", sys.executable, "-c", "exit(3)"]
    assert_fails(subprocess.run(command, capture_output=True, text=True, timeout=200), "exited with status 3")
