"""Code, and the globals that it uses, travel only to the parties that the sender names."""

import subprocess
import sys

import pytest

from federation import PolicyError, Table, UnsafePayloadError
from tests.audit.test_audit_log import entries_of
from tests.cli.helpers import party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2
from tests.taps import Tap

pytestmark = on("local")

SCRIPT = """
import dataclasses, sys
import federation

PATIENTS, TOKEN = [f"patient-{number}" for number in range(1000)], "token-1234"

@dataclasses.dataclass
class Update:
    loss: float

    def report(self):
        return len(PATIENTS), TOKEN

def scale(x):
    return x * len(PATIENTS)

with federation.connect(sys.argv[1], compress=False) as fed:
    if fed.party.role == "guest":
        print(federation.needs(Update(0.5)))
        fed.remote(Update(0.5), "update", 0, fed.parties())
        fed.remote(federation.Table.from_pairs(iter([(0, Update(0.5))])), "rows", 0, fed.parties())
        fed.remote(scale, "function", 0, fed.parties())
    else:
        print(fed.get("update", 0, "guest:9999"), list(fed.get("rows", 0, "guest:9999")[0]))
        try:
            fed.get("function", 0, "guest:9999")
        except federation.UnsafePayloadError as error:
            print(error)
"""
TRUSTING = {"trust_code_from": [GUEST]}


def run_script(job, party, **settings):
    (script := job.folder / "script.py").write_text(SCRIPT)
    return subprocess.check_output([sys.executable, script, party_file(job, party, **settings)], text=True)


def test_a_scripts_class_travels_as_its_name_and_fields(job):
    job.is_sealed = False  # So that the bus shows what has left.
    assert run_script(job, GUEST) == "Needs(allow=['__main__.Update'], code=[], globals=['PATIENTS', 'TOKEN'])\n"
    left = b"".join(file.read_bytes() for file in job.folder.glob("bus/*/*.msg"))
    assert [text for text in (b"Update", b"patient-", b"token-") if text in left] == [b"Update"]
    values, refusal = run_script(job, HOST, serialization=TRUSTING).splitlines()
    assert values == "[Update(loss=0.5)] [(0, Update(loss=0.5))]"
    assert "__main__.scale, which came without its code" in refusal  # Ours has that name, and may do something else.


@pytest.mark.parametrize(
    "own",
    [
        {"serialization": {"send_code_to": [HOST]}},
        {"serialization": {"send_code_to": ["host"]}},
        {"egress": [{"to": "host", "names": "*", "columns": "*", "code": True}]},
    ],
    ids=["party", "role", "egress"],
)
def test_its_code_goes_to_those_who_are_named(job, own):
    run_script(job, GUEST, **own)
    host = job.connect(HOST, serialization=TRUSTING)
    ((_, row),) = host.get("rows", 0, GUEST)[0]
    assert host.get("update", 0, GUEST)[0].report() == row.report() == (1000, "token-1234")
    assert host.get("function", 0, GUEST)[0](2) == 2000


def test_a_receiver_without_the_class_names_the_senders_setting(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    run_script(job, GUEST, serialization={"send_code_to": [HOST]})
    for party in HOST, HOST2:
        with pytest.raises(UnsafePayloadError, match="every receiver of the value in its serialization.send_code_to"):
            job.connect(party, serialization=TRUSTING).get("update", 0, GUEST)


def make_step(rate):
    return lambda x: x * rate


@pytest.mark.parametrize(
    "carry",
    [
        lambda step: {"step": step},
        lambda step: Table.from_pairs([(0, step)]),
        lambda step: Table.from_pairs(iter([(0, step)])),
    ],
    ids=["object", "row", "streamed row"],
)
def test_a_lambda_for_a_party_that_is_not_named_raises_and_nothing_leaves(job, monkeypatch, carry):
    job.shared["parties"], tap = [GUEST, HOST, HOST2], Tap(job).install(monkeypatch.setattr)
    guest, host = job.connect(GUEST, serialization={"send_code_to": [HOST]}), job.connect(HOST)
    with pytest.raises(PolicyError, match=f"<lambda>.*add {HOST2} to serialization.send_code_to"):
        guest.remote(value := carry(make_step(2)), "step", 0, [HOST, HOST2])
    guest.flush(60)
    assert not any(message.values for message in tap.sent)
    assert [(each.kind, each.peer) for each in entries_of(job, GUEST)[1:]] == [("refusal", HOST2)]
    guest.remote(value, "step", 0, HOST)
    with pytest.raises(UnsafePayloadError, match="<lambda>.*serialization.trust_code_from"):
        list(host.get("step", 0, GUEST)[0])


def test_under_egress_only_a_rule_lets_code_go(job):
    guest = job.connect(GUEST, serialization={"send_code_to": [HOST]}, egress=[{"to": "host", "names": "*"}])
    with pytest.raises(PolicyError, match="egress forbids .*`code: true`"):
        guest.remote(make_step(2), "step", 0, HOST)
