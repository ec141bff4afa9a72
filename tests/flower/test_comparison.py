"""The same apps on Flower's own runtime and on fedbus."""

import json

import numpy as np
import pytest

from tests.deployments import on
from tests.flower.sites import EXAMPLE, PROBING
from tests.jobs import in_background
from tests.testbed.flower import flower_runtime


@on("local")
@pytest.mark.timeout(600)
def test_the_grid_and_the_weights_equal_those_of_flowers_own_runtime(sites, monkeypatch):
    """It is one test, since that runtime is slow to start. It mostly polls, so the runs overlap."""
    monkeypatch.setenv("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", "0.25")
    ours, theirs, settings = sites.folder, sites.folder / "flower", "rounds=2 learning-rate=0.25"
    with flower_runtime(2, theirs) as run:
        runs = [in_background(run, PROBING, f'folder="{theirs}"')]
        runs += [in_background(run, EXAMPLE, f'{settings} out="{theirs}/weights"')]
        for app, options in (PROBING, []), (EXAMPLE, ["--run-config", f'{settings} out="{ours}/weights"']):
            sites.start_all(*options, "--wait", "200", app=app)
            sites.finish()
        logs = [each.result() for each in runs]
    assert (theirs / "findings").exists(), logs
    found, expected = (json.loads((folder / "findings").read_text()) for folder in (ours, theirs))
    assert expected["order"] == ["held", "large", "small"]
    # A SuperLink names a message by its hash, and so runs it once. We name each push, as InMemoryGrid does.
    assert expected.pop("pushed twice") == ["raise refuse"]
    assert found.pop("pushed twice") == ["raise refuse", "raise refuse refuse"]
    assert found == expected
    assert np.load(ours / "weights.npy").any()
    np.testing.assert_array_equal(np.load(ours / "weights.npy"), np.load(theirs / "weights.npy"), strict=True)
