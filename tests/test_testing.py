"""`federation.testing`"""

import asyncio
import tempfile

import pytest

import federation
from federation import ConfigError, TransferTimeoutError


def test_two_sets_of_parties_share_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with federation.testing.parties("guest", "host") as (guest, host):
        with federation.testing.parties("guest", "host") as (_, other_host):
            guest.remote(1, "v", 0, host.party)
            guest.flush()
            with pytest.raises(TransferTimeoutError):
                other_host.get("v", 0, guest.party, timeout=0.2)
        assert host.get("v", 0, guest.party) == [1]
        (folder,) = tmp_path.glob("fedbus-testing-*")
    assert not folder.exists()


def test_it_works_under_a_running_loop_as_in_a_notebook_and_takes_settings():
    async def cell():
        with federation.testing.parties("server", "client:a", "client:b", max_message_size="4KiB") as (
            server,
            first,
            _,
        ):
            server.remote(bytes(9000), "v", 0, server.parties("client"))
            return first.get("v", 0, "server:0"), first.stats()[server.party].slices_received

    assert asyncio.run(cell()) == ([bytes(9000)], 3)


def test_a_role_that_nobody_has_is_warned_of_once(caplog):
    with federation.testing.parties("server", "client") as (server, _):
        assert server.parties("clients") + server.parties("clients") + server.parties("server") == []
    assert caplog.messages == ["no party has the role 'clients'; the roles are server, client"]


def test_an_entry_that_gives_everything_away_is_warned_of(caplog):
    with federation.testing.parties("host", serialization={"allow": ["builtins.eval", {"preset": "sklearn"}]}):
        assert caplog.messages == ["serialization.allow has builtins.eval, with which any peer can run any code"]
    with pytest.raises(ConfigError, match="the presets are preset:sklearn"):
        federation.testing.parties("host", serialization={"allow": ["preset:torch"]}).__enter__()


def test_parties_can_be_in_a_run():
    with federation.testing.parties("guest", "host", join=True) as (guest, host):
        guest.remote(1, "value", 0, host.party)
        host.save(host.get("value", 0, guest.party))
        assert (host.run_id, host.state) == (guest.run_id, [1])
