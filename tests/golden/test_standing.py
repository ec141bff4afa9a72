"""What `make_standing` leaves: a peer's goodbye, a late refusal, and a value that stays for a peer that loses it."""

import shutil
from pathlib import Path

import pytest

from federation import LimitError
from tests.golden.make import connect
from tests.golden.make_standing import model
from tests.jobs import GUEST, HOST


def test_they_all_still_hold(tmp_path):
    sample = shutil.copytree(Path(__file__).with_name("standing-version3"), tmp_path / "sample")
    with connect(sample, "guest") as guest:
        assert list(guest.incoming(HOST, timeout=30)) == []
        with pytest.raises(LimitError, match="needs at least"):
            guest.flush()
        with connect(sample, "host") as host:
            assert host.latest("model", GUEST, timeout=30) == ("7", model())
