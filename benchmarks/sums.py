"""Masked sums: their bytes, time and memory, against plain ones and Flower's SecAgg+, and with sites that are killed.

Each sum has a new session and new processes, so that none gains from what an earlier one has sent.
"""

import logging
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import federation
from benchmarks.sites import ARBITER, Broker, Sites, open_sites
from federation import Federation
from federation.sums.messages import Certificate, Delivery, Request, Roster, Start, Survivors
from federation.sums.site import Site
from tests.testbed.flower import run_on_flower
from tests.testbed.memory import PeakGrowth, private_mib

_APP = Path(__file__).parent / "flower_sum_app"
_TENSORS = 16
_ROUNDING = 2.0**-24
"""float32's own, as a share of the bound."""
_FLOWER_ROUNDING = 1e-5
"""Its steps are 16 / 2 ** 22, whatever the values."""
_GRACE_SECONDS = 5

Model = dict[str, NDArray[Any]]
Step = tuple[type[Request], str]
"""A request of the arbiter's, and its phase."""

_BEFORE_UPLOAD: list[Step] = [(Delivery, "bounds")] * 5 + [(Start, "values"), (Roster, "values")] * 2
_BEFORE_UPLOAD += [(Delivery, "values")] * 15  # They have shared their keys, so their masks must be rebuilt.
_AFTER_UPLOAD: list[Step] = [(Survivors, "values"), (Certificate, "values")] * 3
_DEATHS = {3 * place: step for place, step in enumerate(_BEFORE_UPLOAD + _AFTER_UPLOAD, 1)}


class _Case(NamedTuple):
    way: Literal["masked", "plain", "gather"] = "masked"
    sites: int = 10
    mib: int = 64
    sends_model: bool = False
    """Whether the time includes sending the model and making the updates from it, as Flower's does."""
    counts_bytes: bool = False
    """It takes a proxy at each site, which spoils the time."""
    deaths: Mapping[int, Step] = {}
    """By the site's number, the request on which it is killed."""


class _Figures(NamedTuple):
    seconds: float
    error: float
    uploaded: float
    """In models, as is the arbiter's memory."""
    growth: float = 0
    whole: float = 0
    counted: float = 0


def _model(mib: int) -> Model:
    tensors = np.random.default_rng(0).standard_normal((_TENSORS, (mib << 18) // _TENSORS), np.float32)
    return {f"layer{index}": tensor for index, tensor in enumerate(tensors)}


def _update(model: Model, number: int) -> Model:
    return {key: np.roll(tensor, number) for key, tensor in model.items()}


def _weight(number: int) -> int:
    """Ten sites make full use of Flower's default `max_weight`."""
    return 100 * number


def _checked_error(mean: Iterable[NDArray[Any]], model: Model, numbers: list[int], allowed: float) -> float:
    """The largest, as a share of its tensor's bound: the sum of each site's share times its largest magnitude."""
    errors, weight = [], sum(map(_weight, numbers))
    for found, tensor in zip(mean, model.values(), strict=True):
        exact = sum(np.roll(tensor, number) * np.float64(_weight(number) / weight) for number in numbers)
        errors.append(np.abs(found - exact).max() / np.abs(tensor).max())  # All sites have the same largest.
    if not (error := float(np.max(errors))) <= allowed:
        raise RuntimeError(f"the mean is off by {error:.1e} of its bound")
    return error


def _die_at(step: Step) -> None:
    answer = Site.answer

    def answer_or_die(site: Site, request: Request) -> Any:
        if (type(request), getattr(request, "phase", None)) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer(site, request)

    setattr(Site, "answer", answer_or_die)  # noqa: B010


def _contribute(case: _Case, sites: Sites, model: Model, number: int, fed: Federation) -> None:
    logging.disable(logging.WARNING)
    if number in case.deaths:
        _die_at(case.deaths[number])
    update = None if case.sends_model else _update(model, number)
    fed.remote(None, "hello", 0, ARBITER)
    (received,) = fed.get("start", 0, ARBITER)
    update, is_counted = update or _update(received, number), True
    if case.way == "gather":
        fed.remote((update, _weight(number)), "update", 0, ARBITER)
    else:
        is_counted = fed.contribute(update, "update", 0, ARBITER, weight=_weight(number), masked=case.way == "masked")
    fed.get("end", 0, ARBITER)
    fed.remote((is_counted, sites.line.uploaded if case.counts_bytes else 0), "report", 0, ARBITER)


def _average(case: _Case, fed: Federation, clients: list[str]) -> tuple[Model, list[str]]:
    """With the sites that were counted."""
    if case.way == "gather":
        updates, weights = zip(*fed.gather("update", 0, clients).values(), strict=True)
        return {key: np.average([each[key] for each in updates], 0, weights) for key in updates[0]}, clients
    at_least, grace = len(clients) - len(case.deaths), _GRACE_SECONDS if case.deaths else None
    result = fed.aggregate("update", 0, clients, at_least=at_least, grace=grace, masked=case.way == "masked")
    return result.mean, list(map(str, result.parties))


def _arbitrate(case: _Case, config: dict[str, Any], clients: list[str]) -> _Figures:
    logging.disable(logging.WARNING)  # Each loss and each long wait would bring one.
    numbers = {client: number for number, client in enumerate(clients, 1)}
    living = [client for client in clients if numbers[client] not in case.deaths]
    sent = _model(case.mib) if case.sends_model else None
    with federation.connect(config) as fed:
        fed.get("hello", 0, clients)
        before, began = private_mib(), time.perf_counter()
        with PeakGrowth() as growth:
            fed.remote(sent, "start", 0, clients)
            mean, counted = _average(case, fed, clients)
            seconds = time.perf_counter() - began
        fed.remote(None, "end", 0, living)
        verdicts, uploads = zip(*fed.get("report", 0, living), strict=True)
        if case.deaths:
            fed.abort("it is measured")
    if list(verdicts) != [client in counted for client in living]:
        raise RuntimeError("a site and the arbiter disagree on whether it was counted")
    error = _checked_error(mean.values(), _model(case.mib), [numbers[client] for client in counted], _ROUNDING)
    in_models = (mib / case.mib for mib in (max(uploads) / 2**20, growth.mib, before + growth.mib))
    return _Figures._make((seconds, error, *in_models, len(counted)))


def _measure(broker: Broker, case: _Case) -> _Figures:
    with open_sites(broker, case.sites) as sites:
        model, line = _model(case.mib), np.inf if case.counts_bytes else None
        for number, client in enumerate(sites.clients, 1):
            sites.start(client, partial(_contribute, case, sites, model, number), line)
        # A fork would inherit our memory, and could grow unseen into what we have freed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as arbiter:
            figures = arbiter.submit(_arbitrate, case, sites.config(ARBITER), sites.clients).result()
        if sum(process.exitcode == -signal.SIGKILL for process in sites.processes.values()) != len(case.deaths):
            raise RuntimeError("the sites were not killed as planned")
        return figures


def _medians(broker: Broker, runs: int, *cases: _Case) -> list[_Figures]:
    """The cases take turns. The error is the worst of all runs."""
    results = [[_measure(broker, case) for case in cases] for _ in range(runs)]
    return [
        _Figures._make(map(statistics.median, zip(*each, strict=True)))._replace(error=max(run.error for run in each))
        for each in zip(*results, strict=True)
    ]


def _on_flower(case: _Case) -> _Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), _model(case.mib)
        np.savez(folder / "model.npz", *model.values())
        log = run_on_flower(_APP, case.sites, f'folder="{folder}" sites={case.sites}', folder / "flower")
        if not (folder / "seconds").exists():
            raise RuntimeError(f"Flower's round failed:\n{log[-3000:]}")
        with np.load(folder / "mean.npz") as mean:
            error = _checked_error(mean.values(), model, list(range(1, case.sites + 1)), _FLOWER_ROUNDING)
        uploaded = max(sum(map(int, file.read_text().split())) for file in folder.glob("*.sizes"))
        return _Figures(float((folder / "seconds").read_text()), error, uploaded / (case.mib << 20))


def sums(broker: Broker, runs: int) -> Iterator[str]:
    cases = _Case(), _Case("plain"), _Case("gather"), _Case(sends_model=True), _Case(counts_bytes=True)
    masked, plain, gathered, round_, metered = _medians(broker, runs, *cases)
    yield f"Ten sites of 64 MiB. A site uploads {metered.uploaded:.4f}x the model."
    yield (
        f"A masked sum: {masked.seconds:.2f} s, and {plain.seconds:.2f} s with masked=False "
        f"({masked.seconds / plain.seconds:.2f}x); gather and np.average take {gathered.seconds:.2f} s"
    )
    (many,) = _medians(broker, runs, _Case(sites=50))
    for sites, each in (10, masked), (50, many):
        yield (
            f"The arbiter's private memory with {sites} sites: it grows by {each.growth:.2f} models, "
            f"to {each.whole:.2f} in all ({each.seconds:.1f} s, error {each.error:.1e} of the bound)"
        )
    (lossy,) = _medians(broker, runs, _Case(sites=100, mib=4, deaths=_DEATHS))
    yield (
        f"100 sites of 4 MiB, of which {len(_DEATHS)} are killed, {len(_AFTER_UPLOAD)} of them after their upload: "
        f"{lossy.counted:.0f} counted in {lossy.seconds:.1f} s, error {lossy.error:.1e} of the bound"
    )
    flower = _on_flower(_Case())
    yield (
        f"A round that also sends the model: {round_.seconds:.2f} s, and {flower.seconds:.1f} s with Flower's SecAgg+ "
        f"({flower.seconds / round_.seconds:.1f}x)"
    )
    yield f"Flower's sites upload {flower.uploaded:.2f}x the model; its error is {flower.error:.1e} of the bound"


WORKLOADS = {"sums": sums}
