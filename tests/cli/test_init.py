import shutil

import pytest

import federation
from federation.config import load_config
from federation.config.key_file import load_keys
from tests.cli.helpers import assert_fails, fedbus
from tests.jobs import GUEST, HOST

BOTH = f"{GUEST},{HOST}"


def modes(folder):
    return {file.name: file.stat().st_mode & 0o777 for file in folder.iterdir()}


def assert_can_talk(guest_file, host_file):
    with federation.connect(guest_file) as guest, federation.connect(host_file) as host:
        guest.remote("hello", "greeting", 0, HOST)
        assert host.get("greeting", 0, GUEST, timeout=60) == ["hello"]


def test_the_files_make_a_sealed_federation(tmp_path):
    assert fedbus("init", tmp_path / "job", "--parties", BOTH, umask=0o022).returncode == 0
    public = dict.fromkeys(["federation.yaml", "guest-9999.yaml", "host-10000.yaml"], 0o644)
    assert modes(tmp_path / "job") == public | {"guest-9999.key": 0o600, "host-10000.key": 0o600}
    assert len(load_config(tmp_path / "job/guest-9999.yaml").public_keys) == 2
    assert_can_talk(tmp_path / "job/guest-9999.yaml", tmp_path / "job/host-10000.yaml")


def test_each_organisation_may_make_its_own_key(tmp_path):
    sites, members = {GUEST: tmp_path / "guest-9999", HOST: tmp_path / "host-10000"}, []
    for party, site in sites.items():
        site.mkdir()
        members.append(f"{party}={fedbus('keygen', site / f'{site.name}.key').stdout.strip()}")
    assert fedbus("init", tmp_path / "shared", "--parties", ",".join(members)).returncode == 0
    assert not list(tmp_path.glob("shared/*.key"))
    for site in sites.values():
        shutil.copy(tmp_path / "shared/federation.yaml", site)
        shutil.copy(tmp_path / f"shared/{site.name}.yaml", site)
    assert_can_talk(*(site / f"{site.name}.yaml" for site in sites.values()))


def test_nothing_is_overwritten_or_half_made(tmp_path):
    (tmp_path / "host-10000.key").write_text("mine")
    assert_fails(fedbus("init", tmp_path, "--parties", BOTH), "host-10000.key exists, so nothing was written")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"host-10000.key": "mine"}


def test_what_the_user_types_stays_text(tmp_path):
    session, parties = "a\nresume: true # ${HOME} {x} 数", ["~:0010", "../up:${HOME}", "null:*a #b"]
    assert fedbus("init", tmp_path / "job", "--parties", ", ".join(parties), "--session", session).returncode == 0
    configs = [load_config(file) for file in tmp_path.glob("job/*-*.yaml")]
    assert {str(config.party) for config in configs} == set(parties)
    assert all(load_keys(config) and (config.session, config.resume) == (session, False) for config in configs)


@pytest.mark.parametrize(("password", "mode"), [("s3cret", 0o600), ("${MQ_PASSWORD}", 0o644)])
def test_a_brokers_password_stays_out_of_the_shared_file(tmp_path, monkeypatch, password, mode):
    run = fedbus("init", tmp_path, "--parties", BOTH, "--broker", f"amqp://fed:{password}@127.0.0.1", umask=0o022)
    assert "s3cret" not in run.stdout + (tmp_path / "federation.yaml").read_text()
    assert modes(tmp_path)["guest-9999.yaml"] == mode
    monkeypatch.setenv("MQ_PASSWORD", "s3cret")
    assert load_config(tmp_path / "guest-9999.yaml").broker.url == ("amqp://fed:s3cret@127.0.0.1",)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["guest"], "write role:id"),
        ([","], "is empty"),
        (["a:1,a:1"], "listed twice"),
        (["a-b:1,a:b-1"], "same file name"),
        (["a:1=fedbus-public-1.AAAA"], "a:1: the public key is mistyped"),
        (["a:1=fedbus-private-1.s3cret"], "holds a private key"),
        (["a:1", "--broker", "ampq://fed:s3cret@127.0.0.1"], "did you mean amqp"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, arguments, complaint):
    run = fedbus("init", tmp_path / "job", "--parties", *arguments)
    assert_fails(run, complaint)
    assert "s3cret" not in run.stderr
    assert not (tmp_path / "job").exists()
