"""Metrics and spans. OpenTelemetry's providers can be set only once, so each test has processes of its own."""

import json
import subprocess
import sys
import urllib.request
from functools import partial
from pathlib import Path

import pytest

from tests.cli.helpers import party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.testbed.programs import conda_forge
from tests.testbed.servers import Server, free_port

pytestmark = on("local")
EXAMPLES = Path(__file__).parents[2] / "examples" / "monitoring"


def export_metrics(port):
    from opentelemetry import metrics
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import start_http_server

    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    start_http_server(port, "127.0.0.1")


def train_and_wait(fed):
    fed.remote(noise(2 * MIB), "model", 0, [HOST, HOST2])
    fed.get("update", 0, HOST)
    fed.get("update", 0, HOST2)


@pytest.fixture
def prometheus(tmp_path):
    """Runs the example's files, with our port and with alerts that fire sooner. Gives that port and its API."""
    port, own_port = free_port(), free_port()
    changes = {
        "9464": str(port),
        "5s": "1s",
        "rule_files": "global: {evaluation_interval: 1s}\nrule_files",
        "> 60": "> 2",
    }
    for file in EXAMPLES.glob("*.yaml"):
        text = file.read_text()
        for old, new in changes.items():
            text = text.replace(old, new)
        (tmp_path / file.name).write_text(text)
    program = conda_forge("prometheus", "prometheus") / "prometheus"
    server = Server(
        [program, "--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{own_port}"], tmp_path / "log"
    )

    def ask(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{own_port}/api/v1/{path}", timeout=30) as response:
            return json.load(response)["data"]

    yield port, server, ask
    server.kill()


def test_prometheus_scrapes_them_and_an_alert_fires(job, prometheus):
    (port, server, ask), job.shared["parties"] = prometheus, [GUEST, HOST, HOST2]
    host = job.connect(HOST)
    host.remote(noise(MIB), "update", 0, GUEST)
    job.spawn(train_and_wait, GUEST, prepare=partial(export_metrics, port))

    def values(name):
        return {each["metric"].get("peer"): float(each["value"][1]) for each in ask(f"query?query={name}")["result"]}

    def firing():
        return [each["labels"] for each in ask("alerts")["alerts"] if each["state"] == "firing"]

    server.wait_until(lambda: firing() and values("fedbus_backlog_bytes").get(HOST) == 0, 90)
    assert [(each["alertname"], each["peer"]) for each in firing()] == [("FedbusPeerSilent", HOST2)]
    assert values("fedbus_peer_up") == {HOST: 1, HOST2: 0}
    assert values("fedbus_backlog_bytes")[HOST2] // MIB == values("fedbus_sent_bytes_total")[HOST] // MIB == 2
    assert values("fedbus_received_bytes_total")[HOST] // MIB == values("fedbus_staging_used_bytes")[None] // MIB == 1
    assert values("fedbus_longest_wait_seconds")[None] > 0
    assert values("fedbus_waited_seconds_total").keys() == {HOST, HOST2}
    for word in (EXAMPLES / "alerts.yaml").read_text().replace("(", " ").replace("[", " ").split():
        assert not word.startswith("fedbus_") or values(word), word


def traced(fed):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    if str(fed.party) == GUEST:
        with trace.get_tracer("job").start_as_current_span("round"):
            fed.remote(noise(2 * MIB), "model", 0, HOST)
            fed.get("update", 0, HOST)
    else:
        fed.get("model", 0, GUEST)
        fed.remote("secret", "update", 0, GUEST)
    return {span.name: json.loads(span.to_json()) for span in exporter.get_finished_spans()}


def test_spans_join_the_two_traces(job):
    guest, host = (player.result() for player in [job.spawn(traced, party) for party in (GUEST, HOST)])
    round_id = guest["round"]["context"]["span_id"]
    assert guest["fedbus send"]["parent_id"] == guest["fedbus receive"]["parent_id"] == round_id
    assert host["fedbus receive"]["parent_id"] == guest["fedbus send"]["context"]["span_id"]
    assert host["fedbus receive"]["context"]["trace_id"] == guest["round"]["context"]["trace_id"]
    assert [link["context"] for link in guest["fedbus receive"]["links"]] == [host["fedbus send"]["context"]]
    assert "secret" not in json.dumps([guest, host])


def test_a_program_without_it_never_imports_it(job):
    program = f"""
import sys, federation
with federation.connect(sys.argv[1]) as fed:
    fed.remote(1, "a", 0, {GUEST!r})
    fed.get("a", 0, {GUEST!r})
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""
    subprocess.run([sys.executable, "-c", program, party_file(job, GUEST)], check=True)
