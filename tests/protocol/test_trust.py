"""Another party has the wrong keys, will not sign, or sends what may not be decoded."""

import pytest

from federation import ConfigError, CorruptDataError, FederationError, PeerLostError, Table, UnsafePayloadError
from federation.config.key_file import read_key_file
from federation.wire.keys import PrivateKey
from tests.audit.test_audit_log import entries_of
from tests.jobs import ARBITER, GUEST, HOST, MIB, noise
from tests.protocol.pair import sleep
from tests.taps import dropping, unaltered


def refusals(job, party):
    return [entry.reason for entry in entries_of(job, party) if entry.kind == "refusal"]


def test_no_key_and_nonce_is_used_twice_across_restarts(job):
    job.connect(HOST)
    for run in range(3):
        with job.connect(GUEST, state_dir=job.folder / f"state-{run % 2}") as guest:
            guest.remote(noise(2 * MIB), "value", run, HOST)
    heads = [message.raw[:52] for message in job.tap.sent]
    assert len(heads) == len(set(heads)) > 12


@pytest.mark.parametrize("mistake", ["another key", "no keys"])
def test_a_mismatched_key_is_an_error_that_says_so_on_both_sides(job, mistake):
    job.shared["timeouts"] |= {"join": 2}
    guest = job.connect(GUEST)
    if mistake == "another key":
        host = job.connect(HOST, parties=[job.member(GUEST, "someone else"), job.member(HOST)])
    else:
        host = job.connect(HOST, parties=[GUEST, HOST], private_key=None, unsealed=True)
    guest.remote(1, "value", 0, HOST)
    for wait, peer in [(guest.flush, HOST), (lambda: host.get("value", 0, GUEST), GUEST)]:
        with pytest.raises(ConfigError, match=f"keys do not match.*peer {peer}"):
            wait()
    host.close()
    assert job.connect(HOST).get("value", 0, GUEST) == [1]


def test_one_damaged_message_is_no_mismatch_once_the_keys_have_worked(job):
    guest, host = job.connect(GUEST), job.connect(HOST, timeouts={"peer": 2})

    def error_after(drops, tag):
        job.tap.alter = unaltered
        guest.remote(1, "value", tag, HOST)
        host.get("value", tag, GUEST)
        sleep(1)
        honest = next(message.raw for message in job.tap.sent if message.values)
        job.tap.alter = dropping(lambda message: message.opened.sender == guest.party)
        for _ in range(drops):
            job.inject(HOST, honest[:52] + bytes(4) + honest[56:])  # The hint at its sender's key.
        with pytest.raises(FederationError) as caught:
            host.get("never", 0, GUEST)
        return type(caught.value)

    assert [error_after(drops, tag) for tag, drops in enumerate([1, 1, 2])] == [
        PeerLostError,
        PeerLostError,
        ConfigError,
    ]


@pytest.mark.parametrize("liar", [GUEST, HOST])
def test_a_party_that_will_not_sign_is_refused(job, monkeypatch, liar):
    own, other, sign = read_key_file(job.key_file(liar)), read_key_file(job.key_file("someone else")), PrivateKey.sign
    guest, _ = job.connect(GUEST), job.connect(HOST)
    monkeypatch.setattr(PrivateKey, "sign", lambda key, form: sign(other if key.public == own.public else key, form))
    guest.remote(1, "value", 0, HOST)
    with pytest.raises(CorruptDataError, match=f"{liar} did not sign"):
        guest.flush(60)


class Update:
    pass


@pytest.mark.parametrize(
    "wrap", [lambda value: [value], lambda value: Table.from_pairs([(0, value)])], ids=["object", "row"]
)
def test_the_sender_learns_of_a_refusal_and_the_value_can_be_allowed_later(job, wrap):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(wrap(Update()), "update", 0, HOST)
    with pytest.raises(UnsafePayloadError, match=f"Update.*serialization.allow.*{GUEST}"):
        list(host.get("update", 0, GUEST)[0])
    host.remote("still here", "note", 0, GUEST)
    assert guest.get("note", 0, HOST) == ["still here"]
    with pytest.raises(UnsafePayloadError, match=f"Update.*serialization.allow.*{HOST}"):
        guest.flush(60)
    guest.flush(60)
    assert all(any("Update" in reason for reason in refusals(job, party)) for party in (GUEST, HOST))
    host.close()
    host = job.connect(HOST, resume=True, serialization={"allow": [f"{__name__}.Update"]})
    assert len(list(host.get("update", 0, GUEST)[0])) == 1


def test_only_the_named_peer_may_send_code(job):
    job.shared["parties"] = [GUEST, HOST, ARBITER]
    host = job.connect(HOST, serialization={"trust_code_from": [ARBITER]})
    for party in (GUEST, ARBITER):
        job.connect(party, serialization={"send_code_to": [HOST]}).remote(lambda x: x + 1, "step", 0, HOST)
    assert host.get("step", 0, ARBITER)[0](1) == 2
    with pytest.raises(UnsafePayloadError, match="trust_code_from"):
        host.get("step", 0, GUEST)
