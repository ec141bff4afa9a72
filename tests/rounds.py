"""Sends a model, and measures how much of it was uploaded."""

import pickle

import numpy as np

from federation.party import as_party
from tests.jobs import ARBITER, HOST, HOST2, HOST3, MIB, noise
from tests.wire.test_patches import trained, weights

CLIENTS = [HOST, HOST2, HOST3]
MODEL = weights(2 * MIB)
LINE = 8e6


def uploaded(fed):
    return sum(each.bytes_sent - each.bytes_shared for each in fed.stats().values())


def share_sent(sender, receivers, value, tag, name="model"):
    before = uploaded(sender)
    sender.remote(value, name, tag, [each.party for each in receivers])
    for receiver in receivers:
        assert pickle.dumps(receiver.get(name, tag, sender.party)[0]) == pickle.dumps(value)
    sender.flush()
    return (uploaded(sender) - before) / len(pickle.dumps(value))


def measure_line(sender, receivers):
    """Repeats a value until it goes as a patch, which shows that the sender has found its line slow."""
    for tag in range(20):
        if share_sent(sender, receivers, noise(6 * MIB, 1000), tag, "to measure the line") < 0.1:
            return
    raise AssertionError("the line was never found slow")


def assert_only_changes_travel(job, arbiter, clients):
    measure_line(arbiter, clients)
    share_sent(arbiter, clients, {"note": "", "weights": MODEL}, 0)
    second = trained(MODEL)
    assert share_sent(arbiter, clients, {"note": "", "weights": second}, 1) < 0.65
    third = np.concatenate([second[: -len(MODEL) // 10], trained(second[-len(MODEL) // 10 :])])
    saved = arbiter.stats()[as_party(HOST)].bytes_saved
    assert share_sent(arbiter, clients, {"note": "longer" * 99, "weights": third.tobytes()}, 2) < 0.1
    assert arbiter.stats()[as_party(HOST)].bytes_saved - saved > 0.9 * MODEL.nbytes
    assert not any(each.resends for each in arbiter.stats().values())
    arbiter.close()
    assert job.staged_bytes(ARBITER, "bases") == 0
