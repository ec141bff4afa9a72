"""Leaves a run that is unfinished at both parties."""

import shutil

import federation
from tests.golden.make_transfers import value, write_party_files
from tests.jobs import GUEST, HOST


def join(folder, role):
    return federation.join(folder / f"{role}.yaml", broker={"url": (folder / "bus").as_uri()})


def make(folder):
    write_party_files(folder)
    guest, host = join(folder, "guest"), join(folder, "host")
    host.save(value())
    guest.remote({"a", "b", "c"}, "fetched", 0, HOST)
    host.get("fetched", 0, GUEST)
    guest.flush()
    for fed in host, guest:
        fed.abort("it is a sample")
    shutil.rmtree(folder / "bus")
