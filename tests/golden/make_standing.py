"""Leaves the rows that outlast their transfers."""

import shutil
from contextlib import suppress

from federation import LimitError
from tests.golden.make_transfers import connect, write_party_files
from tests.jobs import HOST


def model():
    return list(range(3000))


def make(folder):
    write_party_files(folder)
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
