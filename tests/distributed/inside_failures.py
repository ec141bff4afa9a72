"""Ranks that are lost, late, restarted or mistaken."""

import os
import signal
import sys
import threading
from contextlib import closing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import federation
from federation.config import load_config
from federation.runtime.status import read_status
from tests.distributed.ranks import PATIENCE, Ranks, join, processes
from tests.testbed.servers import wait_until

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def ranks(tmp_path):
    with closing(Ranks(tmp_path, 3)) as ranks:
        yield ranks


def total_of(rank, value=1.0):
    dist.all_reduce(tensor := torch.full([3], value))
    return tensor[0].item()


def backward(rank, lose):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    lose()
    loss.backward()


WAYS = {
    "all_reduce": lambda rank, lose: [lose(), total_of(rank)],
    "any source": lambda rank, lose: [lose(), dist.barrier() if rank else dist.recv(torch.empty(1))],
    "backward": backward,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_killed_rank_is_named_by_all_and_the_script_can_be_run_again(ranks, way):
    def lose(rank):
        dist.barrier()
        if rank == 2:
            dist.recv(torch.empty(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        elif rank == 0:
            dist.send(torch.empty(1), 2)

    ranks.configure(0, timeouts={"join": 120, "peer": 5})  # Rank 1 has to learn it from rank 0.
    first, second, _ = ranks.start_all(lambda rank: WAYS[way](rank, lambda: lose(rank)))
    assert "DistBackendError: rank 2 (site:c): the peer went silent" in first.error()
    assert "rank 0 (site:a): the peer aborted: rank 2 (site:c) has left or is lost" in second.error()
    ranks.configure(0)
    assert ranks.run(total_of, 2.0) == [6] * 3


def test_a_rank_that_raises_is_named_and_its_error_stays_private(ranks):
    *others, last = ranks.start_all(lambda rank: total_of(rank) if rank < 2 else {}["patient 17"])
    for error in (each.error() for each in others):
        assert "rank 2 (site:c): the peer aborted: KeyError" in error
        assert "patient" not in error
    assert last.error() == "KeyError: 'patient 17'"


def test_a_rank_that_ends_early_is_named(ranks):
    first, second, last = ranks.start_all(lambda rank: rank < 2 and total_of(rank))
    assert "rank 2 (site:c): the peer has finished this run" in (error := first.error())
    assert "FRESH" not in error
    assert "rank 2 (site:c)" in second.error()
    last.result()


def test_a_failure_is_raised_by_every_later_call(ranks):
    def play(rank):
        for call in (lambda: total_of(rank), dist.barrier, lambda: dist.send(torch.ones(1), 1 - rank)) * (rank < 2):
            with pytest.raises(dist.DistBackendError, match="rank 2") as caught:
                call()
            assert isinstance(caught.value.__cause__, federation.FederationError)

    ranks.run(play)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_is_restarted_never_enters_the_old_run(ranks, victim):
    """The others fail at once, and it waits until they are started again too."""
    stopped = processes.Event()

    def play(rank):
        total_of(rank)
        if rank == victim:
            stopped.set()
            threading.Event().wait()
        total_of(rank)

    old = ranks.start_all(play)
    assert stopped.wait(PATIENCE)
    old.pop(victim).kill()
    new = [ranks.start(victim, total_of, 5.0)]
    assert all(f"rank {victim} (site:{'abc'[victim]})" in each.error() for each in old)
    new += [ranks.start(rank, total_of, 5.0) for rank in {0, 1, 2} - {victim}]
    assert [each.result() for each in new] == [15] * 3


def test_a_rank_may_be_restarted_while_the_others_are_awaited(ranks):
    leader, early = ranks.start(0, total_of), ranks.start(1, total_of)
    wait_until(lambda: read_status(load_config(ranks.file(0))).unfetched, "its greeting")
    early.kill()
    later = ranks.start(1, total_of)
    wait_until(lambda: b"begun again" in next(ranks.folder.glob("state-0/audit/*.tfrecord")).read_bytes(), "another")
    assert [each.result() for each in (ranks.start(2, total_of), leader, later)] == [3] * 3


def test_a_rank_that_never_comes_is_named(ranks):
    def play(rank):
        dist.init_process_group("fedbus", init_method="fedbus://", timeout=timedelta(seconds=120 if rank else 6))

    second, first = ranks.start(1, play, backend=None), ranks.start(0, play, backend=None)
    assert "DistBackendError: rank 2 (site:c): the peer never joined" in first.error()
    assert "site:c has not joined" in second.error()


def test_groups_can_follow_each_other_and_leave_nothing(ranks):
    def play(rank):
        totals = []
        for value in 1.0, 2.0:
            join()
            totals.append(total_of(rank, value))
            dist.destroy_process_group()
        return totals

    assert ranks.run(play, backend=None) == [[3, 6]] * 3
    assert [read_status(load_config(ranks.file(rank))).has_state for rank in range(3)] == [False] * 3


def test_a_script_need_not_destroy_its_group(ranks):
    def play(rank):
        join()
        dist.broadcast(tensor := torch.full([2_000_000], float(rank)), 1)
        if rank == 2:
            dist.irecv(torch.empty(1), 0)  # Nothing ever comes.
        return tensor.mean().item()

    assert ranks.run(play, backend=None) == [1] * 3


def test_a_forked_rank_that_exits_with_a_call_under_way_keeps_nobody_waiting(ranks):
    def play(rank):
        join()
        dist.all_reduce(torch.ones(1), async_op=True) if rank else dist.recv(torch.empty(1), 1)

    first, *_ = ranks.start_all(play, backend=None)
    assert "rank 1 (site:b): the peer aborted: SystemExit" in first.error()


def test_another_jobs_checkpoint_is_not_given_up(ranks):
    def save(rank):
        federation.join().save("precious")
        sys.exit(1)

    ranks.start(0, save, backend=None).error()
    assert "join() has left run" in ranks.start(0, total_of).error()
    assert ranks.start(0, lambda rank: federation.join().state, backend=None).result() == "precious"


MISTAKES = {
    "call": (
        lambda rank: dist.broadcast(torch.ones(2), 0) if rank == 2 else total_of(rank),
        "called 'broadcast from 0",
    ),
    "root": (lambda rank: dist.broadcast(torch.ones(2), (rank + 1) % 3), "called 'broadcast from 2"),
    "size": (lambda rank: dist.all_reduce(torch.ones(10 ** (1 + 5 * (rank == 1)))), "SUM of 1,000,000"),
    "dtype": (lambda rank: dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32)), "torch.int32"),
    "part": (lambda rank: dist.all_gather([torch.ones(rank + 1)] * 3, torch.ones(rank + 1)), "elements in 'all_gather"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_ranks_that_disagree_are_all_told_how(ranks, mistake):
    call, expected = MISTAKES[mistake]
    for each in ranks.start_all(lambda rank: [call(rank), dist.barrier()]):
        assert expected in each.error()


def test_a_rank_that_makes_no_call_is_named_at_the_timeout(ranks):
    def play(rank):
        group = dist.new_group(timeout=timedelta(seconds=120 if rank else 0.5))
        dist.barrier(group if rank != 1 else None)

    first, _, last = ranks.start_all(play)
    assert "timed out" in first.error()
    assert "did not make its call in time" in last.error()


def test_bad_and_unsupported_calls_raise_by_name_and_do_no_harm(ranks):
    def play(rank):
        one, quantized = torch.ones(3), torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.qint8)
        for call, text in [
            (lambda: dist.all_reduce(one, dist.ReduceOp.BAND), "no ReduceOp.BAND for torch.float32"),
            (lambda: dist.all_reduce(one.int(), dist.ReduceOp.AVG), "no ReduceOp.AVG for torch.int32"),
            (lambda: dist.all_reduce(one, dist._make_nccl_premul_sum(2.0)), "no ReduceOp.PREMUL_SUM"),
            (lambda: dist.all_reduce(one.to_sparse(), dist.ReduceOp.MAX), "no all_reduce of sparse_coo"),
            (lambda: dist.broadcast(quantized, 0), "no broadcast of quantized"),
            (lambda: dist.send(one.to("meta"), (rank + 1) % 3), "no send of meta"),
            (lambda: dist.group.WORLD.split_group([0]), "no split_group"),
            (dist.monitored_barrier, "monitored_barrier"),
            (lambda: dist.new_group(backend="gloo"), "no key-value store"),
            (lambda: dist.broadcast(one, 3), "no rank 3"),
            (lambda: dist.irecv(one, rank), "another rank"),
            (lambda: dist.all_gather([one] * 2, one), "a list of 3 tensors"),
            (lambda: dist.all_gather_into_tensor(one, one), "3 times 3 elements"),
            (lambda: dist.all_gather_into_tensor(torch.ones(9).double(), one), "dtype"),
            (lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)), "cannot split 4 rows"),
        ]:
            with pytest.raises((NotImplementedError, ValueError, RuntimeError), match=text):
                call()
        return total_of(rank)

    assert ranks.run(play) == [3] * 3


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"init_method": "fedbus://", "rank": 0}, "rank 0 of 3, but the party file makes site:b rank 1 of 3"),
        ({"init_method": "fedbus://", "world_size": 4}, "rank 1 of 4, but"),
        ({"init_method": "fedbus://other.yaml"}, "FEDBUS_CONFIG names the party file"),
        ({"store": dist.HashStore(), "rank": 0, "world_size": 1}, "rank 0 of 1, but"),
    ],
)
def test_a_script_cannot_contradict_the_party_file(ranks, options, text):
    assert text in ranks.start(1, lambda rank: dist.init_process_group("fedbus", **options), backend=None).error()


def test_an_asynchronous_call_goes_on_while_the_script_computes(ranks):
    has_returned, has_ended = processes.Event(), processes.Event()

    def play(rank):
        tensor = torch.ones(500_000)
        if rank:
            assert has_returned.wait(PATIENCE)
            dist.all_reduce(tensor)
            return has_ended.set()
        work = dist.all_reduce(tensor, async_op=True)
        with pytest.raises(RuntimeError, match="still under way"):
            work.wait(timedelta(milliseconds=1))
        assert not work.is_completed()
        has_returned.set()
        while not (has_ended.is_set() and work.is_completed()):
            torch.ones(100, 100).square().sum()
        return tensor.unique().tolist()

    assert ranks.run(play)[0] == [3]


def test_ctrl_c_ends_the_wait_and_tells_the_others(ranks):
    def play(rank):
        if rank:
            return dist.recv(torch.empty(1), 0)
        work = dist.irecv(torch.empty(1), 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        work.wait()

    first, *others = ranks.start_all(play)
    assert first.error() == "KeyboardInterrupt: "
    assert all("rank 0 (site:a): the peer aborted: KeyboardInterrupt" in each.error() for each in others)
