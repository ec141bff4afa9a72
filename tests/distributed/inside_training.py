"""torch's own training code runs unchanged, and learns what it learns over gloo."""

import runpy
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def network(rank, sparse=False):
    torch.manual_seed(rank)  # They differ until rank 0's are broadcast.
    return nn.Sequential(
        nn.Embedding(50, 300, sparse=sparse), nn.Linear(300, 500), nn.BatchNorm1d(500), nn.Linear(500, 2)
    )


def train(model, optimizer=None, steps=4):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.001)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(50, [8])).square().mean().backward()
        optimizer.step()
    return before


def change_of(model, before):
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before


def data_parallel(rank):
    model = DistributedDataParallel(network(rank), bucket_cap_mb=0.1, find_unused_parameters=True)
    return change_of(model, train(model))


def sparse_gradients(rank):
    model = DistributedDataParallel(network(rank, sparse=True))
    return change_of(model, train(model))


def uneven_inputs(rank):
    with Join([model := DistributedDataParallel(network(rank), gradient_as_bucket_view=True)]):
        before = train(model, steps=1 + rank)
    return change_of(model, before)


def half_precision(rank):
    model = DistributedDataParallel(network(rank))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return change_of(model, train(model))


def low_rank(rank):
    """Its hook waits for one collective within the callback of another."""
    model = DistributedDataParallel(network(rank))
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return change_of(model, train(model))


def post_local(rank):
    model, (subgroup, _) = DistributedDataParallel(network(rank)), dist.new_subgroups(2)
    model.register_comm_hook(
        post_localSGD_hook.PostLocalSGDState(None, subgroup, 2), post_localSGD_hook.post_localSGD_hook
    )
    optimizer = PostLocalSGDOptimizer(
        torch.optim.SGD(model.parameters(), 0.001), PeriodicModelAverager(2, warmup_steps=2)
    )
    return change_of(model, train(model, optimizer, steps=5))


def sharded_optimizer(rank):
    model = DistributedDataParallel(network(rank))
    return change_of(model, train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.001)))


def accelerated(rank):
    model = Accelerator(cpu=True).prepare(network(rank))
    return change_of(model, train(model))


def diloco(rank):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/diloco.py"))
    return nn.utils.parameters_to_vector(example["train"](rounds=2, inner_steps=3).parameters()).detach()


PLAYS = (
    data_parallel,
    sparse_gradients,
    uneven_inputs,
    half_precision,
    low_rank,
    post_local,
    sharded_optimizer,
    diloco,
    accelerated,
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    def play_all(rank):
        return {play: play(rank) for play in PLAYS}

    with closing(Ranks(tmp_path_factory.mktemp("ranks"), 4)) as ranks:
        return ranks.run(play_all), ranks.run(play_all, backend="gloo")


@pytest.mark.parametrize("play", PLAYS)
def test_the_weights_are_those_of_gloo_and_the_same_at_each_rank(outcomes, play):
    (ours, *others), (theirs, *_) = ([each[play] for each in ranks] for ranks in outcomes)
    assert (ours - theirs).norm() < theirs.norm() * (1e-2 if play is half_precision else 1e-3)
    assert all(torch.equal(each, ours) for each in others)
