"""Averages the sites' weights with Flower's own FedAvg."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(30)]), context.run_config["rounds"])
    if out := context.run_config["out"]:
        np.save(out, result.arrays.to_numpy_ndarrays()[0])
