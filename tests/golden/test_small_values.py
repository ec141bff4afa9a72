"""Small values in version 2 of the wire, as `make_small` leaves them in the broker."""

from tests.golden import each_sample
from tests.golden.make_transfers import connect
from tests.jobs import GUEST


@each_sample("small")
def test_small_values_that_wait_in_the_broker_open_without_their_sender(sample):
    with connect(sample, "host") as host:
        assert [host.get("small", tag, GUEST)[0] for tag in range(20)] == [{"loss": tag} for tag in range(20)]
