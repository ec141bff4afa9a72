"""Writes a sample of a folder as a value, and of Flower's messages and state: `python -m tests.golden.make_extras DIR`.

Run it when one of them gets a new version, into a new folder. The samples of released versions never change.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from federation import Files
from federation.config import load_config
from federation.integrations.flower.messages import Reply, Request, Welcome, as_value, records_of
from federation.integrations.flower.state import Saved, StateFile
from federation.staging.area import staging_folder
from tests.codec.helpers import encoded
from tests.jobs import HOST

FILES = {"config.json": b"{}", "empty": b"", "模型/weights": bytes(range(256))}


def config_in(folder):
    settings = {"session": "golden", "party": str(HOST), "parties": [str(HOST)], "state_dir": folder}
    return load_config(settings, broker={"url": (folder / "bus").as_uri()})


def make(folder):
    arrays, config, metrics = ArrayRecord([np.float32([1, 2])]), ConfigRecord({"lr": 0.5}), MetricRecord({"n": [3, 4]})
    records = records_of(RecordDict({"arrays": arrays, "config": config, "metrics": metrics}))
    staging_folder(config_in(folder)).mkdir(parents=True)
    StateFile(config_in(folder)).write(Saved(run_id=7, state=records, next_serial=9, answered=["8"]))
    for message in (
        Welcome("ab", "app 1.0", ["5", "8"], 9, ["5"]),
        Request("app 1.0", 7, {"rounds": 2}, "train", "1", 60.0, records),
        Reply(records, (2, "ValueError")),
    ):
        (folder / f"flower.{type(message).__name__.lower()}").write_bytes(encoded(as_value(message)).data)
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in FILES.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(content)
        (folder / "files").write_bytes(encoded(Files(scratch)).data)


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
