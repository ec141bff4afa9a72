"""Flower's FedAvg on a model of 256 MiB, whose clients only add one to it. It writes down when each round ends."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

_ROUNDS = 4

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    layers, ends = list(np.random.default_rng(0).random((64, 1 << 20), np.float32)), []
    result = FedAvg(fraction_evaluate=0).start(
        grid, ArrayRecord(layers), _ROUNDS, evaluate_fn=lambda *_: ends.append(time.perf_counter())
    )
    np.testing.assert_allclose(result.arrays.to_numpy_ndarrays()[-1], layers[-1] + _ROUNDS, atol=1e-4)
    Path(str(context.run_config["out"])).write_text(json.dumps(ends))


@client.train()
def train(message: Message, context: Context) -> Message:
    arrays = ArrayRecord([layer + 1 for layer in message.content.array_records["arrays"].to_numpy_ndarrays()])
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)
