"""Leaves small values in a broker. The first goes alone."""

import shutil

from tests.golden.make_transfers import connect, write_party_files
from tests.jobs import HOST


def make(folder):
    write_party_files(folder)
    with connect(folder, "guest") as guest:
        for tag in range(20):
            guest.remote({"loss": tag}, "small", tag, HOST)
    for unneeded in folder / "state", *folder.glob("bus/*guest*"):
        shutil.rmtree(unneeded)
