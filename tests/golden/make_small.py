"""Leaves small values in a broker: `python -m tests.golden.make_small FOLDER`. The first goes alone."""

import shutil
import sys
from pathlib import Path

from tests.golden.make import connect
from tests.jobs import HOST


def make(folder):
    shutil.copytree(Path(__file__).with_name("version4"), folder, ignore=shutil.ignore_patterns("bus", "state"))
    with connect(folder, "guest") as guest:
        for tag in range(20):
            guest.remote({"loss": tag}, "small", tag, HOST)
    for unneeded in folder / "state", *folder.glob("bus/*guest*"):
        shutil.rmtree(unneeded)


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
