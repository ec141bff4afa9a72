"""The server's grid and a client's queue in one process, where a test can choose what happens first."""

import time
from types import SimpleNamespace

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.run import Run

from federation.config import load_config
from federation.connection import Federation
from federation.integrations.flower import client, exchange, grid, messages, requests
from federation.integrations.flower.app import App, enter, node_id
from federation.integrations.flower.party_file import PartyFile
from federation.party import as_party
from tests.cli.helpers import party_file
from tests.deployments import on
from tests.flower.sites import SCRIPTED
from tests.jobs import ARBITER, HOST, HOST2, in_background
from tests.testbed.servers import wait_until


def order(name, to=HOST, content=None, **options):
    content = content or RecordDict({"order": ConfigRecord({"name": name})})
    return Message(content, node_id(as_party(to)), "query", **options)


class Pair:
    """The server, and the first of its two clients."""

    def __init__(self, job):
        job.shared["parties"] = [ARBITER, HOST, HOST2]
        self.job, self.path, app = job, party_file(job, ARBITER), App(SCRIPTED)
        self.file = PartyFile(load_config(self.path), lambda: load_config(self.path))
        self.server, self.client = Federation(self.file.config, read=lambda: self.file.config), job.connect(HOST)
        enter(7, SUPERLINK_NODE_ID, {}, RecordDict(), {})
        self.grid = grid.FederatedGrid(self.server, app, Run.create_empty(7), {}, 0, lambda _: None)
        self.pending = {}
        self.requests = requests.Requests(self.client, app, self.server.party, self.pending)
        self._queue = iter(self.requests)

    def answer(self, **options):
        """Returns the name of the request that it answered."""
        tag, request = next(self._queue)
        message = client._as_message(request, tag, self.client.party)
        reply = client._as_reply(Message(message.content, reply_to=message, **options), request)
        client._send(self.client, {tag: reply}, self.server.party)
        wait_until(lambda: self.grid._exchanges[message.metadata.message_id].reply, "the server to take the reply")
        return message.content["order"]["name"]

    def codes(self, message_ids):
        return [each.error.code if each.has_error() else None for each in self.grid.pull_messages(message_ids)]

    def hold_back_the_first_send(self, monkeypatch):
        """Returns a function that makes it."""
        held, send = [], self.grid._send
        monkeypatch.setattr(self.grid, "_send", lambda *value: held.append(value) if value[0] == "0" else send(*value))
        return lambda: send(*held[0])


@pytest.fixture
def pair(job):
    yield (pair := Pair(job))
    pair.grid.stop()
    pair.server.abort("the test is over")


@on("local")
@pytest.mark.parametrize("arrives", [True, False])
def test_a_request_waits_for_the_one_that_it_overtook_while_that_may_come(pair, monkeypatch, arrives):
    monkeypatch.setattr(requests, "_PATIENCE_SECONDS", 0.1)
    send = pair.hold_back_the_first_send(monkeypatch)
    (first,) = pair.grid.push_messages([order("first")])
    pair.grid.push_messages([order("second")])
    pair.grid.push_messages([order("third")])
    answered = in_background(pair.answer)
    wait_until(lambda: len(pair.pending) == 2 or answered.done(), "the later ones to arrive")
    if arrives:
        send()
    else:
        pair.grid._give_up(first, ErrorCode.NODE_UNAVAILABLE, "it is away")
    expected = ["first", "second", "third"][not arrives :]
    assert [answered.result(60), *(pair.answer() for _ in expected[1:])] == expected


@on("local")
def test_a_request_does_not_wait_for_one_that_the_client_has_lost(pair, monkeypatch):
    monkeypatch.setattr(requests, "_PATIENCE_SECONDS", 600)
    lost = pair.grid.push_messages([order("lost")])
    pair.client.get(messages.REQUEST, 0, ARBITER)
    pair.server.flush()
    pair.grid.push_messages([order("next")])
    assert in_background(pair.answer).result(60) == "next"
    assert pair.codes(lost) == [ErrorCode.MESSAGE_UNAVAILABLE]


@on("local")
def test_messages_share_a_value_unless_that_would_change_a_clients_order(pair):
    one, other = order("one").content, order("other").content
    plan = [(HOST, one), (HOST2, one), (HOST, other), (HOST2, other)]
    plan += [(HOST, one), (HOST2, other), (HOST, other), (HOST2, one)]
    message_ids = pair.grid.push_messages(order("", to, content) for to, content in plan)
    assert [each.partition("@")[0] for each in message_ids] == list("00112334")
    assert [pair.answer() for _ in range(4)] == ["one", "other"] * 2


@on("local")
def test_a_client_that_is_behind_still_shares_the_next_value(pair, monkeypatch):
    send = pair.hold_back_the_first_send(monkeypatch)
    pair.grid.push_messages([order("earlier")])
    content = order("next").content
    message_ids = pair.grid.push_messages(order("", to, content) for to in (HOST, HOST2))
    assert [each.partition("@")[0] for each in message_ids] == ["1", "1"]
    answered = in_background(pair.answer)
    wait_until(lambda: "1" in pair.pending or answered.done(), "the shared one to arrive")
    assert pair.pending["1"].after == {node_id(as_party(HOST)): "0"}
    send()
    assert [answered.result(60), pair.answer()] == ["earlier", "next"]


@on("local")
@pytest.mark.parametrize("skew", [-1e6, 1e6])
def test_only_the_servers_clock_says_what_has_expired(pair, monkeypatch, skew):
    ahead = [0]
    server_time = SimpleNamespace(time=lambda: time.time() + ahead[0] + skew, monotonic=time.monotonic)
    monkeypatch.setattr(grid, "time", server_time)
    monkeypatch.setattr(exchange, "time", server_time)
    monkeypatch.setattr(requests, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0]))
    for message in (queue := [order("slow"), order("brief", ttl=1000), order("patient", ttl=3000)]):
        message.metadata.created_at += skew
    message_ids = pair.grid.push_messages(queue)
    assert pair.answer() == "slow"
    ahead[0] = 2000
    assert pair.answer() == "patient"
    assert pair.codes(message_ids) == [None, ErrorCode.MESSAGE_UNAVAILABLE, None]


@on("local")
def test_a_reply_with_a_ttl_of_its_own_expires(pair):
    message_ids = pair.grid.push_messages([order("brief"), order("patient")])
    pair.answer(ttl=1e-9)
    pair.answer(ttl=1000)
    assert pair.codes(message_ids) == [ErrorCode.REPLY_MESSAGE_UNAVAILABLE, None]


@on("local")
def test_late_replies_take_only_so_much_memory(pair, monkeypatch):
    monkeypatch.setattr(grid, "_LATE_BYTES", 2500)
    (pushed,) = pair.grid.push_messages([order("x" * 1000)])
    late = [order("x" * 1000) for _ in range(3)]
    assert pair.grid.send_and_receive(late, timeout=0) == []
    for _ in range(4):
        pair.answer()
    message_ids = [pushed, *(each.metadata.message_id for each in late)]
    assert pair.codes(message_ids) == [None, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, None, None]


@on("local")
def test_a_client_does_not_work_for_a_server_that_has_finished(pair):
    pair.grid.push_messages([order("first"), order("second")])
    assert pair.answer() == "first"
    pair.grid.stop()
    pair.server.close()
    wait_until(lambda: requests.has_finished(pair.client, pair.server.party), "its goodbye")
    assert list(pair._queue) == []


@on("local")
def test_a_client_that_is_removed_just_before_a_send_spoils_it_for_no_other(pair, monkeypatch):
    def remove_and_send(value, name, *rest):
        if name == messages.REQUEST:
            pair.file.look(pair.server)
            pair.file.look(pair.server)
        remote(value, name, *rest)

    remote, content = pair.server.remote, order("both").content
    monkeypatch.setattr(pair.server, "remote", remove_and_send)
    pair.job.shared["parties"].remove(HOST2)
    party_file(pair.job, ARBITER)
    message_ids = pair.grid.push_messages(order("", to, content) for to in (HOST, HOST2))
    assert pair.answer() == "both"
    assert pair.codes(message_ids) == [None, ErrorCode.NODE_UNAVAILABLE]


@on("local")
def test_a_party_file_that_is_half_saved_or_bad_changes_nothing(pair, caplog):
    whole = pair.path.read_text()
    pair.job.shared["parties"].remove(HOST2)
    half = party_file(pair.job, ARBITER).read_text()
    for text in half, whole, half, "{", "{", half, whole, whole:
        pair.path.write_text(text)
        pair.file.look(pair.server)
        assert list(map(str, pair.server.parties())) == [HOST, HOST2]
    assert caplog.text.count("going on with the party file as it was") == 1
