"""The broker, or another party, is not to be trusted."""

import stat
from contextlib import closing

import pytest

from federation import ConfigError, Party, TransferTimeoutError
from federation.config import load_config
from federation.config.key_file import read_key_file
from federation.runtime.addressing import Topics, nodes_of, open_any
from federation.wire.envelope import Envelopes
from federation.wire.frames import Abort, Lane, encode_frame
from federation.wire.keyring import Keyring
from tests.audit.test_audit_log import entries_of
from tests.cli.helpers import fedbus, party_file
from tests.deployments import BROKERS, SHARED, on
from tests.jobs import ARBITER, GUEST, HOST, MIB, noise
from tests.taps import Tap
from tests.testbed.servers import wait_until

EVERYONE = [Party(*party.split(":")) for party in (GUEST, HOST, ARBITER)]


def inject(job, victim, *messages):
    """As whoever runs the broker can."""
    config = load_config(job.config(victim))
    with closing(open_any(nodes_of(config))) as backend:
        for message in messages:
            backend.publish(Topics(job.session)[config.party, Lane.CONTROL], message, keep=True)
        assert backend.flush(60)


def refusals(job, party):
    return [entry.reason for entry in entries_of(job, party) if entry.kind == "refusal"]


@pytest.mark.parametrize("is_sealed", [True, False])
@on("local")
def test_keys_hide_values_names_and_tags_from_the_broker(job, is_sealed):
    job.is_sealed = is_sealed
    with job.connect(GUEST) as guest:
        guest.remote("patient 1234", "diagnosis", "round-one", HOST)
    on_broker = b"".join(file.read_bytes() for file in job.folder.glob("bus/*/*.msg"))
    assert [word in on_broker for word in (b"patient", b"diagnosis", b"round-one")] == [not is_sealed] * 3
    assert job.connect(HOST).get("diagnosis", "round-one", GUEST) == ["patient 1234"]


@on(*SHARED)
def test_hostile_messages_are_dropped_and_audited_and_the_honest_transfer_completes(job, monkeypatch):
    job.shared["parties"], tap = [GUEST, HOST, ARBITER], Tap(job).install(monkeypatch.setattr)
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(20_000, 1), "for the host", 0, HOST)
    host.get("for the host", 0, GUEST)
    guest.remote(noise(40_000, 2), "for the arbiter", 0, ARBITER)
    for_arbiter = wait_until(
        lambda: next((each.raw for each in tap.sent if len(each.raw) > 40_000), None), "its message"
    )
    honest = next(each.raw for each in tap.sent if len(each.raw) > 20_000)

    public = {party: read_key_file(job.key_file(party)).public for party in EVERYONE}
    arbiters_keys = Keyring(EVERYONE[2], [read_key_file(job.key_file(ARBITER))], public)
    arbiters_keys.own[0].public = public[guest.party]  # It claims the guest's key.
    abort = [encode_frame(Abort("forged", None))]
    hostile = {
        "forged or altered": [
            Envelopes(job.session, guest.party, EVERYONE, bytes(16), arbiters_keys).wrap(host.party, abort),
            honest[:-1] + bytes([honest[-1] ^ 1]),
            honest[:44] + b"\xff" + honest[45:],  # Another counter.
            honest[:28] + for_arbiter[28:52] + honest[52:60] + for_arbiter[60:],  # Readdressed.
        ],
        "meant for another": [for_arbiter],
        "replayed": [honest],
        "no public_key": [Envelopes(job.session, guest.party, EVERYONE, bytes(16)).wrap(host.party, abort)],
        "not a fedbus message": [b"junk"],
    }
    inject(job, HOST, *(message for messages in hostile.values() for message in messages))
    guest.remote(noise(3 * MIB), "honest", 0, HOST)
    assert (host.get("honest", 0, GUEST)[0] == noise(3 * MIB)).all()
    with pytest.raises(TransferTimeoutError):
        host.get("for the arbiter", 0, GUEST, timeout=1.2)
    host.close()
    found = refusals(job, HOST)
    assert {why: sum(why in reason for reason in found) for why in hostile} == {
        why: len(hostile[why]) for why in hostile
    }


@on("local")
def test_mistakes_with_keys_are_named_and_no_private_key_is_repeated(job):
    secret, public = job.key_file(GUEST).read_text().strip(), job.member(HOST)["public_key"]
    for overrides, complaint in [
        ({"parties": [job.member(GUEST), HOST]}, f"no public_key for {HOST}"),
        ({"parties": [GUEST, HOST]}, "all parties or none"),
        ({"private_key": None}, "private_key: is required"),
        ({"private_key": job.key_file(HOST)}, f"does not match the public_key of {GUEST}"),
        ({"private_key": job.folder / "gone.key"}, "cannot read"),
        ({"private_key": secret}, "path of a key file"),
        ({"parties": [job.member(GUEST) | {"public_key": secret}]}, "expected a public key"),
        ({"parties": [job.member(GUEST) | {"public_key": public[:20] + public[:19:-1]}]}, "mistyped"),
    ]:
        with pytest.raises(ConfigError, match=complaint) as caught:
            job.connect(GUEST, **overrides)
        assert secret[-40:] not in str(caught.value)


@on(*BROKERS)
def test_a_network_broker_is_refused_without_keys_unless_the_file_says_unsealed(job):
    job.is_sealed = False
    with pytest.raises(ConfigError, match="no keys.*`fedbus keygen FILE`.*`unsealed: true`"):
        job.connect(GUEST, unsealed=None)
    assert not (job.folder / "state").exists()
    assert "failed   keys" in fedbus("doctor", party_file(job, GUEST, unsealed=None), "--wait", 0).stdout
    job.connect(GUEST).remote(1, "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == [1]


@on("local")
def test_the_embedded_bus_needs_no_keys(job):
    job.is_sealed = False
    job.connect(GUEST, unsealed=None).remote(1, "value", 0, HOST)
    assert job.connect(HOST, unsealed=None).get("value", 0, GUEST) == [1]


def test_keygen_writes_a_key_for_its_owner_alone_and_overwrites_nothing(tmp_path):
    file = tmp_path / "guest.key"
    public = fedbus("keygen", file).stdout
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    again = fedbus("keygen", file)
    assert (again.returncode, "File exists" in again.stderr) == (1, True)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert fedbus("keygen", "--show", file).stdout == public == f"{read_key_file(file).public}\n"
