"""What fedbus accepts as Spark, and how it hands work to the executors."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from federation.config import Config
from federation.errors import ConfigError
from federation.runtime.addressing import nodes_of, open_any
from mq_backends import Backend

T = TypeVar("T")
R = TypeVar("R")


def context_of(engine: object) -> Any:
    """The SparkContext behind a session or a context."""
    if "pyspark" in sys.modules:  # Otherwise nothing can have come from it, and it need not be installed.
        from pyspark import SparkContext
        from pyspark.sql import SparkSession

        context: Any = engine.sparkContext if isinstance(engine, SparkSession) else engine
        if isinstance(context, SparkContext):
            if context._jsc is None:
                raise ConfigError("this Spark session has been stopped")
            return context
    kind = f"{type(engine).__module__}.{type(engine).__qualname__}"
    raise ConfigError(f"the engine must be a classic SparkSession or a SparkContext, not {kind}")


class Workers(Protocol):
    """Processes that share `state_dir` with ours."""

    @property
    def parallelism(self) -> int: ...

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """The function and the tasks can be pickled. A task may be run more than once."""


class Executors:
    def __init__(self, context: Any) -> None:
        self._context = context
        self.parallelism: int = context.defaultParallelism

    def map(self, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        return list(one_per_partition(self._context, tasks).map(function).collect()) if tasks else []


def executors_of(engine: object) -> Executors:
    return Executors(context_of(engine))


def one_per_partition(context: Any, items: Sequence[object]) -> Any:
    return context.parallelize(items, len(items))


def share_out(items: Sequence[T], workers: Workers) -> list[Sequence[T]]:
    """In runs of about one size, a run for each worker."""
    each = max(1, math.ceil(len(items) / max(1, workers.parallelism)))
    return [items[first : first + each] for first in range(0, len(items), each)]


def open_task_backend(config: Config) -> Backend:
    """A task uses the links that its party's connection made."""
    nodes = nodes_of(config)
    replication = nodes[0].replication and replace(nodes[0].replication, far_topics=(), manage_links=False)
    return open_any([replace(node, admin_url=None, replication=replication) for node in nodes])
