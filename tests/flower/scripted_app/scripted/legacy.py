"""The interface from before messages: `NumPyClient`, `server_fn`, and here Flower's secure aggregation."""

import time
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
        self.gate = Path(context.run_config["folder"], "go-on") if context.node_config.get("drops") else None

    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, parameters, config):
        while self.gate and parameters[0].any() and not self.gate.exists():  # From the second round on.
            time.sleep(0.02)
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
    def without_the_slow_one(messages, timeout=None):
        """Only the last client times out, since the workflow's own `timeout` would drop others on a busy machine."""
        about = (messages := list(messages))[0].content.config_records.get("secaggplus_configs", {})
        if (about.get("stage"), messages[0].metadata.group_id) == ("collect_masked_vectors", "2"):
            send_and_receive([each for each in messages if each.metadata.dst_node_id == slow], timeout=0)
            messages = [each for each in messages if each.metadata.dst_node_id != slow]
        return send_and_receive(messages)

    send_and_receive, grid.send_and_receive, slow = grid.send_and_receive, without_the_slow_one, grid.get_node_ids()[-1]
    averaging = strategy(context, initial_parameters=ndarrays_to_parameters([np.zeros(3)]), fraction_evaluate=0)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(2), averaging))
