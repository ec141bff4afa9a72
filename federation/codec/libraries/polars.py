"""polars' frames and series, in their own pickle, but rebuilt first: that pickle holds what lies under a null."""

from typing import Any

import polars as pl
import pyarrow as pa

from federation.codec.instances import reduce_instance
from federation.codec.libraries import Reducer
from federation.codec.visible import visible


def reducer_for(kind: type) -> Reducer | None:
    if kind is pl.Series:
        return lambda series: reduce_instance(_rebuilt(series.to_frame()).to_series())
    return (lambda frame: reduce_instance(_rebuilt(frame))) if kind is pl.DataFrame else None


def _rebuilt(frame: Any) -> Any:
    if pl.Object in frame.dtypes:  # Its pickle refuses these.
        return frame
    table = pa.table(frame)
    schema, batches = visible(table.schema, table.to_batches, keep_categories=False)
    return pl.DataFrame(pa.Table.from_batches(batches, schema))
