"""A round of Flower's SecAgg+ on `model.npz`, with the updates and weights of `benchmarks.sums`.

It leaves the mean, the time and the size of each site's replies beside the model.
"""

import time
from pathlib import Path

import numpy as np
from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import Grid, ServerApp

server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(str(context.run_config["folder"]))
    _round(grid, context, [np.zeros(2, np.float32)])  # The nodes connect and install the app.
    seconds, mean = _round(grid, context, list(np.load(folder / "model.npz").values()))
    np.savez(folder / "mean.npz", *mean)
    (folder / "seconds").write_text(str(seconds))


def _round(grid: Grid, context: Context, model: NDArrays) -> tuple[float, NDArrays]:
    sites, seconds = int(context.run_config["sites"]), list[float]()
    # As in Flower's own example. A site then masks with only two others, which is its fastest setting.
    secure = SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2)

    def timed(grid: Grid, context: Context) -> None:
        began = time.perf_counter()
        secure(grid, context)
        seconds.append(time.perf_counter() - began)

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=sites,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(model),
    )
    legacy = LegacyContext(context, ServerConfig(num_rounds=1), strategy)
    DefaultWorkflow(fit_workflow=timed)(grid, legacy)
    return seconds[0], legacy.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()


class _Site(NumPyClient):
    def __init__(self, number: int) -> None:
        self._number = number

    def fit(self, parameters: NDArrays, config: dict[str, Scalar]) -> tuple[NDArrays, int, dict[str, Scalar]]:
        return [np.roll(tensor, self._number) for tensor in parameters], 100 * self._number, {}


def _site(context: Context) -> Client:
    return _Site(int(context.node_config["partition-id"]) + 1).to_client()


def _note_size(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    reply = call_next(message, context)
    with Path(str(context.run_config["folder"]), f"{context.node_id}.sizes").open("a") as sizes:
        print(sum(record.count_bytes() for record in reply.content.values()), file=sizes)
    return reply


client = ClientApp(_site, mods=[_note_size, secaggplus_mod])
