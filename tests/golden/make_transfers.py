"""Leaves party files, keys, audit logs, and transfers at each stage of their way."""

import datetime
import decimal
import shutil
from contextlib import closing

import numpy as np
import pandas as pd

import federation
from federation import Table
from federation.audit.verification import verify
from federation.config import load_config
from federation.config.key_file import create_key_file, rotate_key_file
from federation.integrations.spark.settings import TaskSettings
from federation.integrations.spark.spool import CollectTask, collect
from federation.staging.area import StagingArea
from federation.wire.keys import PrivateKey
from tests.jobs import GUEST, HOST
from tests.testbed.servers import wait_until

SHARED = """\
version: 3
session: golden
parties:
  - {{role: guest, id: 9999, public_key: "{guest}"}}
  - {{role: host, id: 10000, public_key: "{host}", former_keys: ["{former}"]}}
max_message_size: 4KiB
window: 1MiB
state_dir: state
timeouts: {{join: 1m, peer: 1m, broker: 60}}
staging: {{limit: 1GiB, keep_tags: 2, fsync: false, keep_for: 36500d}}
unsealed: false
aggregation: {{min_parties: 2}}
serialization: {{send_code_to: [host]}}
egress: [{{to: [guest, host], names: ["*"], columns: ["*"], max_size: 1MiB, masked: false}}]
"""


def value():
    """Several slices, of which one is compressed."""
    return {
        "plain": [None, b"", "模型", 2**80, decimal.Decimal("1.5"), datetime.date(2020, 2, 29)],
        "array": np.arange(1000, dtype=np.uint64) ** 7 * np.uint64(0x9E3779B97F4A7C15),
        "zeros": np.zeros(1000),
        "frame": pd.DataFrame({"x": [1.5, None]}),
        "pairs": Table.from_pairs([(key, np.full(2, key)) for key in range(5)], 2),
        "columns": Table.from_arrow({"id": ["007", None, "9"]}, 2),
    }


def connect(folder, role, **overrides):
    return federation.connect(folder / f"{role}.yaml", broker={"url": (folder / "bus").as_uri()}, **overrides)


def stage_all(folder):
    with connect(folder, "host"):
        waiting = "bus/*host*/*.msg", "state/staging/*host*/spool/*"
        wait_until(lambda: not any(list(folder.glob(each)) for each in waiting), "the host to stage what has come")


def send_to_a_worker(folder, name):
    with connect(folder, "guest") as guest:
        guest.remote(value(), name, 0, HOST)
    config = load_config(folder / "host.yaml", broker={"url": (folder / "bus").as_uri()})
    with closing(StagingArea(config)) as area, area.scratch_folder() as permit:
        collect(CollectTask(TaskSettings(config, permit), area.spool, permit, {}))


def write_party_files(folder):
    folder.mkdir()
    keys = {role: create_key_file(folder / f"{role}.key").public for role in ("guest", "host")}
    (folder / "federation.yaml").write_text(SHARED.format(**keys, former=PrivateKey.generate().public))
    for role, party in ("guest", GUEST), ("host", HOST):
        (folder / f"{role}.yaml").write_text(f"_base_: federation.yaml\nparty: {party}\nprivate_key: {role}.key\n")


def make(folder):
    write_party_files(folder)
    with connect(folder, "guest") as guest, connect(folder, "host") as host:
        guest.remote("small", "fetched", 0, HOST)
        host.latest("fetched", GUEST)
        rotate_key_file(folder / "guest.key")
        guest.reload()
        (log,) = folder.glob("state/audit/*host*")
        wait_until(lambda: any(entry.successions for entry in verify(log).entries), "the host to learn the new key")
        guest.remote(value(), "staged", 0, HOST)
        guest.flush()
    with connect(folder, "guest") as guest:
        guest.remote(value(), "half staged", 0, HOST)
    sorted(folder.glob("bus/*host*-data/*.msg"))[1].unlink()
    stage_all(folder)
    send_to_a_worker(folder, "in pieces")
    stage_all(folder)
    send_to_a_worker(folder, "spooled")
    with connect(folder, "guest") as guest:
        guest.remote(value(), "in the broker", 0, HOST)
    shutil.rmtree(next(folder.glob("bus/*guest*-dtype")))
