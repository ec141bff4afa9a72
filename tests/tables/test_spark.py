"""Real Spark, with two executor processes. Both parties' drivers are this process."""

import os
from contextlib import nullcontext
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import yaml
from click.testing import CliRunner
from py4j.protocol import Py4JJavaError
from pyspark.errors import PythonException
from pyspark.sql import functions as sql

from federation import ConfigError, FederationError, PeerAbortedError, PolicyError, Table, connect
from federation.audit import read_records
from federation.audit.entries import decode_entry
from federation.audit.log import log_path
from federation.cli import main
from federation.config import load_config
from federation.errors import EncodingError
from federation.integrations.spark import publishing, receiving
from federation.staging.area import StagingArea
from federation.tables.columnar import EncodedColumns
from tests.cli.helpers import party_file
from tests.consortium.test_keys import has_learnt, rotate
from tests.consortium.test_members import edit, public_key
from tests.deployments import on
from tests.faults import watch_opened_slices
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, in_background, noise
from tests.tables import spark_tasks
from tests.tables.spark_tasks import OnExecutors, blob
from tests.taps import Tap
from tests.testbed.servers import wait_until
from tests.testbed.spark import FRUGAL, local_cluster

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet")

local = on("local")
ALLOWED = {"allow": ["tests.tables.spark_tasks.OnExecutors"]}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.sql.session.timeZone": "Asia/Tokyo",
        "spark.log.level": "OFF",
        "spark.python.daemon.module": "tests.tables.spark_daemon",
    }
    with local_cluster(tmp_path_factory.mktemp("spark"), settings, FRUGAL) as session:
        yield session


@pytest.fixture
def guest(job):
    return job.connect(GUEST)


@pytest.fixture
def host(job):
    return job.connect(HOST)


def carry(sender, receiver, value, tag=0, engine=None):
    sender.remote(value, "rows", tag, receiver.party)
    return receiver.get("rows", tag, sender.party, engine=engine)[0]


def partitions_of(table):
    return [list(table.partition(index)) for index in range(table.partitions)]


def rdd_of(spark, partitions):
    return spark.sparkContext.parallelize(partitions, len(partitions)).flatMap(lambda rows: rows)


def bulky(spark, rows, partitions):
    """Each row is 16 KiB that do not compress."""
    return spark.sparkContext.range(rows, numSlices=partitions).map(lambda key: (key, blob(key)))


def is_bulky(table, rows):
    return list(table) == [(key, blob(key)) for key in range(rows)]


def pins(job):
    return [file for file in (job.folder / "state" / "pins").rglob("[!.]*") if file.is_file()]


@on("local", "rabbitmq", "rabbitmq_replicated")  # The tests of tasks in tests/transfer have Pulsar.
def test_executors_publish_to_executors(job, spark, monkeypatch):
    tap, opened_here = Tap(job).install(monkeypatch.setattr), watch_opened_slices(job, monkeypatch)
    guest, host = job.connect(GUEST), job.connect(HOST, engine=spark)
    received = carry(guest, host, Table.from_spark(bulky(spark, 400, 3)), engine=spark).to_spark()
    intact = received.map(lambda row: row[0] if row[1] == blob(row[0]) else None).glom().collect()
    assert intact == [list(range(133)), list(range(133, 266)), list(range(266, 400))]
    assert sum(tap.sizes) < 2 * MIB < 6 * MIB < guest.stats()[host.party].bytes_sent
    assert opened_here == []
    guest.flush()
    assert job.staged_bytes(GUEST, "scratch") == job.staged_bytes(GUEST, "out") == 0


@local
def test_executors_follow_changes_of_keys_and_members(job, spark, monkeypatch):
    tap, opened_here = Tap(job).install(monkeypatch.setattr), watch_opened_slices(job, monkeypatch)
    files = {party: party_file(job, party) for party in (GUEST, HOST)}
    with connect(files[GUEST]) as guest, connect(files[HOST], engine=spark) as host:
        guest.file, host.file = files.values()
        carry(guest, host, "under the first keys")
        for party, fed in (GUEST, guest), (HOST, host):
            rotate(job, party)
            fed.reload()
        has_learnt(job, GUEST)
        has_learnt(job, HOST)
        assert is_bulky(carry(guest, host, Table.from_spark(bulky(spark, 200, 2)), "rotated"), 200)
        # A task that began before the change would leave the newcomer's first slices to the driver.
        wait_until(lambda: not list(job.folder.glob("state/staging/*/scratch/*/permit")), "the last task to end")

        job.shared["parties"] = [GUEST, HOST, HOST2]
        edit(host, "add", HOST2, public_key(job, HOST2))
        assert is_bulky(carry(job.connect(HOST2), host, Table.from_spark(bulky(spark, 200, 2))), 200)
    assert sum(tap.sizes) < 2 * MIB
    assert opened_here == []


@local
def test_an_rdd_reaches_plain_python_with_its_partitions(spark, guest, host):
    parts = [[], [(key, str(key)) for key in range(9000)], [], [("z", None)], []]
    arrays = spark.sparkContext.range(7, numSlices=2).map(lambda key: (key, np.arange(key + 1)))
    value = {"parts": Table.from_spark(rdd_of(spark, parts)), "arrays": Table.from_spark(arrays), "also": noise(80)}
    received = carry(guest, host, value)
    assert partitions_of(received["parts"]) == parts
    assert [array.tolist() for _, array in received["arrays"]] == [list(range(key + 1)) for key in range(7)]
    assert (received["also"] == noise(80)).all()


@local
def test_a_dataframe_reaches_plain_python_as_arrow(spark, guest, host):
    frame = spark.range(0, 100_000, 1, 4).where("id < 25000 or id between 50000 and 50002")
    frame = frame.select("id", sql.col("id").cast("string").alias("a.b"), sql.timestamp_seconds("id").alias("id"))
    received = carry(guest, host, Table.from_spark(frame))
    ids = pa.array([*range(25_000), 50_000, 50_001, 50_002])
    times = ids.cast(pa.timestamp("s", "UTC")).cast(pa.timestamp("us", "UTC"))
    assert received.to_arrow().column_names == ["id", "a.b", "id"]
    assert [column.combine_chunks() for column in received.to_arrow().columns] == [ids, ids.cast("string"), times]
    assert [received.partition(index).count() for index in range(received.partitions)] == [25_000, 0, 3, 0]


@local
def test_a_sorted_dataframe_keeps_its_order(spark, guest, host):
    frame = spark.range(0, 1000, 1, 3).orderBy(sql.desc("id"))
    assert carry(guest, host, Table.from_spark(frame)).to_arrow()["id"].to_pylist() == list(range(999, -1, -1))


@local
def test_tables_with_no_partitions_arrive_empty(spark, guest, host):
    empty = [spark.sparkContext.emptyRDD(), spark.range(5).where("false")]
    pairs, columns = carry(guest, host, list(map(Table.from_spark, empty)), engine=spark)
    assert pairs.to_spark().glom().collect() == columns.to_spark().rdd.glom().collect() == [[]]
    assert columns.to_spark().schema == empty[1].schema.toNullable()


@local
def test_plain_pairs_become_an_rdd_with_the_same_partitions(spark, guest, host):
    tables = [Table.from_pairs({key: -key for key in range(20_000)}, 3), Table.from_pairs({1: 2}, 3)]
    large, small = carry(guest, host, tables, engine=spark.sparkContext)
    assert large.to_spark().glom().collect() == partitions_of(tables[0])
    assert small.to_spark().glom().collect() == [[(1, 2)], [], []]
    assert large.partition(1).to_spark().collect() == list(tables[0].partition(1))


@local
@pytest.mark.parametrize("encode", [pa.array, lambda texts: pa.array(texts).dictionary_encode()], ids=["text", "coded"])
def test_plain_columns_become_a_dataframe_with_the_same_partitions(spark, guest, host, encode):
    runs = [range(7), range(0), range(7, 8), range(8, 40_000)]
    chunks = [pa.table({"id": np.array(run, "i8"), "text": encode(np.array(run, "i8").astype(str))}) for run in runs]
    table = Table.from_arrow(pa.concat_tables(chunks), 3)
    frame = carry(guest, host, table, engine=spark.sparkContext).to_spark()
    found = frame.withColumn("partition", sql.spark_partition_id()).toArrow()
    assert found.select(["id", "text"]).to_pylist() == list(table)
    assert found["partition"].to_pylist() == [0] * 13_334 + [1] * 13_333 + [2] * 13_333


@local
def test_a_dataframe_keeps_sparks_types(spark, guest, host):
    frame = spark.sql(
        "select 1y a, 1.5f b, 1.25bd c, 'é' d, x'00' e, date'2020-02-29' f, timestamp'2020-01-01 12:00' g, "
        "timestamp_ntz'2020-01-01 12:00' h, interval '1 02:03:04.5' day to second i, null j, parse_json('[1]') k, "
        "array(timestamp'2020-01-01 12:00', null) l, map('a', array(1)) m, named_struct('x', true) n"
    )
    nested = sql.expr("named_struct('t', g, 'v', if(id = 1, k, null))")
    frame = frame.crossJoin(spark.range(0, 3, 1, 1)).withColumn("o", sql.when(sql.col("id") > 0, nested))
    received = carry(guest, host, Table.from_spark(frame), engine=spark).to_spark()
    assert received.schema == frame.schema.toNullable()
    as_json = sql.to_json(sql.struct("*"))
    assert received.select(as_json).collect() == frame.select(as_json).collect()


@local
def test_arrow_types_that_spark_lacks_reach_it(spark, guest, host):
    columns = {
        "big": pa.array([2**64 - 1], pa.uint64()),
        "fixed": pa.array([[1, 255]], pa.list_(pa.uint8(), 2)),
        "time": pa.array([datetime(2020, 1, 1)], pa.timestamp("ns")),
        "view": pa.array(["text"], pa.string_view()),
    }
    frame = carry(guest, host, Table.from_arrow(pa.table(columns), 1), engine=spark).to_spark()
    assert (
        frame.schema.simpleString() == "struct<big:decimal(20,0),fixed:array<smallint>,time:timestamp_ntz,view:string>"
    )
    assert frame.toArrow().to_pylist() == pa.table(columns).to_pylist()


@local
def test_columns_with_awkward_names_can_be_passed_on_by_executors(spark, guest, host):
    columns = pa.table([[1], [2], [3], [4]], names=["a", "a", "b.`c", ""])
    frame = carry(guest, host, Table.from_arrow(columns, 1), engine=spark).to_spark()
    assert carry(host, guest, Table.from_spark(frame)).to_arrow() == columns


@local
def test_the_driver_encodes_and_decodes_no_row(job, spark, guest, monkeypatch):
    monkeypatch.delattr(EncodedColumns, "batches")
    monkeypatch.delattr("federation.integrations.spark.sending.SparkColumns.batches")
    monkeypatch.delattr("federation.tables.columnar.check_batch")
    host = job.connect(HOST, serialization=ALLOWED)
    rdd = spark.sparkContext.range(100, numSlices=2).map(lambda key: (key, OnExecutors(key)))
    pairs, columns = carry(guest, host, [Table.from_spark(rdd), Table.from_spark(spark.range(100))], engine=spark)
    assert pairs.to_spark().map(lambda row: row[1].number).sum() == 4950
    assert columns.to_spark().agg(sql.sum("id")).first()[0] == 4950
    with pytest.raises(FederationError, match="AssertionError"):
        list(pairs)


@local
def test_spark_does_not_take_a_received_table_for_small_enough_to_broadcast(spark, guest, host, capsys):
    frame = carry(guest, host, Table.from_arrow({"id": [1, 2]}), engine=spark).to_spark()
    frame.join(spark.range(10**9), "id").explain()
    assert "SortMergeJoin" in capsys.readouterr().out


@local
def test_executors_keep_to_the_allow_list(spark, guest, host):
    rdd = spark.sparkContext.range(1, numSlices=1).map(lambda key: (key, OnExecutors(key)))
    received = carry(guest, host, Table.from_spark(rdd), engine=spark).to_spark()
    with pytest.raises((Py4JJavaError, PythonException), match="UnsafePayloadError.*OnExecutors, which is not allowed"):
        received.count()


@local
def test_executors_check_arrow_data(spark, guest, host):
    text = pa.array([b"\xff"]).view(pa.string())
    received = carry(guest, host, Table.from_arrow({"text": text}, 1), engine=spark).to_spark()
    with pytest.raises(PythonException, match="CorruptDataError: the Arrow data is malformed"):
        received.collect()


@local
def test_a_retried_task_that_yields_another_order_mixes_nothing(spark, guest, host):
    rdd = bulky(spark, 400, 2).mapPartitions(spark_tasks.reversed_on_retry)
    frame = spark.range(0, 60_000, 1, 2).mapInArrow(spark_tasks.reversed_on_retry, "id long")
    pairs, columns = carry(guest, host, [Table.from_spark(rdd), Table.from_spark(frame)])
    assert list(pairs) == [(key, blob(key)) for key in [*range(199, -1, -1), *range(399, 199, -1)]]
    batches = np.arange(60_000).reshape(2, 3, 10_000)
    assert np.array_equal(columns.to_arrow()["id"], batches[:, ::-1].ravel())


@local
def test_a_task_that_fails_for_good_fails_the_receiver(job, spark, guest, host):
    rdd = bulky(spark, 4, 2).mapPartitions(spark_tasks.failing_in_partition_one)
    with pytest.raises((Py4JJavaError, PythonException), match="patient 1234"):
        guest.remote(Table.from_spark(rdd), "rows", 0, HOST)
    with pytest.raises(PeerAbortedError) as caught:
        host.get("rows", 0, GUEST)
    assert "patient" not in str(caught.value)
    assert not list(job.folder.glob("state/staging/*/scratch/*"))


@local
def test_a_received_table_can_be_evaluated_again_until_it_is_released(job, spark, guest):
    host = job.connect(HOST, staging={"keep_tags": 1})
    tables = [Table.from_pairs({1: 2, 3: 4}, 2), Table.from_arrow({"id": [5, 6]}, 2)]
    pairs, columns = carry(guest, host, tables, engine=spark)
    rdd, frame = pairs.to_spark(), columns.to_spark()
    assert rdd.collect() == [(1, 2), (3, 4)]
    carry(guest, host, "a later tag pushes the first out of staging", tag=1)
    assert [os.stat(file).st_nlink for file in pins(job)] == [2, 2]
    guest.destroy()
    host.destroy()
    pairs.partition(0).release()
    assert rdd.collect() == [(1, 2), (3, 4)]
    pairs.release()
    assert [row.id for row in frame.collect()] == [5, 6]
    columns.release()
    assert pins(job) == []
    with pytest.raises((Py4JJavaError, PythonException), match="the table was released"):
        rdd.collect()
    with pytest.raises(FederationError, match="this table was released"):
        pairs.to_spark()


@local
def test_the_audit_logs_cover_what_executors_sent(job, spark, guest, host):
    carry(guest, host, Table.from_spark(bulky(spark, 200, 2)), engine=spark)
    guest.destroy()
    host.destroy()
    files = [job.folder / f"{party}.yaml" for party in (GUEST, HOST)]
    for party, file in zip((GUEST, HOST), files, strict=True):
        file.write_text(yaml.safe_dump(job.config(party, state_dir="state")))
        assert CliRunner().invoke(main, ["audit", "verify", str(file)]).exit_code == 0
        entries = map(decode_entry, read_records(log_path(load_config(file))))
        assert {(entry.transfer.dtype, entry.transfer.rows) for entry in entries if entry.transfer} == {("table", 200)}
    assert CliRunner().invoke(main, ["audit", "reconcile", *map(str, files)]).stdout == "The logs agree.\n"


@on("local", "rabbitmq")
def test_many_partitions_pass_a_small_window_on_the_same_topics(job, spark):
    job.shared["max_message_size"] = 128 * KIB
    guest, host = job.connect(GUEST, window=2 * MIB), job.connect(HOST)
    carry(guest, host, Table.from_pairs({1: noise(MIB)}, 1), tag="before")
    topics = sorted(job.deployment.topics(job.session))
    received = carry(guest, host, Table.from_spark(bulky(spark, 256, 16)))
    assert received.partitions == 16
    assert is_bulky(received, 256)
    assert sorted(job.deployment.topics(job.session)) == topics


@local
def test_a_send_that_waits_for_a_receiver_leaves_the_cores_free(job, spark):
    job.shared |= {"parties": [GUEST, HOST, HOST2], "max_message_size": 128 * KIB}
    guest = job.connect(GUEST, window=2 * MIB)
    sending = in_background(guest.remote, Table.from_spark(bulky(spark, 200, 4)), "rows", 0, [HOST, HOST2])
    wait_until(lambda: job.staged_bytes(GUEST, "out") > MIB // 2, "the window to fill", 200)
    assert spark.sparkContext.parallelize([1, 2], 2).barrier().mapPartitions(lambda rows: rows).collect() == [1, 2]
    assert not sending.done()
    for receiver in (job.connect(HOST2), job.connect(HOST)):
        assert is_bulky(receiver.get("rows", 0, GUEST)[0], 200)
    sending.result(60)


def test_a_spark_table_can_be_read_where_it_is(spark):
    rdd, frame = rdd_of(spark, [[(1, "a")], [(2, "b")]]), spark.range(0, 3, 1, 2)
    pairs, columns = Table.from_spark(rdd), Table.from_spark(frame)
    assert (pairs.partitions, pairs.count(), list(pairs)) == (2, 2, [(1, "a"), (2, "b")])
    assert (columns.partitions, columns.count(), columns.to_arrow().to_pydict()) == (2, 3, {"id": [0, 1, 2]})
    assert pairs.to_spark() is rdd
    for use in (lambda: columns.partition(0), lambda: columns.write("x.csv"), lambda: columns.batches(1)):
        with pytest.raises(ConfigError, match="use Spark's own methods"):
            use()


@local
def test_mistakes_are_named(spark, guest, host):
    with pytest.raises(ConfigError, match="RDD of pairs or a DataFrame, not builtins.list"):
        Table.from_spark([(1, 2)])
    with pytest.raises(ConfigError, match="streaming DataFrame"):
        Table.from_spark(spark.readStream.format("rate").load())
    with pytest.raises(ConfigError, match="SparkSession or a SparkContext, not builtins.str"):
        host.get("rows", 0, GUEST, engine="spark")
    with pytest.raises(EncodingError, match="must be a .key, value. pair, not this int"):
        guest.remote(Table.from_spark(spark.sparkContext.range(3)), "rows", 0, HOST)
    with pytest.raises(EncodingError, match="column 'term' has the type interval"):
        guest.remote(Table.from_spark(spark.sql("select 1 id, make_interval(1) term")), "rows", 0, HOST)
    with pytest.raises(ConfigError, match="engine=spark"):
        carry(guest, host, Table.from_pairs({1: 2})).to_spark()


@local
def test_a_state_dir_that_executors_lack_is_named(spark, guest, host, monkeypatch, tmp_path):
    monkeypatch.setattr(StagingArea, "scratch_folder", lambda _: nullcontext(tmp_path / "only on the driver"))
    with pytest.raises(ConfigError, match="every executor needs state_dir at the same path"):
        guest.remote(Table.from_spark(bulky(spark, 2, 1)), "rows", 0, HOST)


# These come last, so that no other test waits for a new executor.


@local
def test_executors_killed_while_encoding_and_publishing_lose_nothing(spark, guest, host, tmp_path, monkeypatch):
    encoding, published = tmp_path / "encoding", tmp_path / "publishing"
    monkeypatch.setattr(publishing, "run_task", partial(spark_tasks.publish_and_die, published))
    rdd = bulky(spark, 600, 3).mapPartitions(partial(spark_tasks.dying_at, encoding, 190))
    assert is_bulky(carry(guest, host, Table.from_spark(rdd)), 600)
    assert encoding.exists()
    assert published.exists()
    assert host.stats()[guest.party].duplicates > 0


@local
def test_executors_killed_while_receiving_and_reading_lose_nothing(job, spark, guest, tmp_path, monkeypatch):
    monkeypatch.setattr(receiving, "collect", partial(spark_tasks.collect_and_die, tmp_path / "receiving"))
    host, rows = job.connect(HOST, engine=spark), {key: blob(key) for key in range(200)}
    rdd = carry(guest, host, Table.from_pairs(rows, 2), engine=spark).to_spark()
    assert rdd.mapPartitions(partial(spark_tasks.dying_at, tmp_path / "killed", 50)).collect() == list(rows.items())
    assert (tmp_path / "receiving").exists()
    assert (tmp_path / "killed").exists()


@local
def test_executors_publish_nothing_that_egress_forbids(job, spark, host):
    rules = [{"to": "host", "names": "rows", "columns": ["id", "key", "value"], "max_size": "8MiB"}]
    guest = job.connect(GUEST, egress=rules)
    framed = spark.sparkContext.parallelize(range(4), 2).map(lambda key: (key, pa.table({"diagnosis": [key]})))
    for value, complaint in [
        (spark.range(10).withColumn("diagnosis", sql.lit("flu")), "'diagnosis'"),
        (framed, "'diagnosis'"),
        (spark.range(4_000_000).select(sql.xxhash64("id").alias("id")), "max_size"),
    ]:
        with pytest.raises(PolicyError, match=complaint):
            guest.remote(Table.from_spark(value), "rows", 0, HOST)
    assert not list(job.folder.glob("state/staging/*-host-*/in/*"))
    assert host.stats()[guest.party].slices_received == 0
    assert carry(guest, host, Table.from_spark(spark.range(600_000))).count() == 600_000
