"""Keys change within a session."""

import json
import textwrap

import msgspec
import pytest

from federation import ConfigError
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.config.key_file import create_key_file, read_all_keys, read_key_file, rotate_key_file
from federation.wire.keyring import Succession
from federation.wire.keys import PrivateKey
from tests.audit.test_audit_log import audit, entries_of, log_of, rechained, rewrite
from tests.cli.helpers import fedbus
from tests.consortium.test_members import assert_talk, edit, public_key
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, in_background, noise
from tests.releases import run_both_old
from tests.testbed.servers import wait_until

local = on("local")


def rotate(job, party):
    run = fedbus("keygen", job.key_file(party), "--rotate")
    assert run.stdout.strip() == str(public_key(job, party)), run.stderr
    assert job.key_file(party).stat().st_mode & 0o777 == 0o600


def keys_by(file, *options):
    verified = audit("verify", file, "--json", *options)
    assert verified.exit_code == 0, verified.output
    return json.loads(verified.stdout)["keys"]


def has_learnt(job, party):
    return wait_until(lambda: any(each.kind == "keys" and each.peer for each in entries_of(job, party)), "the new key")


@local
def test_both_rotate_while_values_are_in_flight(job, connect):
    guest, host = connect(GUEST, window="2MiB"), connect(HOST)
    assert_talk(guest, host, "before")
    rotate(job, GUEST)
    rotate(job, HOST)
    sending = in_background(lambda: [guest.remote(noise(3 * MIB, tag), "model", tag, HOST) for tag in range(12)])
    for tag in range(12):
        assert (host.get("model", tag, GUEST)[0] == noise(3 * MIB, tag)).all()
        if tag in (1, 2):
            (guest, host)[tag - 1].reload()
    sending.result(60)
    for party in GUEST, HOST:
        has_learnt(job, party)
    assert_talk(guest, host, "between")

    for fed in guest, host:  # The old keys are retired.
        for party in GUEST, HOST:
            edit(fed, "key", party, public_key(job, party))
    for fed in guest, host:
        job.key_file(str(fed.party)).write_text(read_key_file(job.key_file(str(fed.party))).reveal())
        fed.reload()
    assert_talk(guest, host, "after")
    for closing in [in_background(fed.close) for fed in (guest, host)]:
        closing.result(60)
    assert [keys_by(fed.file) for fed in (guest, host)] == ["agreed", "agreed"]
    assert audit("reconcile", guest.file, host.file).exit_code == 0


@local
def test_a_rotation_while_the_peer_is_away_and_between_processes(job):
    listed = {"parties": [job.member(GUEST), job.member(HOST)]}
    with job.connect(GUEST, **listed) as guest:
        guest.remote("old", "value", 0, HOST)
    job.key_file(GUEST).write_text(f"# Made in May.\r\n{job.key_file(GUEST).read_text().strip()}")
    rotate(job, GUEST)
    rotate(job, GUEST)
    with job.connect(GUEST, **listed) as guest:
        guest.remote("new", "value", 1, HOST)
    guest, host = job.connect(GUEST, **listed), job.connect(HOST, **listed)
    assert [host.get("value", tag, GUEST)[0] for tag in (0, 1)] == ["old", "new"]
    has_learnt(job, HOST)
    assert_talk(guest, host, 2)
    host.close()
    guest.remote("under the new key", "value", 3, HOST)
    guest.close()
    assert job.connect(HOST, **listed).get("value", 3, GUEST) == ["under the new key"]
    assert reconcile([verify(log_of(job, party)) for party in (GUEST, HOST)]) == []


@local
def test_a_stolen_key_is_replaced_without_its_help(job, connect):
    guest, host = connect(GUEST, timeouts={"peer": 5}), connect(HOST)
    assert_talk(guest, host, 0)
    stolen = job.config(HOST, private_key=job.folder / "stolen.key", state_dir=job.folder / "thief")
    stolen["private_key"].write_text(job.key_file(HOST).read_text())
    job.key_file(HOST).unlink()
    for fed in host, guest:
        edit(fed, "key", HOST, public_key(job, HOST))
    assert_talk(guest, host, 1)
    host.close()

    assert fedbus("keygen", stolen["private_key"], "--rotate").returncode == 0
    thief = job.connect(HOST, **{key: stolen[key] for key in ("private_key", "state_dir", "parties")})
    thief.remote(noise(3 * MIB), "value", 2, GUEST)  # One message alone could be merely damaged.
    with pytest.raises(ConfigError, match="keys do not match"):
        guest.get("value", 2, HOST)
    guest.close()
    assert [keys_by(fed.file) for fed in (guest, host)] == ["agreed", "agreed"]
    assert audit("reconcile", guest.file, host.file).exit_code == 0


@pytest.mark.parametrize("width", [10, 15, 60])
def test_a_key_file_as_an_editor_leaves_it(tmp_path, width):
    first = create_key_file(file := tmp_path / "key")
    file.write_bytes(b"\xef\xbb\xbf# Cl\xe9\r\n" + "\r\n".join(textwrap.wrap(first.reveal(), width)).encode())
    keys = [first, rotate_key_file(file), rotate_key_file(file)]
    assert [key.public for key in read_all_keys(file)] == [key.public for key in keys]
    assert (file.read_bytes().count(b"fedbus-private-2."), file.read_bytes().count(b"# Cl\xe9\n")) == (1, 1)
    file.write_text("".join(f"{textwrap.fill(line, width)}\n" for line in file.read_text("latin-1").splitlines()))
    keys.append(rotate_key_file(file))
    assert [key.public for key in read_all_keys(file)] == [key.public for key in keys]


@pytest.mark.parametrize(("copies", "complaint"), [(257, "at most 256 keys"), (10_000, "larger than 1 MiB")])
def test_a_key_file_past_its_limits(tmp_path, copies, complaint):
    (file := tmp_path / "key").write_text(f"{PrivateKey.generate().reveal()}\n" * copies)
    with pytest.raises(ConfigError, match=complaint):
        read_key_file(file)


@local
def test_a_log_that_the_first_release_wrote_across_a_change(job, connect):
    former = {}
    for tag in range(2):
        if tag:
            for party in GUEST, HOST:
                former[party] = str(public_key(job, party))
                job.key_file(party).unlink()
        asking = f"fed.remote({tag}, 'a', {tag}, HOST); assert fed.get('b', {tag}, HOST) == [{tag}]"
        run_both_old(job, asking, f"fed.remote(fed.get('a', {tag}, GUEST)[0], 'b', {tag}, GUEST)")
    (guest := connect(GUEST)).close()
    log = log_of(job, HOST)
    assert (keys_by(log), keys_by(log, "--keys", guest.file)) == ("own", "partly")
    members = [job.member(party) | {"former_keys": [former[party]]} for party in former]
    (agreed := job.folder / "agreed.yaml").write_text(json.dumps({"parties": members}))
    assert keys_by(log, "--keys", agreed) == "agreed"
    assert audit("reconcile", guest.file, log).exit_code == 0


@local
def test_nobody_takes_over_a_log_with_a_key_of_their_own(job, connect):
    (guest := connect(GUEST)).close()
    first, *rest = entries_of(job, GUEST)
    forger, real = PrivateKey.generate(), public_key(job, GUEST)
    claim = msgspec.structs.replace(Succession.between(forger, forger), old=real.raw)
    for changes in [
        {"public_keys": first.public_keys | {GUEST: str(forger.public)}},
        {"successions": {GUEST: [claim]}},
    ]:
        rewrite(log_of(job, GUEST), rechained([msgspec.structs.replace(first, **changes), *rest], forger))
        assert audit("verify", guest.file).exit_code == 1
