"""The operator's rules on what may leave."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from federation import Files, PolicyError, Table
from tests.audit.test_audit_log import entries_of, log_of
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep

IDS_ONLY = [{"to": ["host"], "names": ["ids"], "columns": ["id"]}]


RECORDS = {"id": [1, 2], "diagnosis": ["flu", "gout"]}


def assert_refused(job, guest, value, complaint, name="ids", to=HOST):
    """Nothing of it leaves, and the log says why."""
    job.tap.sent.clear()
    with pytest.raises(PolicyError, match=complaint):
        guest.remote(value, name, 0, to)
    guest.flush(60)
    sleep(1)
    assert not any(message.values for message in job.tap.sent)
    last = entries_of(job, GUEST)[-1]
    assert (last.kind, last.name, "egress forbids" in last.reason) == ("refusal", name, True)
    assert job.staged_bytes(GUEST, "out") == 0


def test_what_a_rule_allows_arrives_after_a_refusal_under_the_same_tag(job):
    guest, host = job.connect(GUEST, egress=IDS_ONLY, window="2MiB"), job.connect(HOST)
    assert_refused(job, guest, [noise(5 * MIB), pd.DataFrame(RECORDS)], "'diagnosis'")
    guest.remote([noise(5 * MIB), pd.DataFrame({"id": [1, 2]})], "ids", 0, HOST)
    array, frame = host.get("ids", 0, GUEST)[0]
    assert (array == noise(5 * MIB)).all()
    assert list(frame["id"]) == [1, 2]


FORBIDDEN = {
    "table": lambda: Table.from_arrow(pa.table(RECORDS)),
    "table in an object": lambda: {"a": [SimpleNamespace(rows=Table.from_arrow(pa.table(RECORDS)))]},
    "pandas": lambda: {"a": (pd.DataFrame(RECORDS),)},
    "pandas index": lambda: pd.DataFrame(RECORDS).set_index("diagnosis"),
    "frame in a cell": lambda: pd.DataFrame({"id": [pd.DataFrame(RECORDS), 1]}),
    "polars": lambda: pl.DataFrame(RECORDS),
    "polars struct": lambda: pl.DataFrame({"id": [{"diagnosis": "flu"}]}),
    "arrow": lambda: pa.table(RECORDS),
    "arrow batch": lambda: pa.record_batch(RECORDS),
    "arrow list of structs": lambda: pa.table({"id": [[{"diagnosis": "flu"}]]}),
    "numpy records": lambda: np.array([(1, "flu")], [("id", "i8"), ("diagnosis", "U4")]),
    "numpy records like a tree's": lambda: np.array([(1, "flu")], [("is_leaf", "?"), ("diagnosis", "U4")]),
}


@pytest.mark.parametrize("make", FORBIDDEN.values(), ids=FORBIDDEN)
def test_a_forbidden_column_is_found_wherever_it_is(job, make):
    assert_refused(job, job.connect(GUEST, egress=IDS_ONLY), make(), "diagnosis'")


def test_series_and_indexes_are_checked_and_their_names_are_not_logged(job):
    guest, frame = job.connect(GUEST, egress=IDS_ONLY), pd.DataFrame(RECORDS)
    by_name = frame.set_index("diagnosis")
    for value in [frame["diagnosis"], frame.stack(), by_name.index, by_name.loc["gout"], pd.Series([1], ["gout"])]:
        assert_refused(job, guest, value, "holds a pandas series or index")
    guest.remote([frame["id"], pd.Series([1.5])], "ids", 0, HOST)
    guest.remote(by_name.loc["gout"], "to itself", 0, GUEST)
    guest.get("to itself", 0, GUEST)
    guest.close()
    assert b"gout" not in log_of(job, GUEST).read_bytes()


@pytest.mark.parametrize("rows", [list, iter])
def test_frames_within_pairs(job, rows):
    guest = job.connect(GUEST, egress=[IDS_ONLY[0] | {"columns": ["key", "value"]}])
    assert_refused(job, guest, Table.from_pairs(rows([(1, pd.DataFrame(RECORDS))])), "'diagnosis'")


def test_peers_names_sizes_files_and_code(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    rules = [{"to": HOST, "names": ["update", "metrics/*"], "max_size": "1MiB"}, *IDS_ONLY]
    rules.append({"to": "host", "names": "recipe", "code": True})
    guest, host = job.connect(GUEST, egress=rules), job.connect(HOST, serialization={"trust_code_from": [GUEST]})
    (file := job.folder / "records.csv").write_text("id,diagnosis\n1,flu\n")

    class Local:
        pass

    for value, name, to, complaint in [
        (1, "other", HOST, "no rule has this peer and name"),
        (1, "update", [HOST, HOST2], f"no rule has this peer and name.*{HOST2}"),
        (noise(3 * MIB), "update", HOST, "max_size of 1,048,576"),
        (bytes(3 * MIB), "update", HOST, "max_size"),
        (pd.DataFrame({"id": [1]}), "update", HOST, "lists no `columns`"),
        (Files(file), "ids", HOST, "holds a file"),
        (Files(file), "update", HOST, "holds a file"),
        (Local(), "update", HOST, "holds the code of .*Local"),
        ({"step": lambda x: x}, "update", HOST, "holds the code of .*lambda"),
    ]:
        assert_refused(job, guest, value, complaint, name, to)
    guest.remote(noise(512 * KIB), "metrics/loss", 0, HOST)
    guest.remote(lambda x: x + 1, "recipe", 0, HOST)
    assert host.get("recipe", 0, GUEST)[0](1) == 2
    assert len(host.get("metrics/loss", 0, GUEST)[0]) == 64 * KIB


def test_an_empty_egress_allows_only_barriers(job):
    job.shared["parties"] = [GUEST, HOST]
    guest = job.connect(GUEST, egress=None)
    host = in_background(job.connect(HOST).barrier, "start")
    guest.barrier("start")
    host.result()
    guest.flush()
    assert_refused(job, guest, 1, "no rule")
