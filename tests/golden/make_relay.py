"""Leaves a relay's state: a value that waits for its receiver, the quotas' ledger and the session's lease."""

import os
import shutil
import signal
from contextlib import contextmanager

import federation
from tests.golden.make_transfers import value, write_party_files
from tests.jobs import HOST
from tests.testbed.relay import RelayNode
from tests.testbed.servers import wait_until


@contextmanager
def serving(folder):
    members = (folder / "federation.yaml").read_text()
    node = RelayNode(folder, "--keep-for", "36500d", tls=False)
    node.file.write_text(members)
    node.start()
    try:
        yield node
    finally:
        node.kill()


def connect(node, role):
    return federation.connect(node.folder / f"{role}.yaml", broker={"url": node.url})


def make(folder):
    write_party_files(folder)
    with serving(folder) as node:
        with connect(node, "guest") as guest:
            guest.remote(value(), "at the relay", 0, HOST)
        os.kill(node.pid, signal.SIGTERM)
        ledger = folder / "state/relay/ledger-1.json"
        wait_until(lambda: ledger.exists() and 'guest:9999":[[' in ledger.read_text(), "the ledger")
    for unneeded in "state/staging", "state/audit":
        shutil.rmtree(folder / unneeded)
    for unneeded in "output.log", "state/relay/metrics.token":
        (folder / unneeded).unlink()
