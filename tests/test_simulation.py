"""Fixed seeds of `make simulate`."""

import subprocess
import sys

import pytest

from federation.staging import values
from simulation.tasks import Violation
from simulation.world import World


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_no_promise_is_broken(first):
    assert sum(World(seed).run().total() for seed in range(first, first + 10)) > 100


def test_it_reaches_shared_slices_patches_and_lost_bases():
    seen = set()
    for seed in range(60):
        (world := World(seed)).run()
        if len(seen := seen | set(world.faults.seen)) == 4:
            break
    assert seen == {"Shared", "Patch", "Patch against a base", "NoBase"}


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
