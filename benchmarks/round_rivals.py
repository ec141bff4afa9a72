"""The `round` workload over FATE or FLARE, each in its own environment. Prints the seconds of each round as JSON.

It takes the rival's name, its settings as JSON, and a file of weights for each round.
"""

import json
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from tests.testbed.servers import wait_until

_TIME_LIMIT_SECONDS = 3600

Send = Callable[[int, dict[str, Any]], list[int]]
"""Sends a round's model to all the receivers, and gives the number of tensors that each got."""


def _fate_context(settings: dict[str, Any], number: int) -> Any:
    """Party 0 is the sender."""
    from fate.arch import Context
    from fate.arch.computing.backends.standalone import CSession
    from fate.arch.federation.backends.rabbitmq import RabbitmqFederation

    parties = [("host" if each else "guest", str(each)) for each in range(settings["receivers"] + 1)]
    computing = CSession(f"round{number}", data_dir=tempfile.mkdtemp(dir=settings["folder"]), options={"task_cores": 1})
    broker = "127.0.0.1", settings["port" if number else "slow_port"], settings["admin_port"], "guest", "guest"
    arguments = settings["session"], computing, parties[number], parties, dict[str, Any](), *broker, "client", 1 << 20
    return Context(computing=computing, federation=RabbitmqFederation.from_conf(*arguments))


def _fate_receiver(settings: dict[str, Any], number: int) -> None:
    context = _fate_context(settings, number)
    for round_ in range(settings["rounds"]):
        guest = context.indexed_ctx(round_).guest
        guest.put("answer", len(guest.get("model")))
    threading.Event().wait()


def _fate_sender(settings: dict[str, Any]) -> Send:
    context = _fate_context(settings, 0)

    def send(round_: int, model: dict[str, Any]) -> list[int]:
        (hosts := context.indexed_ctx(round_).hosts).put("model", model)
        return list(hosts.get("answer"))

    return send


def _flare_cell(name: str, port: int) -> Any:
    from nvflare.app_common.decomposers import numpy_decomposers
    from nvflare.fuel.f3.cellnet.cell import Cell
    from nvflare.fuel.f3.message import Message

    numpy_decomposers.register()
    cell = Cell(fqcn=name, root_url=f"tcp://127.0.0.1:{port}", secure=False, credentials={})
    cell.register_request_cb(channel="bench", topic="model", cb=lambda request: Message({}, len(request.payload)))
    cell.start()
    return cell


def _flare_receiver(settings: dict[str, Any], number: int) -> None:
    _flare_cell(f"site{number}", settings["slow_port"])
    threading.Event().wait()


def _flare_sender(settings: dict[str, Any]) -> Send:
    """It is FLARE's server, so the slow line is the one by which the sites reach it."""
    from nvflare.fuel.f3.message import Message

    cell, sites = _flare_cell("server", settings["port"]), [f"site{each + 1}" for each in range(settings["receivers"])]
    wait_until(lambda: all(map(cell.is_cell_connected, sites)), "FLARE's sites", 300)

    def ask(model: dict[str, Any], site: str) -> int:
        request = Message({}, model)
        reply = cell.send_request(
            channel="bench", topic="model", target=site, request=request, timeout=_TIME_LIMIT_SECONDS
        )
        if reply.payload is None:
            raise RuntimeError(reply.headers)
        return int(reply.payload)

    return lambda round_, model: list(ThreadPoolExecutor(len(sites)).map(partial(ask, model), sites))


def main(rival: str, settings: dict[str, Any], files: list[str]) -> None:
    """Its caller ends its processes."""
    receiver, sender = (_fate_receiver, _fate_sender) if rival == "FATE" else (_flare_receiver, _flare_sender)
    __import__("fate.arch" if rival == "FATE" else "nvflare")  # Once, before the forks.
    for number in range(1, settings["receivers"] + 1):
        multiprocessing.get_context("fork").Process(
            target=receiver, args=(settings | {"rounds": len(files)}, number)
        ).start()
    send, seconds = sender(settings), []
    for round_, file in enumerate(files):
        model, began = dict(np.load(file)), time.perf_counter()
        if send(round_, model) != [len(model)] * settings["receivers"]:
            raise RuntimeError("a receiver got something else")
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:])
    except Exception as error:
        print(json.dumps(repr(error)), flush=True)
        raise
