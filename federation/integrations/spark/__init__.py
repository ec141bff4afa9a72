"""Spark as a party's engine: its executors encode, publish, receive and decode, through a shared `state_dir`.

`table` is what `Table.from_spark` makes. `sending` has the executors encode it, and `publishing` has them send the
slices. `receiving` lends them the data topic, which they empty into the `spool`. `reading` turns a received table into
an RDD or a DataFrame, with the column types of `types`. This module is the `Engine` of `federation.engines`.
"""

from importlib.util import find_spec
from typing import Any

from federation.errors import ConfigError
from federation.integrations.spark.receiving import ExecutorReceiving as receiving_for
from federation.tables import Table

__all__ = ["receiving_for", "table_from"]


def table_from(data: Any) -> Table:
    if find_spec("pyspark") is None:
        raise ConfigError("from_spark needs pyspark; install fedbus[spark]")
    from federation.integrations.spark.table import SparkTable

    return SparkTable(data)
