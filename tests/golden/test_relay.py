"""What `make_relay` leaves."""

from tests.golden import each_sample
from tests.golden.make_relay import connect, serving
from tests.golden.test_transfers import assert_whole
from tests.jobs import GUEST
from tests.relay.helpers import metrics


@each_sample("relay")
def test_a_waiting_value_still_counts_against_its_quota_and_arrives(sample):
    with serving(sample) as node:
        assert metrics(node)["charged_bytes"] > 0
        with connect(node, "host") as host:
            assert_whole(host.get("at the relay", 0, GUEST)[0])
