import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from federation.audit import read_records
from tests.cli.helpers import fedbus
from tests.testbed.fate import fate_python, fedbus_environment

EXAMPLES = Path(__file__).parent.parent / "examples"


def sums_of(folder, party):
    """The records of sums in that party's audit log."""
    (log,) = folder.glob(f"state/audit/*-{party.replace(':', '-')}-*.tfrecord")
    return [record for record in map(json.loads, read_records(log)) if record["kind"] == "sum"]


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
    assert {each["masked"] for each in sums_of(tmp_path, "client:1")} == {True}

    example = runpy.run_path(script)
    expected = np.zeros_like(example["TRUE_WEIGHTS"])
    for clients in rounds.values():
        expected = sum(client * example["train_locally"](client, expected)[0] for client in clients) / sum(clients)
    error = np.abs(expected - example["TRUE_WEIGHTS"]).max()
    assert abs(float(resumed.stdout.rpartition("largest error")[2]) - error) < 1e-8
    assert error < 0.05


@pytest.mark.timeout(1800)  # The first run installs the environment, and downloads the model.
def test_fine_tuning_learns_as_much_with_masks_as_without(tmp_path):
    clinics = ["clinic:1", "clinic:2", "clinic:3"]
    fedbus("init", tmp_path, "--parties", ",".join(["arbiter:0", *clinics]), check=True)
    command = [fate_python(), "-m", "federation.cli", "run", tmp_path, "--", fate_python(), EXAMPLES / "fine_tuning.py"]
    environment = fedbus_environment() | {"OMP_NUM_THREADS": "1"}  # The four parties share the cores.
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    masked, plain = (
        np.array(re.findall(rf"{job}, .*: held-out accuracy (\S+)%, loss (\S+)", run.stdout), float)
        for job in ("masked", "plain")
    )
    (accuracy_before, loss_before), _, (accuracy, loss) = masked
    assert accuracy > accuracy_before + 15 > 50  # Guessing gets 25%.
    assert loss < loss_before - 0.1
    assert masked == pytest.approx(plain, abs=1e-3)
    assert 0 < float(run.stdout.rpartition("differ by at most")[2]) < 1e-5
    for party in "arbiter:0", *clinics:
        recorded = [(each["masked"], each["parties"]) for each in sums_of(tmp_path, party)]
        assert recorded == [(True, clinics)] * 2 + [(False, clinics)] * 2


def test_parquet_tables_are_exchanged(tmp_path):
    fedbus("init", tmp_path, "--parties", "guest:9999,host:10000", check=True)
    run = fedbus("run", tmp_path, "--", sys.executable, EXAMPLES / "parquet_exchange.py", tmp_path)
    assert "host:10000 | received 100,000 orders in 8 partitions" in run.stdout, run.stderr
    orders = pq.read_table(tmp_path / "orders.parquet")
    totals = np.bincount(orders["customer"], orders["cents"]).tolist()
    assert pq.read_table(tmp_path / "totals.parquet").to_pydict() == {"customer": list(range(50)), "cents": totals}
