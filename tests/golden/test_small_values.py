"""Small values in version 2 of the wire, as `make_small` leaves them in the broker."""

import shutil
from pathlib import Path

from tests.golden.make import connect
from tests.jobs import GUEST


def test_small_values_that_wait_in_the_broker_open_without_their_sender(tmp_path):
    with connect(shutil.copytree(Path(__file__).with_name("small-version2"), tmp_path / "sample"), "host") as host:
        assert [host.get("small", tag, GUEST)[0] for tag in range(20)] == [{"loss": tag} for tag in range(20)]
