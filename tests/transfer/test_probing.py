"""What lies under `fedbus doctor`. tests/cli has the command."""

from federation.config import load_config
from federation.party import as_party
from federation.protocol.core import shared_settings
from federation.runtime.probing import probe
from tests.jobs import GUEST, HOST, in_background
from tests.testbed.servers import wait_until


def test_a_probe_beside_a_job_finds_the_peer_and_leaves_nothing(job):
    config, host = load_config(job.config(GUEST)), job.connect(HOST)
    host.remote("early", "value", 0, GUEST)
    assert probe(config, 60).peers[as_party(HOST)].settings == shared_settings(config)
    guest = job.connect(GUEST)
    assert probe(config, 60).peers[as_party(HOST)].settings == shared_settings(config)
    guest.remote("late", "value", 0, HOST)
    assert guest.get("value", 0, HOST) + host.get("value", 0, GUEST) == ["early", "late"]
    for destroyed in [in_background(guest.destroy), in_background(host.destroy)]:
        destroyed.result(60)
    wait_until(lambda: not job.deployment.topics(job.session), "the topics to go", 10)
