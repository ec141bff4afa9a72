"""Each site trains on its own share of the patients, and keeps its momentum from round to round."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import arrays_size_mod
from sklearn.datasets import load_breast_cancer

app = ClientApp(mods=[arrays_size_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    features, labels = load_breast_cancer(return_X_y=True)
    share = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    features, labels = features[share], labels[share]
    features = (features - features.mean(0)) / features.std(0)
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    (momentum,) = context.state.get("momentum", ArrayRecord([np.zeros_like(weights)])).to_numpy_ndarrays()
    for _ in range(10):
        errors = 1 / (1 + np.exp(-features @ weights)) - labels
        momentum = 0.9 * momentum + features.T @ errors / len(labels)
        weights = weights - context.run_config["learning-rate"] * momentum
    context.state["momentum"] = ArrayRecord([momentum])
    metrics = MetricRecord({"accuracy": np.mean((features @ weights > 0) == labels), "num-examples": len(labels)})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=message)
