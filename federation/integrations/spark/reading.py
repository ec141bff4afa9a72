"""A received table as an RDD or a DataFrame. Each task maps the staged file, and decodes its own partition.

The driver hands a task only offsets, and the file never changes, so a task can run again anywhere.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from federation.codec.columns import check_batch, entry_points, read_batches_from
from federation.codec.layout import Pickled, Span, section
from federation.codec.policy import Policy
from federation.codec.rows import Pair
from federation.errors import FederationError
from federation.integrations.spark.executors import context_of, one_per_partition
from federation.integrations.spark.types import convert, spark_schemas
from federation.storage.store import StagedFile
from federation.tables.columnar import EncodedColumns
from federation.tables.pairs import EncodedPairs
from federation.tables.source import RowRange, Source, overlap

_PIECE_BYTES = 8 << 20
_PIECE_ROWS = 10_000


def distribute(source: Source, partitions: list[tuple[int, int]], engine: Any, file: Path) -> Any:
    """`partitions` has the start and stop of each one's rows."""
    context = context_of(engine)
    if isinstance(source, EncodedPairs):
        return _rdd(source, partitions, context, file)
    assert isinstance(source, EncodedColumns)
    session = engine if isinstance(engine, SparkSession) else SparkSession.builder.getOrCreate()
    return _frame(source, partitions, session, file)


def _rdd(source: EncodedPairs, partitions: list[tuple[int, int]], context: Any, file: Path) -> Any:
    first_rows = list(accumulate((rows for rows, _ in source.batches), initial=0))
    shares = []
    for start, stop in partitions:
        first, end = bisect_right(first_rows, start) - 1, bisect_left(first_rows, stop)
        shares.append((source.batches[first:end], (start - first_rows[first], stop - first_rows[first])))
    policy = Policy(source.policy.allow, source.policy.trust_code)  # Its callback belongs to the connection.
    return one_per_partition(context, shares).flatMap(partial(_read_pairs, file, policy))


def _frame(source: EncodedColumns, partitions: list[tuple[int, int]], session: Any, file: Path) -> Any:
    arrow_schema, spark_schema = spark_schemas(source.schema)
    first_rows, offsets = zip(*entry_points(source.data), strict=True)
    shares = []
    for start, stop in partitions:
        first = bisect_right(first_rows, start) - 1
        shares.append((offsets[first], start - first_rows[first], stop - first_rows[first]))
    # Spark estimates a result's size from its input. Fed by `range`, any table would look small enough to
    # broadcast in a join, which collects it in the driver. An RDD's size counts as unknown.
    seeds = session.createDataFrame(one_per_partition(session.sparkContext, shares), "at long, start long, stop long")
    frame = seeds.mapInArrow(partial(_read_columns, file, source.where, arrow_schema), spark_schema)
    return frame.toDF(*source.schema.names)


def _read_pairs(file: Path, policy: Policy, share: tuple[list[tuple[int, Pickled]], RowRange]) -> Iterator[Pair]:
    batches, span = share
    return EncodedPairs(_mapped(file), batches, policy).rows(span)


def _read_columns(
    file: Path, where: Span, schema: pa.Schema, seeds: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    data = section(_mapped(file), where)
    for share in (share for seed in seeds for share in seed.to_pylist()):
        for part in _parts(read_batches_from(data, share["at"]), share["start"], share["stop"]):
            check_batch(part)  # Not its whole batch, which may span every partition.
            rows = max(1, min(_PIECE_ROWS, _PIECE_BYTES * part.num_rows // max(1, part.nbytes)))
            for start in range(0, part.num_rows, rows):
                yield convert(part.slice(start, rows), schema)


def _parts(batches: Iterator[pa.RecordBatch], start: int, stop: int) -> Iterator[pa.RecordBatch]:
    first_row = 0
    while first_row < stop:
        batch = next(batches)
        if wanted := overlap((start, stop), first_row, batch.num_rows):
            yield batch.slice(wanted.start, len(wanted))
        first_row += batch.num_rows


def _mapped(file: Path) -> memoryview:
    try:
        return StagedFile(str(file)).map().readable
    except (FileNotFoundError, PermissionError) as error:
        raise FederationError(
            f"an executor cannot read {file} ({error.strerror}): the table was released, or the executor "
            "does not have state_dir at the same path, as the driver's user"
        ) from None
