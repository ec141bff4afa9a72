"""`sessions` lists what `clean` takes."""

import json
import shlex

import pytest
from click.testing import CliRunner

import federation
from federation.cli import failures, main
from federation.config import load_config
from federation.staging.area import staging_folder
from tests.cli.helpers import party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST
from tests.releases import run_old

pytestmark = on("local")


@pytest.fixture
def fedbus(monkeypatch):
    """In this process, which is far quicker, and whose signals and logging are left as they are."""
    monkeypatch.setattr(failures, "_STOP_SIGNALS", ())
    monkeypatch.setattr("logging.lastResort", None)
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def listed(fedbus, file):
    return json.loads(fedbus("sessions", file, "--json").output)["sessions"]


def states(fedbus, file):
    return {each["session"]: each["state"] for each in listed(fedbus, file)}


def first_column(fedbus, file):
    return [shlex.split(line)[0] for line in fedbus("sessions", file).output.splitlines()[1:-2]]


def folder_of(job, session):
    return staging_folder(load_config(job.config(GUEST, session=session)))


def logs(folder):
    return {log: log.read_bytes() for log in folder.glob("state/audit/*")}


def test_every_row_can_be_pasted_into_clean_and_the_sizes_are_those_of_status(job, fedbus):
    names = ["two words", "../a/b", "実験 'é'", "-rf", "--yes", "bell\x07\n", "broken"]
    for name in names:
        job.connect(GUEST, session=name, audit=name == "broken").close()
    job.connect(HOST, session="two words").close()
    (folder_of(job, "broken") / "journal").write_bytes(b"rubbish" * 9)
    file, before = party_file(job, GUEST), logs(job.folder)
    assert states(fedbus, file) == dict.fromkeys(names, "closed") | {"broken": "damaged"}
    status = json.loads(fedbus("status", file, "--json").output)
    sizes = [each["bytes_on_disk"] for each in listed(fedbus, file)]
    assert (status["other_sessions"], status["bytes_of_other_sessions"], all(sizes)) == (7, sum(sizes), True)
    assert "`fedbus sessions` lists them" in fedbus("status", file).output

    file = party_file(job, GUEST, session=None)
    cleaned = fedbus("clean", file, *first_column(fedbus, file), "--yes")
    assert (cleaned.exit_code, cleaned.output.count(" of staging."), logs(job.folder)) == (0, 7, before), cleaned.output
    assert states(fedbus, file) == {"broken": "log only"}
    assert states(fedbus, party_file(job, HOST)) == {"two words": "closed"}
    assert len(list(job.deployment.topics("two_words"))) == 2
    assert "gives no session" in fedbus("clean", file, "--yes").output


def test_a_job_in_another_session_than_the_files_is_pointed_to(job, fedbus):
    job.connect(GUEST, session="made up")
    file = party_file(job, GUEST)
    assert "It is running in another session: give --session 'made up'." in fedbus("status", file).output
    assert "`fedbus sessions` lists" in fedbus("audit", "verify", file).output


def test_a_typo_or_a_live_session_removes_nothing(job, fedbus):
    job.connect(GUEST, session="monday").close()
    job.connect(GUEST, session="tuesday")
    file = party_file(job, GUEST)
    for word, complaint in [("mondy", "did you mean monday?"), ("tuesday", "is running")]:
        refused = fedbus("clean", file, "monday", word, "--yes")
        assert (refused.exit_code, "nothing was removed" in refused.output, complaint in refused.output) == (1, 1, 1)
    assert [fedbus("clean", file, "monday", word, "--yes").exit_code for word in ("--yse", "-y")] == [2, 2]
    assert "has nothing stored for session mondy" in fedbus("clean", file, "--session", "mondy", "--yes").output
    assert states(fedbus, file) == {"monday": "closed", "tuesday": "running"}


def test_an_earlier_run_does_not_take_a_later_one_with_it(job, fedbus):
    job.shared["parties"] = [GUEST]
    with federation.join(job.config(GUEST)) as first:
        pass
    (second := federation.join(job.config(GUEST))).abort("stopped")
    file = party_file(job, GUEST)
    rows = [line.split()[1:3] for line in fedbus("sessions", file).output.splitlines()[1:3]]
    assert rows == [[first.run_id, "finished"], [second.run_id, "unfinished"]]
    assert fedbus("clean", file, "--session", job.session, first.run_id, "--yes").exit_code == 2
    assert "Nothing to remove" in fedbus("clean", file, first.run_id, "--yes").output
    assert states(fedbus, file) == {job.session: "unfinished"}
    assert f"The unfinished run {second.run_id}" in fedbus("clean", file, second.run_id, "--yes").output
    assert [run["state"] for run in listed(fedbus, file)[0]["runs"]] == ["finished", "given up"]


def test_staging_stays_while_the_broker_is_away_unless_it_is_to_go_alone(job, fedbus):
    job.connect(GUEST).close()
    file = party_file(job, GUEST, broker={"url": f"file://{job.key_file(GUEST)}/no-folder"})
    assert "--local removes the staging alone" in fedbus("clean", file, "--yes").output
    assert states(fedbus, file) == {job.session: "closed"}
    assert "The broker was left alone" in fedbus("clean", file, "--yes", "--local").output
    assert states(fedbus, file) == {job.session: "log only"}


@pytest.mark.parametrize(("release", "audit"), [("0.1", True), ("0.1", False), ("0.2", True)])
def test_what_an_earlier_release_stored_is_listed_and_cleaned(job, fedbus, release, audit):
    run_old(job, GUEST, "fed.remote(1, 'v', 0, HOST); os._exit(0)", release=release, session="Old Job", audit=audit)
    file, folder, before = party_file(job, GUEST), folder_of(job, "Old Job"), logs(job.folder)
    assert first_column(fedbus, file) == ["Old Job" if audit else folder.name]
    assert listed(fedbus, party_file(job, HOST)) == []
    status = json.loads(fedbus("status", file, "--json").output)
    assert listed(fedbus, file)[0]["bytes_on_disk"] == status["bytes_of_other_sessions"] > 0
    cleaned = fedbus("clean", file, *first_column(fedbus, file), "--yes").output
    assert (folder.exists(), "name is unknown" in cleaned, logs(job.folder)) == (False, not audit, before), cleaned
