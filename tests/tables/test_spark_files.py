"""What real Spark writes is read as Spark reads it back."""

import random
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from federation import ConfigError, Table
from tests.codec.helpers import round_trip
from tests.testbed.spark import FRUGAL, local_cluster

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet")

DAYS = ["0001-01-01", "0100-03-01", "1000-01-01", "1000-02-28", "1500-03-01", "1582-10-04", "1582-10-15", "2026-12-31"]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    settings = {"spark.master": "local[1]", "spark.log.level": "OFF"}
    with local_cluster(tmp_path_factory.mktemp("spark"), settings, FRUGAL) as session:
        yield session


@pytest.fixture
def spark(session):
    spark = session.newSession()
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    return spark


def use_old_calendar(spark, kind, times="LEGACY", int96="LEGACY"):
    spark.conf.set("spark.sql.parquet.outputTimestampType", kind)
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", times)
    spark.conf.set("spark.sql.parquet.int96RebaseModeInWrite", int96)


def values(spark, texts):
    return spark.sql(f"SELECT explode(array({', '.join(map(repr, texts))})) AS text")


@pytest.mark.parametrize(
    "calendar",
    [
        ("INT96",),
        ("TIMESTAMP_MICROS",),
        ("TIMESTAMP_MILLIS",),
        ("INT96", "CORRECTED"),
        ("INT96", "LEGACY", "CORRECTED"),
    ],
    ids=str,
)
def test_the_old_calendar_at_any_depth_and_after_another_write(spark, tmp_path, calendar):
    use_old_calendar(spark, *calendar)
    time = "timestamp(text || ' 23:30:00')"
    columns = ["date(text) day", f"{time} time", "cast(text AS timestamp_ntz) local"]
    columns += [f"array(null, named_struct('days', map(date(text), {time}))) deep"]
    values(spark, DAYS).selectExpr(*columns).write.parquet(str(tmp_path / "spark"))
    theirs = spark.read.parquet(str(tmp_path / "spark")).toArrow()
    assert theirs["day"].to_pylist() == list(map(date.fromisoformat, DAYS))

    Table.read(tmp_path / "spark", partitions=1).write(tmp_path / "copy")
    for table in Table.read(tmp_path / "spark"), round_trip(Table.read(tmp_path / "copy")):
        assert table.to_arrow().cast(theirs.schema) == theirs
    assert spark.read.parquet(str(tmp_path / "copy")).toArrow()["day"] == theirs["day"]
    assert Table.read(tmp_path / "spark", filter=[("day", "=", date(1000, 1, 1))]).count() == 1


def test_every_day_that_spark_2_could_write(spark, tmp_path):
    days = pa.table({"day": pa.array(range(-719_164, -141_000), pa.date32())})
    pq.write_table(days.replace_schema_metadata({"org.apache.spark.version": "2.4.8"}), file := tmp_path / "x.parquet")
    assert Table.read(file).to_arrow()["day"] == spark.read.parquet(str(file)).toArrow()["day"]


def test_old_times_of_another_zone_are_refused_and_later_ones_are_read(spark, tmp_path):
    use_old_calendar(spark, "INT96")
    spark.conf.set("spark.sql.session.timeZone", "Europe/Amsterdam")
    columns = "date(text) day", "timestamp(text) old", "timestamp('1931-05-01') new"
    values(spark, ["1850-01-01"]).selectExpr(*columns).write.parquet(folder := str(tmp_path / "spark"))
    with pytest.raises(ConfigError, match="'old' has times before 1900.*CORRECTED"):
        Table.read(folder).to_arrow()
    theirs = spark.read.parquet(folder).select("day", "new").toArrow()
    assert Table.read(folder, columns=["day", "new"]).to_arrow().cast(theirs.schema) == theirs


def test_int96_times_to_the_end_of_sparks_range(spark, tmp_path):
    micros = [1_704_141_296_123_456, 253_402_225_200_000_000, 9_089_380_393_200_000_000, 2**63 - 1, -(2**63), -(10**17)]
    values(spark, micros).selectExpr("timestamp_micros(text) at").write.parquet(str(tmp_path / "far"))
    assert Table.read(tmp_path / "far").to_arrow()["at"].cast(pa.int64()).to_pylist() == micros
    values(spark, [-3 * 10**17]).selectExpr("timestamp_micros(text) at").write.parquet(str(tmp_path / "early"))
    with pytest.raises(ConfigError, match="before 4713 BC"):
        Table.read(tmp_path / "early")


@pytest.mark.parametrize("options", [{}, {"header": True}, {"header": True, "escape": '"', "compression": "gzip"}])
def test_csv_with_quotes_and_backslashes(spark, tmp_path, options):
    chance = random.Random(1)
    texts = ['tube 5"', *("x" + "".join(chance.choices('"\\,\na', k=5)) + "x" for _ in range(300))]
    rows = pa.table({"id": range(len(texts)), "text": texts, "n": [3] * len(texts)})
    spark.createDataFrame(rows).coalesce(1).write.csv(str(tmp_path / "spark"), **options)
    assert Table.read(tmp_path / "spark", names=None if options else rows.column_names).to_arrow() == rows


def test_csv_that_ends_in_rows_of_nulls(spark, tmp_path):
    rows = pa.table({"id": [1, None], "n": [2, None]})
    spark.createDataFrame(rows).write.csv(str(tmp_path / "spark"), header=True)
    assert Table.read(tmp_path / "spark").to_arrow() == rows


def test_csv_that_fits_both_quotings_is_read_by_sparks_default_with_a_warning(spark, tmp_path, caplog):
    rows = pa.table({"id": [1, 2], "path": [r"C:\a,b", r"C:\\c"]})
    spark.createDataFrame(rows).write.csv(str(tmp_path / "spark"), header=True)
    assert Table.read(tmp_path / "spark").to_arrow() == rows
    assert "set quoting='standard'" in caplog.text


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_csv_with_a_part_of_no_bytes(spark, tmp_path, compression):
    rows = spark.range(0, 12, numPartitions=3).selectExpr("id", "id * 2 twice").where("id > 3")
    rows.write.csv(str(tmp_path / "spark"), compression=compression)
    table = Table.read(tmp_path / "spark", names=["id", "twice"])
    assert (list(table), table.partition(0).count()) == (rows.toArrow().to_pylist(), 0)


def test_partition_folders(spark, tmp_path):
    rows = pa.table({"id": [1, 2, 3], "_site": ["a/b", "c=d", None], "month": [2, 10, 1]})
    spark.createDataFrame(rows).write.partitionBy("_site", "month").parquet(str(tmp_path / "spark"))
    assert Table.read(tmp_path / "spark").to_arrow().sort_by("id") == rows


def test_the_output_of_a_stream_is_refused_by_name(spark, tmp_path):
    spark.range(3).write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema("id long").parquet(str(tmp_path / "in")).writeStream.trigger(availableNow=True)
    stream.start(str(tmp_path / "out"), checkpointLocation=str(tmp_path / "checkpoint")).awaitTermination()
    with pytest.raises(ConfigError, match="Spark stream.*Table.from_spark"):
        Table.read(tmp_path / "out")
