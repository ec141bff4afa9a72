"""torch's object collectives obey the allow-list and `egress`."""

import json
import os
from contextlib import closing

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.distributed import broadcast_object_list  # As a script may have, before it imports the backend.
from torch.distributed.optim import ZeroRedundancyOptimizer

import federation
from federation.audit import read_records
from tests.distributed.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore")


class Note:
    def __init__(self, text):
        self.text = text


class Trap:
    """Makes a folder wherever another process unpickles it."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return spring, (str(self._path), os.getpid())


def spring(path, sender):
    if os.getpid() != sender:
        os.mkdir(path)


@pytest.fixture
def ranks(tmp_path):
    with closing(Ranks(tmp_path, 3)) as ranks:
        yield ranks


def all_gather(rank, value):
    dist.all_gather_object(values := [None] * 3, value)
    return values


def gather(rank, value):
    dist.gather_object(value, values := [None] * 3 if rank == 0 else None, 0)
    return values


def broadcast(rank, value):
    broadcast_object_list(values := [value, "second"], 1)
    return values


def scatter(rank, value):
    dist.scatter_object_list(values := [None], [value, "own", "third"] if rank == 1 else None, 1)
    return values


def send(rank, value):
    values = [value, "second"] if rank == 1 else [None, None]
    if rank < 2:
        dist.send_object_list(values, 0) if rank else dist.recv_object_list(values, 1)
    return values


def consolidate(rank, value):
    parameters = [torch.nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1)
    optimizer.optim.state[parameters[rank]]["note"] = value
    optimizer.consolidate_state_dict(0)
    return optimizer.state_dict()["state"] if rank == 0 else None


CALLS = [all_gather, gather, broadcast, scatter, send, consolidate]


def test_objects_arrive_as_over_gloo(ranks):
    def play(rank):
        value = {"rank": rank, "weights": torch.full([3], rank), "rows": list(range(20_000 * rank))}
        assert all_gather(rank, {"loss": torch.ones(1, requires_grad=True) * rank})[2]["loss"].item() == 2
        assert all_gather(rank, value)[rank]["weights"].data_ptr() != value["weights"].data_ptr()
        return repr([call(rank, value) for call in CALLS])

    assert ranks.run(play) == ranks.run(play, backend="gloo")


def test_no_call_unpickles_what_is_not_allowed(ranks):
    def play(rank):
        refusals = []
        for call in CALLS:  # The ranks stay in step, but for the last, which is several calls.
            try:
                call(rank, Trap(ranks.folder / "sprung") if rank == 1 else None)
            except federation.UnsafePayloadError as error:
                refusals.append((call, str(error.peer), "spring" in str(error)))
            except dist.DistBackendError:
                assert (call, rank > 0) == (consolidate, True)
        return refusals

    assert ranks.run(play)[0] == [(call, "site:b", True) for call in CALLS]
    assert not (ranks.folder / "sprung").exists()


def test_the_party_file_allows_a_class_and_trusts_one_rank(ranks):
    ranks.configure(0, serialization={"allow": [f"{__name__}.Note"], "trust_code_from": ["site:b"]})

    def play(rank):
        notes = gather(rank, Note(f"from {rank}"))
        try:
            gather(rank, Trap(ranks.folder / f"sprung-{rank}"))
        except federation.UnsafePayloadError as error:
            return [note.text for note in notes], str(error.peer)

    assert ranks.run(play)[0] == (["from 0", "from 1", "from 2"], "site:c")
    assert [path.name for path in ranks.folder.glob("sprung-*")] == ["sprung-1"]


def test_egress_sees_what_an_object_holds(ranks):
    ranks.configure(1, egress=[{"to": ["site"], "names": ["torch.*"], "columns": ["age"]}])

    def play(rank):
        allowed = gather(rank, pd.DataFrame({"age": [rank]}))
        with pytest.raises(dist.DistBackendError) as caught:  # noqa: PT012
            gather(rank, pd.DataFrame({"diagnosis": [rank]}))
            dist.barrier()
        return allowed and pd.concat(allowed)["age"].tolist(), str(caught.value)

    (ages, told), (_, raised), _ = ranks.run(play)
    assert ages == [0, 1, 2]
    assert "egress forbids" in raised
    assert "PolicyError" in told
    assert "diagnosis" not in told


def test_an_object_goes_only_to_its_receiver(ranks):
    ranks.run(scatter, "first")
    for rank in 0, 2:
        (log,) = ranks.folder.glob(f"state-{rank}/audit/*.tfrecord")
        received = [each["transfer"] for each in map(json.loads, read_records(log)) if each["kind"] == "receive"]
        assert [each["sender"] for each in received if each["name"] == "torch.object"] == ["site:b"]
