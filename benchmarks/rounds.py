"""A fine-tuned model goes to its receivers round after round, over the sender's line of 100 Mbit/s."""

import json
import os
import secrets
import signal
import statistics
import subprocess
import tempfile
import time
import zlib
from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from benchmarks.sites import ARBITER, Broker, open_sites
from federation import Federation
from mq_backends.admin import AdminApi
from mq_backends.settings import Tls
from tests.testbed.fate import fate_python
from tests.testbed.flare import flare_python
from tests.testbed.memory import PeakGrowth
from tests.testbed.programs import installing
from tests.testbed.proxy import Proxy
from tests.testbed.servers import free_port

_LINE_BYTES_PER_SECOND = 100e6 / 8
_ROUNDS, _RECEIVERS = 3, 10
_ROOT = Path(__file__).parents[1]


class Result(NamedTuple):
    """The first two are means from the second round on."""

    share: float
    """The bytes on the line, against the model's."""
    seconds: float
    first_share: float
    sender_mib: float
    receiver_mib: float


def report(broker: Broker, most_weights: int, rivals: list[str]) -> Iterator[str]:
    files = {case: weight_files(most_weights, case) for case in ("float32", "bfloat16", "frozen")}
    results = {case: _over_fedbus(broker, files[case], _RECEIVERS) for case in files}
    alone, full = _over_fedbus(broker, files["float32"], 1), results["float32"]
    yield f"The model has {files['float32'][0].stat().st_size / 1e6:.0f} MB in float32."
    for case, each in results.items():
        later = f"{each.share:.1%} in {each.seconds:.1f} s in later ones"
        yield f"{case} to {_RECEIVERS}: {each.first_share:.1%} of its size in the first round, and {later}"
    yield f"Bytes for {_RECEIVERS} receivers against one: {full.share / alone.share:.3f}x"
    peaks = [max(getattr(each, side) for each in (alone, *results.values())) for side in ("sender_mib", "receiver_mib")]
    yield f"MiB beyond the value, sender / receiver: {peaks[0]:.0f} / {peaks[1]:.0f}"
    for rival in rivals:
        seconds = _over_rival(rival, broker, files["float32"][:2])
        yield f"float32 to {_RECEIVERS} over {rival}: {seconds:.1f} s ({seconds / full.seconds:.1f}x)"


def weight_files(most: int, case: str) -> list[Path]:
    with installing(f"distilgpt2-{most}-{_ROUNDS}") as (folder, is_missing):
        if is_missing:
            folder.mkdir(exist_ok=True)
            command = [
                str(fate_python()),
                "-Wignore",
                "-m",
                "benchmarks.fine_tuning",
                str(folder),
                str(most),
                str(_ROUNDS),
            ]
            subprocess.run(command, check=True, cwd=_ROOT)
    return [folder / f"{case}-{number}.npz" for number in range(_ROUNDS)]


def _checksum(model: dict[str, Any]) -> int:
    return sum(zlib.crc32(each.data) for each in model.values())


def _receive(fed: Federation) -> None:
    fed.remote(None, "hello", 0, ARBITER)
    with PeakGrowth() as growth:
        for number in range(_ROUNDS):
            (model,) = fed.get("model", number, ARBITER)
            fed.remote(len(model), "answer", number, ARBITER)
            fed.get("timed", number, ARBITER)
            fed.remote(_checksum(model), "checksum", number, ARBITER)
    fed.remote(growth.mib, "memory", 0, ARBITER)


def _over_fedbus(broker: Broker, files: list[Path], receivers: int) -> Result:
    with open_sites(broker, receivers) as sites:
        for client in (clients := sites.clients):
            sites.start(client, _receive)
        models, shares, seconds = [dict(np.load(file)) for file in files], [], []
        with sites.connect(ARBITER, _LINE_BYTES_PER_SECOND) as fed, PeakGrowth() as growth:
            fed.get("hello", 0, clients)
            for number, model in enumerate(models):
                before, began = sites.line.uploaded, time.perf_counter()
                fed.remote(model, "model", number, clients)
                fed.get("answer", number, clients)
                seconds.append(time.perf_counter() - began)
                fed.remote(None, "timed", number, clients)
                if fed.get("checksum", number, clients) != [_checksum(model)] * receivers:
                    raise RuntimeError("a client received something else")
                shares.append((sites.line.uploaded - before) / sum(each.nbytes for each in model.values()))
            receiver_mib = max(fed.get("memory", 0, clients))
    return Result(statistics.mean(shares[1:]), statistics.mean(seconds[1:]), shares[0], growth.mib, receiver_mib)


def _over_rival(rival: str, broker: Broker, files: list[Path]) -> float:
    """Its second round."""
    url = broker["url"] if rival == "FATE" else f"tcp://127.0.0.1:{free_port()}"
    with closing(Proxy(url, _LINE_BYTES_PER_SECOND)) as line, tempfile.TemporaryDirectory() as folder:
        ports = {"port": urlsplit(url).port, "slow_port": urlsplit(line.url).port}
        settings = {"session": (session := f"round{secrets.token_hex(4)}"), "receivers": _RECEIVERS, "folder": folder}
        if rival == "FATE":
            ports["admin_port"] = urlsplit(broker["admin_url"]).port
            admin = AdminApi(f"{broker['admin_url']}/api", Tls(), lambda: f"Basic {b64encode(b'guest:guest').decode()}")
            for number in range(1, _RECEIVERS + 1):  # Left to FATE, both ends create it at once, and one may hang.
                admin.call("PUT", f"/vhosts/{session}-guest-0-host-{number}")
        python = fate_python() if rival == "FATE" else flare_python()
        command = [str(python), "-m", "benchmarks.round_rivals", rival, json.dumps(settings | ports), *map(str, files)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=_ROOT, start_new_session=True) as process:
            try:
                outcome = json.loads(next(each for each in process.stdout or () if each.startswith((b"[", b'"'))))
            finally:
                os.killpg(process.pid, signal.SIGKILL)
    if isinstance(outcome, str):
        raise RuntimeError(f"{rival} failed: {outcome}")
    return float(outcome[-1])
