"""Leaves the rows that version 3 of staging adds: `python -m tests.golden.make_standing FOLDER`."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from federation import LimitError
from tests.golden.make import connect
from tests.jobs import HOST


def model():
    return list(range(3000))


def make(folder):
    shutil.copytree(Path(__file__).with_name("version4"), folder, ignore=shutil.ignore_patterns("bus", "state"))
    guest = connect(folder, "guest")
    guest.remote(model(), "model", 7, HOST, supersede=True)
    guest.remote(bytes(1 << 16), "too large", 0, HOST)
    with connect(folder, "host", staging={"limit": "32KiB"}) as host, suppress(LimitError):
        host.get("model", 7, guest.party)
        host.get("too large", 0, guest.party)
    assert list(guest.incoming(HOST)) == []
    guest.abort("it is a sample")
    for unneeded in folder / "bus", folder / "state" / "audit", *folder.glob("state/staging/*host*"):
        shutil.rmtree(unneeded)


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
