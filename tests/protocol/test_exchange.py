"""The contract while nothing goes wrong, and a caller's mistakes."""

import random
import threading

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from federation import ConfigError, FederationError, LimitError, Table, TransferTimeoutError, UnsafePayloadError
from federation.audit.verification import verify
from federation.codec import layout
from federation.config.key_file import read_key_file
from tests.audit.test_audit_log import audit, entries_of, log_of, party_file, rechained, rewrite
from tests.jobs import GUEST, HOST, HOST2, HOST3, KIB, MIB, noise
from tests.protocol.pair import sleep


def test_one_get_takes_a_different_kind_from_each_host(job):
    job.shared["parties"] = [GUEST, HOST, HOST2, HOST3]
    guest = job.connect(GUEST)
    for party, value in [(HOST, "small"), (HOST2, noise(3 * MIB)), (HOST3, Table.from_arrow({"a": [1, 2]}, 7))]:
        job.connect(party).remote(value, "mixed", 0, GUEST)
    table, small, split = guest.get("mixed", 0, [HOST3, HOST, HOST2])
    assert (small, table.partitions, list(table)) == ("small", 7, [{"a": 1}, {"a": 2}])
    assert (split == noise(3 * MIB)).all()


def test_no_message_exceeds_the_limit_whatever_the_value(job):
    job.shared["max_message_size"] = "8KiB"
    guest, host = job.connect(GUEST), job.connect(HOST)
    huge = random.Random(0).randbytes(100 * KIB)
    objects = [None, b"", "", huge, *(huge[:size] for size in range(7500, 8300, 50))]
    tables = [Table.from_pairs([(0, huge)]), Table.from_arrow(pa.table({"cell": [huge]})), Table.from_pairs([])]
    for tag, value in enumerate(objects + tables):
        guest.remote(value, "value", tag, HOST)
    received = [host.get("value", tag, GUEST)[0] for tag in range(len(objects + tables))]
    assert received[: len(objects)] == objects
    assert [list(table) for table in received[len(objects) :]] == [[(0, huge)], [{"cell": huge}], []]
    assert 7 * KIB < max(job.tap.sizes) <= 8 * KIB


def test_names_and_tags_never_collide(job):
    texts = ["", "a", "a^b", "b^c", "a-b", "a.b", "a/b", "*", "#", "a b", "梯度", "\0", "长" * 500, "长" * 499 + "短"]
    keys = [(name, tag) for name in texts for tag in [*texts, "c"]]
    guest, host = job.connect(GUEST), job.connect(HOST)
    for key in keys:
        guest.remote(key, *key, HOST)
    assert [host.get(*key, GUEST)[0] for key in reversed(keys)] == keys[::-1]


def test_a_get_that_timed_out_says_what_came_instead_and_can_be_repeated(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(1, "update", "round-1", HOST)
    guest.flush(60)
    with pytest.raises(TransferTimeoutError, match=r"unfetched: \('update', 'round-1'\)") as caught:
        host.get("update", "round_1", GUEST, timeout=0.05)
    assert isinstance(caught.value, TimeoutError)
    assert (str(caught.value.peer), caught.value.name, caught.value.tag) == (GUEST, "update", "round_1")
    guest.remote(2, "update", "round_1", HOST)
    assert host.get("update", "round_1", GUEST) == [2]


def test_mistakes_are_named_and_leave_the_connection_usable(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    with pytest.raises(ConfigError, match="host:7 is not among the parties"):
        guest.remote(1, "value", 0, "host:7")
    with pytest.raises(ConfigError, match="tag must be text"):
        guest.get("value", 0.5, HOST)
    for unpicklable in (threading.Lock(), [noise(3 * MIB).tobytes(), threading.Lock()]):
        with pytest.raises(FederationError, match="cannot be pickled.*'value'"):
            guest.remote(unpicklable, "value", 0, HOST)
    guest.remote(print, "code", 0, HOST)
    with pytest.raises(UnsafePayloadError, match=f"builtins.print.*{GUEST}"):
        host.get("code", 0, GUEST)
    guest.remote("mended", "value", 0, HOST)
    assert host.get("value", 0, GUEST) == ["mended"]
    host.close()
    host.close()
    with pytest.raises(FederationError, match="closed"):
        host.get("value", 1, GUEST)


def test_received_tables_are_handed_to_the_collector(job):
    actions = []
    collector = type("Collector", (), {"add_gc_action": lambda _, *action: actions.append(action)})()
    job.connect(GUEST).remote({"rows": Table.from_pairs([(1, 2)])}, "nested", 3, HOST)
    [value] = job.connect(HOST).get("nested", 3, GUEST, collector)
    [(tag, table, method, arguments)] = actions
    assert (tag, table) == ("3", value["rows"])
    getattr(table, method)(**arguments)
    with pytest.raises(FederationError, match="released"):
        table.count()


@pytest.mark.parametrize(
    "call",
    [
        lambda fed: fed.parties(["host"]),
        lambda fed: fed.get("value", 0, None),
        lambda fed: fed.get("value", 0, HOST, timeout="5s"),
        lambda fed: fed.flush(np.nan),
        lambda fed: fed.remote(1, "value", 0, HOST, progress=True),
    ],
)
def test_an_odd_argument_is_refused_before_anything_happens(job, call):
    guest = job.connect(GUEST)
    with pytest.raises(ConfigError):
        call(guest)
    assert job.staged_bytes(GUEST, "out") == 0


def test_a_manifest_past_its_limit_is_the_senders_error(job, monkeypatch):
    monkeypatch.setattr(layout, "MAX_MANIFEST_BYTES", 1000)
    guest = job.connect(GUEST)
    with pytest.raises(LimitError, match="manifest"):
        guest.remote([noise(8 * KIB, seed) for seed in range(300)], "value", 0, HOST)
    guest.remote("fewer", "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == ["fewer"]


def test_small_values_share_messages_and_signatures_and_create_no_file(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    sleep(1)  # For the greetings.
    with job.sending_together(GUEST):
        for tag in range(100):
            guest.remote(tag, "value", tag, HOST)
        assert not job.files(GUEST, "out")
    guest.flush()
    assert not job.files(HOST, "in")
    assert [host.get("value", tag, GUEST)[0] for tag in range(100)] == list(range(100))
    assert max(message.values for message in job.tap.sent) == 100
    for party in GUEST, HOST:
        signed = [entry for entry in verify(log_of(job, party)).entries if entry.peer_signature]
        assert (len(signed), len({entry.peer_signature for entry in signed})) == (101, 2)


def test_a_shared_signature_proves_each_of_its_transfers_and_no_other(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    sleep(1)  # For the greetings.
    with job.sending_together(GUEST):
        for tag in range(3):
            guest.remote(tag, "value", tag, HOST)
    guest.close()
    host.close()
    entries, key = entries_of(job, HOST), read_key_file(job.key_file(HOST))
    assert [len(entry.batch) for entry in entries if entry.batch is not None] == [3 * 32, 0, 0]
    assert audit("verify", party_file(job, HOST)).exit_code == 0
    entries[3].transfer = msgspec.structs.replace(entries[3].transfer, bytes=1)
    rewrite(log_of(job, HOST), rechained(entries[:-1], key))
    assert f"record 3 was changed: {GUEST!r} did not sign" in audit("verify", party_file(job, HOST)).stderr
