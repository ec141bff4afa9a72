"""The audit log, and the record files that hold it.

`writer` and `background` write records to any file. `entries` is what an audit record says, `log` writes
the chain, `verification` checks one log with its `signers`, `runs` tells its runs apart, `reconciliation` compares
several, `forgone` says which values need not have arrived, and `matching` finds a file in one.
"""

from federation.audit.background import RecordFileWriter
from federation.audit.writer import RecordWriter
from federation.storage.records import TornTailError, read_records

__all__ = ["RecordFileWriter", "RecordWriter", "TornTailError", "read_records"]
