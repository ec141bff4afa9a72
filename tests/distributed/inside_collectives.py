"""Every call gives what it gives over gloo."""

import itertools
import math
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 3
DTYPES = "float32 float64 float16 bfloat16 int8 uint8 int32 int64 bool complex64"
MORE_DTYPES = "int16 uint16 uint64 float8_e4m3fn"
"""gloo cannot carry these, so it is given the same bytes."""
OPERATIONS = "SUM AVG PRODUCT MIN MAX BAND BOR BXOR"
SHAPES = {"small": (3, 4), "empty": (0, 4), "scalar": (), "large": (301, 701)}
LAYOUTS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "gappy": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
}


class Case:
    """Makes tensors of small whole numbers, so that the order of a sum does not matter."""

    def __init__(self, rank, dtype, shape, layout, operation, mode, is_reference):
        self.rank, self.shape, self.op = rank, SHAPES[shape], getattr(dist.ReduceOp, operation)
        if is_reference:
            self.shape = self.shape or (1,)  # gloo crashes on some scalars.
        self._dtype, self._numbers = getattr(torch, dtype), torch.Generator().manual_seed(rank)
        # gloo takes some tensors that are not contiguous as if they were.
        self._lay_out = LAYOUTS["plain" if is_reference else layout]
        self._is_bytes = is_reference and dtype in MORE_DTYPES.split()
        self.options = {"async_op": mode == "async"}

    def new(self, times=1):
        shape = (self.shape[0] * times, *self.shape[1:]) if self.shape else (times,) * (times != 1)
        real, imaginary = torch.randint(0, 2 if self._dtype == torch.bool else 6, (2, *shape), generator=self._numbers)
        tensor = (real + 1j * imaginary if self._dtype.is_complex else real).to(self._dtype)
        return tensor.view(torch.uint8) if self._is_bytes else self._lay_out(tensor)

    def many(self):
        return [self.new() for _ in range(SIZE)]

    def call(self, function, *arguments, **options):
        if work := function(*arguments, **options, **self.options):
            work.wait()


def all_reduce(case):
    case.call(dist.all_reduce, tensor := case.new(), case.op)
    return [tensor]


def reduce(case):
    case.call(dist.reduce, tensor := case.new(), 1, case.op)
    return [tensor] * (case.rank == 1)


def reduce_scatter(case):
    case.call(dist.reduce_scatter, output := case.new(), case.many(), case.op)
    return [output]


def reduce_scatter_tensor(case):
    case.call(dist.reduce_scatter_tensor, output := case.new(), case.new(SIZE), case.op)
    return [output]


def all_reduce_coalesced(case):
    case.call(dist.all_reduce_coalesced, tensors := [case.new(), case.new(2)], case.op)
    return tensors


def broadcast(case):
    case.call(dist.broadcast, tensor := case.new(), 2)
    return [tensor]


def all_gather(case):
    case.call(dist.all_gather, outputs := case.many(), case.new())
    return outputs


def all_gather_into_tensor(case):
    case.call(dist.all_gather_into_tensor, output := case.new(SIZE), case.new())
    return [output]


def all_gather_coalesced(case):
    outputs = [[case.new(), case.new(2)] for _ in range(SIZE)]
    case.call(dist.all_gather_coalesced, outputs, [case.new(), case.new(2)])
    return [*itertools.chain(*outputs)]


def gather(case):
    own, *outputs = [torch.view_as_real(each) if each.is_complex() else each for each in [case.new(), *case.many()]]
    case.call(dist.gather, own, outputs if case.rank == 1 else None, 1)  # gloo's has no complex numbers.
    return outputs


def scatter(case):
    case.call(dist.scatter, output := case.new(), case.many() if case.rank == 1 else None, 1)
    return [output]


def all_to_all(case):
    outputs, inputs = case.many(), case.many()
    if dist.get_backend() == "gloo":  # Not every release of it has the form with lists.
        whole = torch.stack(outputs)
        dist.all_to_all_single(whole, torch.stack(inputs))
        return list(whole)
    case.call(dist.all_to_all, outputs, inputs)
    return outputs


def all_to_all_single(case):
    case.call(dist.all_to_all_single, output := case.new(SIZE), case.new(SIZE))
    return [output]


def all_to_all_uneven(case):
    rows = case.shape[0] if case.shape else 1
    sent, expected = ([way * (case.rank - each) % SIZE * rows for each in range(SIZE)] for way in (1, -1))
    case.call(dist.all_to_all_single, output := case.new(SIZE), case.new(SIZE), expected, sent)
    return [output]


def ring(case):
    sending = dist.isend(case.new(), (case.rank + 1) % SIZE, tag=7)
    dist.recv(tensor := case.new(), (case.rank - 1) % SIZE, tag=7)
    sending.wait()
    return [tensor]


def batched_ring(case):
    sending = dist.P2POp(dist.isend, case.new(), (case.rank - 1) % SIZE)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor := case.new(), (case.rank + 1) % SIZE), sending]):
        work.wait()
    return [tensor]


REDUCING = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor, all_reduce_coalesced]
MOVING = [broadcast, all_gather, all_gather_into_tensor, all_gather_coalesced, gather, scatter]
MOVING += [all_to_all, all_to_all_single, all_to_all_uneven, ring, batched_ring]


def cases_of(call):
    """Each of dtype, shape, layout and mode is varied in turn, and each operation is tried on each dtype."""
    usual = {"dtype": "float32", "shape": "small", "layout": "plain", "operation": "SUM", "mode": "sync"}
    changes = [{"dtype": each} for each in DTYPES.split() + (MORE_DTYPES.split() if call in MOVING else [])]
    changes += [{"shape": each} for each in SHAPES] + [{"layout": each} for each in LAYOUTS] + [{"mode": "async"}]
    changes += [{"shape": "large", "layout": "transposed", "mode": "async"}]
    for dtype in DTYPES.split() if call is all_reduce else ["int32", "float32"] if call in REDUCING else []:
        changes += [{"dtype": dtype, "operation": each} for each in OPERATIONS.split() if is_defined(each, dtype)]
    return list(dict.fromkeys(tuple((usual | each).values()) for each in changes))


def is_defined(operation, dtype):
    if operation == "AVG":
        return "float" in dtype or "complex" in dtype
    return operation == "SUM" or ("complex" not in dtype and not (operation[0] == "B" and "float" in dtype))


def bits_of(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8).numpy().tobytes()


def play_all(rank):
    is_reference, outcomes = dist.get_backend() == "gloo", {}
    for call in REDUCING + MOVING:
        for case in cases_of(call):
            outputs = call(Case(rank, *case, is_reference))
            outcomes[call.__name__, *case] = [bits_of(each) for each in outputs if each.numel()]
    return outcomes


def on_both(folder, play):
    with closing(Ranks(folder, SIZE)) as ranks:
        return ranks.run(play), ranks.run(play, backend="gloo")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return on_both(tmp_path_factory.mktemp("ranks"), play_all)


@pytest.mark.parametrize("call", REDUCING + MOVING)
def test_a_call_gives_the_bits_that_gloo_gives(outcomes, call):
    for ours, theirs in zip(*outcomes, strict=True):
        keys = [(call.__name__, *case) for case in cases_of(call)]
        assert [key for key in keys if ours[key] != theirs[key]] == []
    assert all(outcomes[0][1][key] for key in keys if "empty" not in key)


def play_groups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [0, 2], [1], [1, 2])]
    if dist.get_backend() == "gloo":  # It would hang, since torch gives the members different names for this group.
        groups.append(dist.new_group([1, 2]))
    elif rank:
        groups.append(dist.new_group([1, 2], use_local_synchronization=True))
    ours = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
    tensors = [torch.full([70_000], 10.0**rank * number) for number, _ in enumerate(ours, 1)]
    # The members of different groups may take them in different orders.
    pairs = list(zip(tensors, ours, strict=True))[:: -1 if rank == 2 else 1]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in pairs]:
        work.wait()
    for tensor, group in zip(tensors, ours, strict=True):
        dist.broadcast(tensor.add_(rank), dist.get_process_group_ranks(group)[-1], group)
        dist.barrier(group)
    if rank:
        (dist.send if rank == 1 else dist.recv)(tensors[0], 3 - rank, groups[3])
        dist.destroy_process_group(groups[3])
    dist.barrier()
    return [tensor.unique().tolist() for tensor in tensors]


def play_sparse(rank):
    tensors = [
        torch.sparse_coo_tensor([[0, rank, rank]], torch.arange(6.0).view(3, 2) + rank, (4, 2)),
        torch.sparse_coo_tensor(torch.zeros(2, rank, dtype=int), torch.ones(rank, dtype=torch.float64), (3, 3)),
    ]
    for tensor in tensors:
        dist.all_reduce(tensor)
    return [(tensor.to_dense().tolist(), tensor.is_inference()) for tensor in tensors]


def play_messages(rank):
    """Rank 0 takes two values of each tag from each of the others, not knowing whose comes first."""
    sizes = {1: 1, 2: 20_000}
    if rank:
        values = [(100.0 * rank + 10 * tag + number, tag) for tag in (1, 2) for number in (1, 2)]
        for work in [dist.isend(torch.full([sizes[tag]], value), 0, tag=tag) for value, tag in values]:
            work.wait()
        return dist.barrier()
    received = {1: [], 2: []}
    for tag in [2] * 4 + [1] * 4:
        source = dist.recv(tensor := torch.empty(sizes[tag]), tag=tag)
        received[source].append(tensor[-1].item())
    dist.barrier()
    return received


def play_autograd(rank):
    """Neither a parameter nor a tensor from inference mode stands in the way."""
    weight = torch.nn.Parameter(torch.full([2], rank + 1.0))
    loss = (weight * weight).sum()
    dist.broadcast(weight, 1)
    loss.backward()
    with torch.inference_mode():
        dist.all_reduce(total := torch.ones(2))
    dist.all_reduce(images := torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last))
    whole = torch.arange(6.0) * (rank + 1)
    dist.all_gather_into_tensor(whole, whole[2 * rank :][:2])
    dist.all_gather_into_tensor(whole.add_(rank), whole[:2])
    return weight.grad.tolist(), total.tolist(), images.tolist(), images.stride(), whole.tolist()


def play_functional(rank):
    """These come by way of torch's C++ code, as do those of DTensor."""
    from torch.distributed import _functional_collectives as functional

    tensor, group = torch.arange(6.0) + rank, dist.group.WORLD
    results = [
        functional.all_reduce(tensor, "sum", group),
        functional.all_gather_tensor(tensor, 0, group),
        functional.reduce_scatter_tensor(tensor, "sum", 0, group),
        functional.all_to_all_single(tensor, None, None, group),
        functional.broadcast(tensor, 1, group),
    ]
    values = [(each + 0).tolist() for each in results]  # They must have read the tensor before it changes.
    future = dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()[0] * 2)
    return [*values, future.wait().tolist()]


@pytest.mark.parametrize("play", [play_groups, play_sparse, play_messages, play_autograd, play_functional])
def test_a_program_gives_what_it_gives_over_gloo(tmp_path, play):
    ours, theirs = on_both(tmp_path, play)
    assert ours == theirs
    assert ours[0]


def play_rounding(rank):
    noise = [torch.randn(300_000, generator=torch.Generator().manual_seed(each)) * 10**each for each in range(SIZE)]
    torch.set_flush_denormal(rank == 1)  # As on another kind of processor.
    special = torch.tensor([1e-40, math.nan * (-1) ** rank, math.inf * (-1) ** rank])
    totals = [noise[rank].clone(), noise[rank].bfloat16(), special]
    for total in totals:
        dist.all_reduce(total)
    assert torch.equal(totals[0], noise[0] + noise[1] + noise[2])
    assert torch.equal(totals[1], sum(each.bfloat16().float() for each in noise).bfloat16())
    return list(map(bits_of, totals))


def test_every_rank_gets_the_same_bits(tmp_path):
    with closing(Ranks(tmp_path, SIZE)) as ranks:
        first, *others = ranks.run(play_rounding)
    assert all(each == first for each in others)


def play_beyond_gloo(rank):
    dist.all_gather(uneven := [torch.empty(size) for size in range(SIZE)], torch.full([rank], float(rank)))
    dist.all_to_all_single(swapped := torch.arange(3.0) + 10 * rank, swapped)
    image = torch.arange(24.0).view(1, 2, 3, 4)
    dist.all_reduce(
        mixed := image.to(memory_format=torch.channels_last if rank else torch.contiguous_format, copy=True)
    )
    dist.broadcast(mirrored := torch.tensor([1 + 2j * (rank + 1)]).conj().imag, 0)
    assert torch.equal(mixed, image * SIZE)
    return [each.tolist() for each in [*uneven, swapped, mirrored]]


def test_what_gloo_refuses_or_gets_wrong(tmp_path):
    with closing(Ranks(tmp_path, SIZE)) as ranks:
        assert ranks.run(play_beyond_gloo)[2] == [[], [1], [2, 2], [2, 12, 22], [-2]]


def play_on_a_device(rank):
    """torch's lazy device is the one besides the CPU that needs no hardware."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    dist.all_reduce(total := torch.full([2], rank + 1.0).to("lazy"))
    dist.all_gather(parts := [torch.zeros(2).to("lazy") for _ in range(2)], total * rank)
    (dist.send if rank else dist.recv)(message := total + rank, 1 - rank)
    return [(each.device.type, each.cpu().tolist()) for each in (total, *parts, message)]


def test_a_tensor_on_another_device_goes_by_way_of_the_cpu(tmp_path):
    with closing(Ranks(tmp_path, 2)) as ranks:
        assert ranks.run(play_on_a_device) == [[("lazy", [each] * 2) for each in (3, 0, 3, 4)]] * 2
