import os
import subprocess
import sys
from pathlib import Path

from tests.cli.helpers import assert_demo_agrees, fedbus
from tests.deployments import BROKERS, on
from tests.testbed.servers import free_port


@on("local", *BROKERS)
def test_federated_training_agrees_with_pooled_training(deployment):
    run = fedbus("demo", "--broker", deployment.url)
    assert run.returncode == 0, run.stderr
    assert_demo_agrees(run.stdout)
    assert "The vertical regression is not a private protocol" in run.stdout


def test_no_broker_is_an_error_without_a_traceback_or_password():
    run = fedbus("demo", "--broker", f"amqp://fed:s3cret@127.0.0.1:{free_port()}")
    assert run.returncode == 1
    assert "cannot use the broker at amqp://127.0.0.1" in run.stderr
    assert "s3cret" not in run.stderr
    assert "Traceback" not in run.stderr


def test_the_built_package_runs_the_demo(tmp_path):
    project = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path, project], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert_demo_agrees(subprocess.check_output(["bin/fedbus", "demo"], cwd=tmp_path, env=environment, text=True))
