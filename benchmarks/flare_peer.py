"""The workloads over NVIDIA FLARE's cell network, between two sites that their server relays.

It uses plain TCP and keeps nothing on disk, which is FLARE's fastest setting. Runs in the environment of
`tests.testbed.flare`.
"""

import json
import multiprocessing
import sys
import threading
from typing import Any

import numpy as np
from nvflare.app_common.decomposers import numpy_decomposers
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.message import Message

from benchmarks.workloads import lead
from tests.testbed.servers import free_port, wait_until

_TIME_LIMIT_SECONDS = 120


def _open_cell(name: str, url: str) -> Any:
    numpy_decomposers.register()
    cell = Cell(fqcn=name, root_url=url, secure=False, credentials={})
    cell.register_request_cb(channel="bench", topic="value", cb=_answer)
    cell.start()
    if name != "server":
        wait_until(lambda: cell.is_cell_connected("server"), "FLARE's server")
    return cell


def _answer(request: Any) -> Any:
    value = request.payload["value"]
    return Message({}, {"answer": value.size if isinstance(value, np.ndarray) else value})


def _serve(name: str, url: str, is_up: Any) -> None:
    _open_cell(name, url)
    is_up.release()
    threading.Event().wait()


class Flare:
    """The guest's side. A request and its reply are one call, so `get` has nothing left to wait for."""

    def __init__(self, url: str) -> None:
        self._cell = _open_cell("guest", url)

    def put(self, name: str, step: int, value: Any) -> None:
        request = Message({}, {"value": value})
        self._reply = self._cell.send_request(
            channel="bench", topic="value", target="host", request=request, timeout=_TIME_LIMIT_SECONDS
        )

    def get(self, name: str, step: int) -> Any:
        return self._reply.payload["answer"]

    def table(self, rows: Any, *, columnar: bool) -> Any:
        raise TypeError("FLARE has no tables")

    def measure(self, value: Any) -> int:
        return int(value.size)

    def close(self) -> None:
        self._cell.stop()


def _lead(url: str, workload: str, reports: Any) -> None:
    reports.put(lead(Flare(url), workload))


def main() -> None:
    url, is_up = f"tcp://127.0.0.1:{free_port()}", multiprocessing.Semaphore(0)
    reports: Any = multiprocessing.Queue()
    processes = [multiprocessing.Process(target=_serve, args=(name, url, is_up)) for name in ("server", "host")]
    processes.append(multiprocessing.Process(target=_lead, args=(url, sys.argv[1], reports)))
    try:
        for process in processes:
            process.start()
            if process is not processes[-1] and not is_up.acquire(timeout=_TIME_LIMIT_SECONDS):
                sys.exit("a cell did not start")
        print(json.dumps(reports.get(timeout=_TIME_LIMIT_SECONDS)))
    finally:
        for process in processes:
            if process.pid:
                process.kill()


if __name__ == "__main__":
    main()
