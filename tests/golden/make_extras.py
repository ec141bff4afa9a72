"""Writes a sample of a folder as a value, and of Flower's messages and state."""

import tempfile
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from federation import Files
from federation.integrations.flower.messages import Checkpoint, Reply, Request, Welcome, as_value, records_of
from tests.codec.helpers import encoded

FILES = {"config.json": b"{}", "empty": b"", "模型/weights": bytes(range(256))}


def make(folder):
    arrays, config, metrics = ArrayRecord([np.float32([1, 2])]), ConfigRecord({"lr": 0.5}), MetricRecord({"n": [3, 4]})
    records = records_of(RecordDict({"arrays": arrays, "config": config, "metrics": metrics}))
    request, reply = (
        Request("app 1.0", 7, {"rounds": 2}, "train", "1", 60.0, records, 1.5e9, {3: "5"}),
        Reply(records, (2, "ValueError"), 30.0),
    )
    checkpoint = Checkpoint(7, records, 9, True, {"5": reply}, {"8": request})
    folder.mkdir(parents=True)
    for message in Welcome("ab", "app 1.0", ["5", "8"], 9, ["5"], 1.6e9), request, reply, checkpoint:
        (folder / f"flower.{type(message).__name__.lower()}").write_bytes(encoded(as_value(message)).data)
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in FILES.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(content)
        (folder / "files").write_bytes(encoded(Files(scratch)).data)
