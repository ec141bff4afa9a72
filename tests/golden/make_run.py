"""Leaves a run that is unfinished at both parties: `python -m tests.golden.make_run FOLDER`."""

import shutil
import sys
from pathlib import Path

import federation
from tests.golden.make import value
from tests.jobs import GUEST, HOST


def join(folder, role):
    return federation.join(folder / f"{role}.yaml", broker={"url": (folder / "bus").as_uri()})


def make(folder):
    shutil.copytree(Path(__file__).with_name("version4"), folder, ignore=shutil.ignore_patterns("bus", "state"))
    guest, host = join(folder, "guest"), join(folder, "host")
    host.save(value())
    guest.remote({"a", "b", "c"}, "fetched", 0, HOST)
    host.get("fetched", 0, GUEST)
    guest.flush()
    for fed in host, guest:
        fed.abort("it is a sample")
    shutil.rmtree(folder / "bus")
    for name in "lock", "held", "status.json":
        for file in folder.rglob(name):
            file.unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
