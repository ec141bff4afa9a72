"""Training batches from a columnar table.

`sharding` cuts a task's rows into pieces, `features` turns those into chunks of arrays, in worker processes if
`prefetching`. `shuffling` mixes their rows, and `packing` cuts and joins the chunks into batches.
`loader` puts these together.
"""

from federation.tables.batches.loader import iterate_batches
from federation.tables.batches.packing import Batch

__all__ = ["Batch", "iterate_batches"]
