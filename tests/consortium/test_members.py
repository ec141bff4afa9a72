"""`fedbus member` and `reload` on real brokers, whose links follow. tests/protocol has the protocol's part."""

import asyncio

import pytest
from click.testing import CliRunner

import federation
from federation import ConfigError, PeerLostError
from federation.cli import main
from federation.config.key_file import read_key_file
from tests.audit.test_audit_log import audit
from tests.cli.helpers import party_file
from tests.deployments import on
from tests.jobs import ARBITER, GUEST, HOST, HOST2, MIB, in_background, noise
from tests.testbed.servers import wait_until

NEWCOMER = ARBITER
"""It shares a site with the host, so that two brokers are enough."""


def edit(fed, *arguments):
    run = CliRunner().invoke(main, list(map(str, ["member", arguments[0], fed.file, *arguments[1:]])))
    assert run.exit_code == 0, run.output
    fed.reload()


def public_key(job, owner):
    return read_key_file(job.key_file(owner)).public


def assert_talk(one, other, tag):
    for sender, receiver in [(one, other), (other, one)]:
        sender.remote(noise(2 * MIB), "value", tag, receiver.party)
        assert (receiver.get("value", tag, sender.party)[0] == noise(2 * MIB)).all()
        sender.flush(60)


def test_a_party_joins_leaves_and_joins_again(job, connect, caplog):
    guest, host = connect(GUEST), connect(HOST)
    assert_talk(guest, host, 0)
    job.shared["parties"] = [GUEST, HOST, NEWCOMER]
    edit(guest, "add", NEWCOMER, public_key(job, NEWCOMER))
    assert list(map(str, guest.parties())) == [HOST, NEWCOMER]
    newcomer = connect(NEWCOMER)
    assert_talk(guest, newcomer, 0)
    newcomer.remote("in time", "last", 0, GUEST)
    newcomer.flush(60)

    waiting = in_background(guest.get, "never", 0, NEWCOMER)
    edit(guest, "remove", NEWCOMER)
    with pytest.raises(PeerLostError, match="removed from our party file"):
        waiting.result(60)
    with pytest.raises(ConfigError, match="not among the parties"):
        guest.remote(1, "new", 0, NEWCOMER)
    newcomer.remote("too late", "last", 1, GUEST)
    wait_until(lambda: f"does not list {NEWCOMER}" in caplog.text, "the newcomer to be told")
    assert guest.get("last", 0, NEWCOMER) == ["in time"]
    with pytest.raises(PeerLostError, match="removed"):
        guest.get("last", 1, NEWCOMER)
    assert_talk(guest, host, 1)

    edit(guest, "add", NEWCOMER, public_key(job, NEWCOMER))
    assert guest.get("last", 1, NEWCOMER) == ["too late"]
    assert_talk(guest, newcomer, 1)
    guest.close()
    assert audit("verify", guest.file).exit_code == 0


@on("local")
def test_a_bad_file_changes_nothing(job, connect):
    guest, host = connect(GUEST), connect(HOST)
    for changes, complaint in [
        ({"parties": "["}, "parties"),
        ({"session": "another"}, "connect again"),
        ({"private_key": str(job.key_file("someone else"))}, "does not match"),
        ({"parties": [GUEST, HOST], "private_key": None}, "keys cannot be turned on or off"),
    ]:
        party_file(job, GUEST, **changes)
        with pytest.raises(ConfigError, match=complaint):
            guest.reload()
    assert_talk(guest, host, 0)


@on("local")
def test_asyncio(job):
    async def play():
        async with federation.connect_async(party_file(job, GUEST)) as fed:
            job.shared["parties"] = [GUEST, HOST, HOST2]
            party_file(job, GUEST)
            await fed.reload()
            return list(map(str, fed.parties()))

    assert asyncio.run(play()) == [HOST, HOST2]
