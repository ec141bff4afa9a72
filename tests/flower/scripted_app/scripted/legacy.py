"""The interface from before messages: `NumPyClient`, `server_fn`, and here Flower's secure aggregation."""

from pathlib import Path

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow


class Adding(NumPyClient):
    def __init__(self, context):
        self.step = 1 + context.node_config["partition-id"]

    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, parameters, config):
        return [parameters[0] + self.step], 100, {}

    def evaluate(self, parameters, config):
        return 0.0, 100, {}


def strategy(context, **options):
    def save(number, parameters, config):
        np.save(Path(context.run_config["folder"], "weights"), parameters[0])

    return FedAvg(evaluate_fn=save, **options)


client = ClientApp(lambda context: Adding(context).to_client())
server = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy(context), config=ServerConfig(2)))

masking_client = ClientApp(lambda context: Adding(context).to_client(), mods=[secaggplus_mod])
masking_server = ServerApp()


@masking_server.main()
def main(grid, context):
    averaging = strategy(context, initial_parameters=ndarrays_to_parameters([np.zeros(3)]))
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(2), averaging))
