import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.cli.helpers import fedbus

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_workers_hand_results_to_the_connection(tmp_path):
    fedbus("init", tmp_path, "--parties", "guest:9999,arbiter:10000", check=True)
    run = fedbus("run", tmp_path, "--", sys.executable, EXAMPLES / "workers_to_connection.py")
    assert (run.returncode, run.stdout.endswith("The mean of 6 gradients from 2 workers is 2.5\n")) == (0, True)


def test_averaging_takes_a_killed_client_back_and_resumes_after_a_crash(tmp_path):
    script = EXAMPLES / "federated_averaging.py"
    fedbus("init", tmp_path, "--parties", "arbiter:0,client:1,client:2,client:3", check=True)
    command = ["run", tmp_path, "--session", "first", "--", sys.executable, script]

    crashed = fedbus(*command, "--kill", "client:3", "--crash")
    assert "Error: arbiter:0 exited with status 1" in crashed.stderr
    resumed = fedbus(*command)
    assert resumed.returncode == 0, resumed.stderr
    rounds = {
        int(n): json.loads(who) for n, who in re.findall(r"round (\d+): clients (.*)", crashed.stdout + resumed.stdout)
    }
    assert list(rounds) == list(range(1, 21))
    assert [rounds[number] for number in (2, 3, 20)] == [[1, 2, 3], [1, 2], [1, 2, 3]]

    example = runpy.run_path(script)
    expected = np.zeros_like(example["TRUE_WEIGHTS"])
    for clients in rounds.values():
        expected = sum(client * example["train_locally"](client, expected)[0] for client in clients) / sum(clients)
    error = np.abs(expected - example["TRUE_WEIGHTS"]).max()
    assert abs(float(resumed.stdout.rpartition("largest error")[2]) - error) < 1e-8
    assert error < 0.05


def test_parquet_tables_are_exchanged(tmp_path):
    fedbus("init", tmp_path, "--parties", "guest:9999,host:10000", check=True)
    run = fedbus("run", tmp_path, "--", sys.executable, EXAMPLES / "parquet_exchange.py", tmp_path)
    assert "host:10000 | received 100,000 orders in 8 partitions" in run.stdout, run.stderr
    orders = pq.read_table(tmp_path / "orders.parquet")
    totals = np.bincount(orders["customer"], orders["cents"]).tolist()
    assert pq.read_table(tmp_path / "totals.parquet").to_pydict() == {"customer": list(range(50)), "cents": totals}
