"""Fixed seeds of `make simulate`."""

import subprocess
import sys

import pytest

from federation.staging import values
from simulation.tasks import Violation
from simulation.world import World


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_no_promise_is_broken(first):
    assert sum(World(seed).run().total() for seed in range(first, first + 10)) > 100


def test_a_late_write_leaves_a_value_alone_that_the_other_lane_has_completed():
    assert World(509).run().total()


def test_a_seed_replays_exactly():
    command = [sys.executable, "-m", "simulation", "--seed", "3", "--runs", "3", "--trace"]
    first, second = (subprocess.check_output(command, text=True).splitlines()[:-1] for _ in range(2))
    assert first == second
    assert len(first) > 100


def test_it_notices_a_product_that_trusts_its_disk(monkeypatch):
    class Anything:
        def __eq__(self, other):
            return True

    monkeypatch.setattr(values, "checksum_of", lambda *_: Anything())
    with pytest.raises(Violation, match="wrong value|cannot be unpickled"):
        any(World(seed).run() is None for seed in range(300))
