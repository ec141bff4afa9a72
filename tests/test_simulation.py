"""Fixed seeds of `make simulate`."""

import re
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest

from tests.simulation.plants import PLANTS, PLANTS_IN_RUNS, PLANTS_IN_SUMS
from tests.simulation.runs.world import WorldOfRuns, WorldOfSums
from tests.simulation.tasks import Violation
from tests.simulation.world import World

pytestmark = pytest.mark.xdist_group("simulation")  # So that one worker's cache serves them all.

HANG = "the job did not end"
FINDINGS = {
    "trusts its disk": (33, "wrong value|wrong edition"),
    "acknowledges unsynced values": (0, "had not synced"),
    "trusts rows after a power cut": (144, f"from a sound disk|{HANG}"),
    "takes a torn journal for damage": (108, "cannot open the state"),
    "never asks what it has lost": (31, HANG),
    "keeps no newest value": (91, "not sent the newest edition again"),
    "tells a returning member nothing": (133, HANG),
    "sends a returning member nothing": (55, HANG),
    "supersedes before egress": (254, HANG),
    "forgets a goodbye": (38, "does not know that its clients have closed"),
    "fails a gather that has enough": (103, "had enough answers"),
    "floods the broker": (4, "past its window"),
    "keeps fetched values on a full disk": (283, "keeps fetched values"),
    "keeps a killed sender's room": (108, "long gone"),
    "keeps what its sender has lost": (70, HANG),
    "expires a straggler's value": (99, "let a value expire"),
    "leaves files after a failure": (92, HANG),
    "hides its new key": (7, "followed the runbook"),
    "logs each reload": (0, "logged its keys again"),
    "takes values of other runs": (15, "in another run"),
    "syncs no checkpoint": (0, "checkpoint in state_dir is damaged"),
    "removes the last checkpoint first": (10, "checkpoint .* was deleted"),
    "trims values before a save": (10, "no longer staged"),
    "releases nothing at a save": (3, "still keeps"),
    "forgets which run it has finished": (28, "which it had finished"),
    "leaves a finished run's files": (0, "and left"),
    "stores no masked total": (3, "no longer kept"),
    "sums in steps that are too coarse": (105, "the mean of .* is wrong"),
}
"""For each plant, a seed that finds it quickly, and what the simulation then says."""


@cache
def sound_run(kind, seed):
    """A seed always takes the same course, so it is played only once."""
    faults = (world := kind(seed)).run()
    return SimpleNamespace(faults=faults, reached=set(world.checks.seen if kind is World else world.checks.moments))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_no_promise_is_broken(first):
    assert sum(sound_run(World, seed).faults.total() for seed in range(first, first + 10)) > 100


def test_runs_keep_their_promises_with_kills_around_join_save_and_close():
    unseen = {f"{when} {call}" for when in ("before", "inside", "after") for call in ("join", "save", "close")}
    for seed in range(100):
        if not (unseen := unseen - sound_run(WorldOfRuns, seed).reached) and seed >= 29:
            break
    assert not unseen


def test_sums_are_right_with_kills_inside_them():
    unseen = {"inside contribute", "inside aggregate", "while it masks"}
    for seed in range(27, 100):
        if not (unseen := unseen - sound_run(WorldOfSums, seed).reached) and seed >= 32:
            break
    assert not unseen


def test_it_reaches_shared_slices_patches_and_lost_bases():
    seen = set()
    for seed in range(60):
        if len(seen := seen | sound_run(World, seed).reached) == 4:
            break
    assert seen == {"Shared", "Patch", "Patch against a base", "NoBase"}


def test_a_seed_replays_exactly():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "3", "--runs", "2", "--trace"]
    first, second = (subprocess.check_output(command, text=True).splitlines()[:-1] for _ in range(2))
    assert first == second
    assert len(first) > 100


@pytest.mark.parametrize("plant", PLANTS | PLANTS_IN_RUNS | PLANTS_IN_SUMS)
def test_it_finds_a_planted_fault(plant):
    """A change to the product changes each seed's course, and the search then takes longer."""
    first, complaint = FINDINGS[plant]
    kind = World if plant in PLANTS else WorldOfRuns if plant in PLANTS_IN_RUNS else WorldOfSums
    with (PLANTS | PLANTS_IN_RUNS | PLANTS_IN_SUMS)[plant]():
        for seed in range(first, first + 500):
            try:
                kind(seed).run()
            except Violation as violation:
                if re.search(complaint, str(violation)):
                    break
        else:
            pytest.fail("no seed found it")
    sound_run(kind, seed)  # So it was the plant that failed.
