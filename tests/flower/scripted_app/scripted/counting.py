"""The test gives each round its go-ahead by writing a file, which says what each client is to do."""

import json
import os
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()


@server.main()
def main(grid, context):
    folder = Path(context.run_config["folder"])
    model = ArrayRecord([np.random.default_rng(0).integers(0, 256, context.run_config["mebibytes"] << 20, np.uint8)])
    progress = context.state.setdefault("progress", MetricRecord({"round": 0}))
    (folder / "run-id").write_text(str(context.run_id))
    while True:
        plan = folder / f"plan-{progress['round']}"
        while not plan.exists() or len(grid.get_node_ids()) < json.loads(plan.read_text()).get("nodes", 0):
            time.sleep(0.02)
        if "end" in (orders := json.loads(plan.read_text())):
            return
        if "open" in orders:
            Path(orders["open"]).read_text()
        content = RecordDict({"orders": ConfigRecord(orders), "model": model})
        messages = [Message(content, node, "train", ttl=orders.get("ttl")) for node in grid.get_node_ids()]
        messages += [Message(content, node, "train") for node in grid.get_node_ids() if "twice" in orders]
        replies = grid.send_and_receive(messages, timeout=orders.get("timeout"))
        outcome = [each.error.reason if each.has_error() else each.content["own"]["count"] for each in replies]
        (folder / "draft").write_text(json.dumps(outcome))
        (folder / "draft").rename(folder / f"outcome-{progress['round']}")
        progress["round"] += 1


@client.train()
def train(message, context):
    order = message.content["orders"].get(str(context.node_config["partition-id"]))
    own, folder = context.state.setdefault("own", MetricRecord({"count": 0})), Path(context.run_config["folder"])
    if order == "raise":
        raise ValueError("patient 4711")
    if order == "draw":  # It leaves the state alone.
        with (folder / "draws").open("a") as file:
            print(drawn := int.from_bytes(os.urandom(6)), file=file)
        return Message(RecordDict({"own": MetricRecord({"count": drawn})}), reply_to=message)
    own["count"] += context.node_config.get("step", 1)
    if order == "die" and not (folder / "died").exists():
        (folder / "died").touch()
        os._exit(9)
    (folder / f"at-work-{context.node_config['partition-id']}").touch()
    while order == "stall" and not (folder / "go-on").exists():
        time.sleep(0.02)
    return Message(RecordDict({"own": own, "model": message.content["model"]}), reply_to=message)
