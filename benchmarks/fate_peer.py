"""The workloads over FATE 2.2's own RabbitMQ transport. Runs in the environment of `tests.testbed.fate`."""

from typing import Any
from urllib.parse import urlsplit

import numpy as np
from fate.arch import Context
from fate.arch.computing.backends.standalone import CSession
from fate.arch.federation.backends.rabbitmq import RabbitmqFederation

from benchmarks.workloads import PARTITIONS, main

PARTIES = {"guest": ("guest", "9999"), "host": ("host", "10000")}


class Fate:
    def __init__(self, session: str, role: str, folder: str, brokers: Any) -> None:
        url, admin_url = (urlsplit(brokers[role]["broker"][key]) for key in ("url", "admin_url"))
        broker = url.hostname, url.port, admin_url.port, url.username, url.password
        computing = CSession(f"{session}-{role}", data_dir=folder, options={"task_cores": PARTITIONS})
        federation = RabbitmqFederation.from_conf(
            session, computing, PARTIES[role], list(PARTIES.values()), {}, *broker, "client", 1 << 20
        )
        self._context, self._role = Context(computing=computing, federation=federation), role

    def put(self, name: str, step: int, value: Any) -> None:
        self._peer(step).put(name, value)

    def get(self, name: str, step: int) -> Any:
        return self._peer(step).get(name)

    def table(self, rows: Any, *, columnar: bool) -> Any:
        return self._context.computing.parallelize(list(enumerate(rows)), include_key=True, partition=PARTITIONS)

    def measure(self, value: Any) -> int:
        return int(value.size if isinstance(value, np.ndarray) else sum(1 for _ in value.collect()))

    def close(self) -> None:
        if self._role == "guest":
            self._context.federation.destroy()
        self._context.computing.destroy()

    def _peer(self, step: int) -> Any:
        context = self._context.indexed_ctx(step)
        return context.hosts[0] if self._role == "guest" else context.guest


if __name__ == "__main__":
    main(Fate)
