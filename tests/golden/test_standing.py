"""What `make_standing` leaves: a peer's goodbye, a late refusal, and a value that stays for a peer that loses it."""

import pytest

from federation import LimitError
from tests.golden import each_sample
from tests.golden.make_standing import model
from tests.golden.make_transfers import connect
from tests.jobs import GUEST, HOST


@each_sample("standing")
def test_they_all_still_hold(sample):
    with connect(sample, "guest") as guest:
        assert list(guest.incoming(HOST, timeout=30)) == []
        with pytest.raises(LimitError, match="needs at least"):
            guest.flush()
        with connect(sample, "host") as host:
            assert host.latest("model", GUEST, timeout=30) == ("7", model())
