"""The table that `Table.from_spark` makes."""

from typing import Any, NoReturn

from pyspark import RDD
from pyspark.sql import DataFrame

from federation.errors import ConfigError
from federation.integrations.spark.executors import context_of
from federation.integrations.spark.sending import SparkColumns, SparkPairs
from federation.tables.source import Source
from federation.tables.table import Table


class SparkTable(Table):
    """Each use evaluates the RDD or DataFrame anew, so nothing here may rely on a row's position in an earlier one."""

    def __init__(self, data: Any) -> None:
        super().__init__(_source_of(data), 1)
        self._data = data

    @property
    def partitions(self) -> int:
        data = self.to_spark()
        return max(1, int((data if isinstance(self._rows, SparkPairs) else data.rdd).getNumPartitions()))

    def to_spark(self) -> Any:
        self._rows  # noqa: B018 - raises once the table is released
        return self._data

    def partition(self, index: int) -> NoReturn:
        raise _needs_positions("partition")

    def write(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _needs_positions("write")

    def batches(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _needs_positions("batches")

    def __repr__(self) -> str:
        return "<Table on Spark>"

    @property
    def _known_partitions(self) -> int:
        return 0  # Counting a DataFrame's partitions runs its shuffles, and sending would run them again.


def _source_of(data: Any) -> Source:
    if isinstance(data, RDD):
        context_of(data.context)
        return SparkPairs(data)
    if not isinstance(data, DataFrame):
        kind = f"{type(data).__module__}.{type(data).__qualname__}"
        raise ConfigError(f"from_spark takes a pyspark RDD of pairs or a DataFrame, not {kind}")
    context_of(data.sparkSession)
    if data.isStreaming:
        raise ConfigError("a streaming DataFrame has no end; send each micro-batch from foreachBatch")
    if not data.columns:
        raise ConfigError("the DataFrame has no columns")
    return SparkColumns(data)


def _needs_positions(method: str) -> ConfigError:
    return ConfigError(
        f"{method}() needs rows that stay in place, and Spark may move them at each evaluation; "
        "use Spark's own methods on to_spark(), or Table.from_arrow(table.to_arrow()) for a small table"
    )
