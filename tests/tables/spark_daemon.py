"""Spark forks a new Python worker after each failed task. Forked from this, it has nothing left to import."""

import importlib
import warnings

from pyspark import daemon

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for module in ("pandas", "pyarrow.compute", "federation.integrations.spark.reading", "tests.tables.spark_tasks"):
        importlib.import_module(module)
    daemon.manager()
