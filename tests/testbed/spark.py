"""A private Spark cluster on loopback, with two executor processes of one core each."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from tests.testbed.programs import java_variables

EXECUTORS = 2

_PROJECT = Path(__file__).parents[2]
_SMALL_JVM = "-XX:+UseSerialGC -XX:-UsePerfData"
FRUGAL = "-XX:TieredStopAtLevel=1 -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote -Xmn128m"
"""Options of the JVM with which it starts sooner, and runs slower."""


@contextmanager
def local_cluster(folder: Path, settings: Mapping[str, str] | None = None, jvm_options: str = "") -> Iterator[Any]:
    """Yields a SparkSession. Its JVMs are gone when the block ends."""
    import pyspark
    from pyspark.sql import SparkSession

    jvm_options = f"{_SMALL_JVM} -Djava.io.tmpdir={folder} {jvm_options}"
    defaults = {
        "spark.master": f"local-cluster[{EXECUTORS},1,1024]",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": jvm_options,
        "spark.executor.extraJavaOptions": jvm_options,
        "spark.executorEnv.PYTHONPATH": str(_PROJECT),
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.cores.max": str(EXECUTORS),
        "spark.local.dir": str(folder),
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.sql.shuffle.partitions": "4",
    }
    environment = java_variables() | {
        "SPARK_HOME": str(_home(folder, Path(pyspark.__file__).parent)),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
    }
    with mock.patch.dict(os.environ, environment):
        session = SparkSession.builder.config(map=defaults | dict(settings or {})).getOrCreate()
    gateway = session.sparkContext._gateway
    try:
        yield session
    finally:
        session.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()  # The JVM's signal to exit.
        gateway.proc.wait(60)
        pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None


def driver_jvm_pid(session: Any) -> int:
    return int(session.sparkContext._gateway.proc.pid)


def _home(folder: Path, installed: Path) -> Path:
    """Executors keep their logs under Spark's home, which would otherwise be in site-packages."""
    (home := folder / "home").mkdir(parents=True)
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(installed / name)
    return home
