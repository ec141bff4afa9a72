"""Skipped without torch; `test_oldest_libraries` runs these where there is one."""

import pickle
from itertools import permutations

import numpy as np
import pytest

from federation import CorruptDataError, FederationError, UnsafePayloadError, needs
from federation.errors import EncodingError
from tests.codec.helpers import Call, encoded, likeness, round_trip

torch = pytest.importorskip("torch")

from federation.codec.libraries.torch import build_sparse_tensor, build_tensor  # noqa: E402
from federation.codec.libraries.torch_dense import DTYPES, is_quantized  # noqa: E402
from federation.codec.libraries.torch_nested import build_jagged, build_nested  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Sparse [BC]S", "ignore:The PyTorch API of nested", "ignore:ComplexHalf")

GRID = torch.arange(6.0).reshape(2, 3)
PLAIN_DTYPES = [dtype for dtype in DTYPES.values() if not is_quantized(dtype)]


@pytest.mark.parametrize(
    "tensor",
    [
        *(GRID.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.bool, torch.int8, torch.complex128)),
        *(GRID.T, GRID.bfloat16()[:, ::2], GRID[0].expand(2, 3), GRID[1, 1], GRID[:0], (GRID * 1j).conj()),
        *((GRID * 1j).conj().imag.T, GRID.clone().requires_grad_()),
        torch.nn.Parameter(GRID.bfloat16()),
        torch.nn.Parameter(GRID, requires_grad=False),
    ],
)
def test_tensors_arrive_equal_and_writable(tensor):
    received = round_trip(tensor)
    torch.testing.assert_close(received, tensor, rtol=0, atol=0)
    assert (type(received), received.requires_grad, received.is_leaf) == (type(tensor), tensor.requires_grad, True)
    assert not received.detach().zero_().any()


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_every_dtype_arrives_bit_for_bit(dtype):
    bits = torch.arange(12 * dtype.itemsize).remainder(2 if dtype == torch.bool else 251).byte().reshape(3, -1)
    whole, transposed, rows = round_trip([(tensor := bits.view(dtype)), tensor.T, tensor[::2]])
    assert whole.dtype == transposed.dtype == rows.dtype == dtype
    assert whole.view(torch.uint8).equal(bits)
    assert transposed.T.view(torch.uint8).equal(bits)
    assert rows.view(torch.uint8).equal(bits[::2])


def test_a_dtype_of_a_later_torch_is_named():
    with pytest.raises(UnsafePayloadError, match="torch.float3_e1m1, which cannot be imported here"):
        round_trip(Call(build_tensor, "float3_e1m1", np.uint8([2]), False))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (4, 3, 1, 1), (2, 1, 3, 3), (1, 1, 1, 1), (2, 3, 2, 1, 2)])
def test_a_tensor_keeps_its_strides(shape):
    plain = torch.randn(shape)
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    tensors = [
        torch.empty(shape, memory_format=form).copy_(plain),
        *map(plain.permute, permutations(range(len(shape)))),
    ]
    tensors.append(torch.nn.Parameter(tensors[0]))
    for received, tensor in zip(round_trip(tensors), tensors, strict=True):
        assert (received.stride(), received._base) == (tensor.stride(), None)
        assert received.equal(tensor)
    assert likeness(tensors[0]) == likeness(plain)


def test_a_slice_keeps_its_memory_format():
    tensor = torch.randn(4, 6, 3, 3).to(memory_format=torch.channels_last)[::2, 1:4]
    received = round_trip(tensor)
    assert received.is_contiguous(memory_format=torch.channels_last)
    assert received.equal(tensor)


BLOCKS = torch.arange(32.0).reshape(2, 4, 4).remainder(5) + 1


@pytest.mark.parametrize(
    "tensor",
    [
        *(GRID.to_sparse(), GRID.to_sparse(1), GRID.to_sparse_csr(), GRID.bfloat16().to_sparse_csc()),
        *(BLOCKS[0].to_sparse_bsr((2, 2)), BLOCKS.to_sparse_bsc((2, 1)), BLOCKS.to_sparse_csr(dense_dim=1)),
        *(torch.zeros(2, 2).to_sparse_csc(), GRID.to_sparse_csc().requires_grad_()),
        *(GRID.to_mkldnn(), GRID.bfloat16().to_mkldnn(), GRID.to_mkldnn().requires_grad_()),
    ],
    ids=lambda tensor: str(tensor.layout),
)
def test_other_layouts(tensor):
    received = round_trip(tensor)
    assert (received.layout, received.requires_grad) == (tensor.layout, tensor.requires_grad)
    torch.testing.assert_close(received.to_dense(), tensor.to_dense(), rtol=0, atol=0)
    assert likeness(received) == likeness(tensor)


def test_unsorted_indices_arrive_sorted():
    sparse = torch.arange(900.0).remainder(7).sub(4).relu().reshape(30, 30).to_sparse_csr()
    starts, places, blocks = [[0, 2, 3]] * 2, [[1, 0, 0], [0, 1, 1]], torch.randn(2, 3, 2, 2)
    for tensor in sparse @ sparse, torch.sparse_bsc_tensor(starts, places, blocks, check_invariants=False):
        assert round_trip(tensor).to_dense().equal(tensor.to_dense())


@pytest.mark.parametrize("places", [[1, 1], [0, 2]])
def test_bad_indices_fail_at_the_sender(places):
    with pytest.raises(EncodingError, match="bad indices"):
        encoded(torch.sparse_csr_tensor([0, 2], places, [1.0, 2.0], (1, 2), check_invariants=False))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    tensor = torch.nested.nested_tensor([GRID, GRID[:0], GRID[1:]], layout=layout, requires_grad=True)
    value = [tensor, tensor.detach().transpose(1, 2), 2 * tensor.detach()]
    received = round_trip(value)
    for ours, theirs in zip(received, value, strict=True):
        assert (ours.layout, ours.requires_grad, ours.is_leaf) == (layout, theirs.requires_grad, True)
        torch.testing.assert_close(ours.unbind(), theirs.unbind(), rtol=0, atol=0)
    assert (received[0] + received[2]).unbind()[0].equal(3 * GRID)
    assert likeness(received) == likeness(value)


def test_a_jagged_tensor_is_padded_to_its_longest_row():
    tensor = torch.nested.nested_tensor([torch.ones(rows, 2) for rows in (2, 1, 3)], layout=torch.jagged)
    assert round_trip(tensor).to_padded_tensor(0.0).shape == (3, 3, 2)
    assert round_trip(Call(build_jagged, GRID[:0], torch.tensor([0]), 1, False)).size(0) == 0


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_the_default_device_does_not_matter():
    value = [GRID.T, GRID.to_sparse(), GRID.to_sparse_csr(), torch.quantize_per_tensor(GRID, 1.0, 0, torch.qint8)]
    value += [torch.quantize_per_channel(GRID, torch.ones(2), torch.zeros(2), 0, torch.quint4x2)]
    value += [torch.nested.nested_tensor([GRID], layout=layout) for layout in (torch.strided, torch.jagged)]
    with torch.device("meta"):
        received = round_trip(value)
    assert likeness(received) == likeness(value)


def test_what_lies_between_jagged_rows_stays_behind():
    def sent(secret):
        values, offsets = with_secret(secret)[:, 0], torch.tensor([0, 2, 3])
        return encoded(torch.nested.nested_tensor_from_jagged(values, offsets, lengths=torch.tensor([1, 1])))

    assert sent(83.0).data == sent(7.0).data
    assert [row.tolist() for row in sent(83.0).decoded().unbind()] == [[1], [3]]


def test_a_meta_tensor():
    received = round_trip(torch.nn.Parameter(GRID.bfloat16().T.to("meta")))
    assert (received.is_meta, received.dtype, received.shape, received.stride()) == (
        True,
        torch.bfloat16,
        (3, 2),
        (1, 3),
    )


def test_descriptions_of_tensors():
    value = [*DTYPES.values(), GRID.shape, torch.device("cpu"), torch.channels_last, torch.per_channel_affine]
    value += [torch.sparse_bsr, torch._mkldnn, torch.jagged]
    assert repr(round_trip(value)) == repr(value)


def test_state_dicts_load_and_train():
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(GRID).pow(3).sum().backward()
        optimizer.step()

    ours, theirs = make(), make()
    step(*theirs)
    states = round_trip([part.state_dict() for part in theirs])
    assert states[0]._metadata == theirs[0].state_dict()._metadata
    for part, state in zip(ours, states, strict=True):
        part.load_state_dict(state)
    step(*ours)
    step(*theirs)
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict())


def test_a_subclass_needs_trust_and_a_dtype_that_torch_can_unpickle():
    tagged = GRID.as_subclass(Tagged)
    assert needs(tagged).code == [f"{__name__}.Tagged"]
    with pytest.raises(UnsafePayloadError, match="Tagged.*trust_code_from"):
        round_trip(tagged)
    with pytest.raises(EncodingError, match="subclass of Tensor that holds torch.float8_e5m2"):
        encoded(tagged.to(torch.float8_e5m2))


@pytest.mark.parametrize(
    "forged",
    [
        Call(build_tensor, "int64", np.array([None]), False),
        Call(build_tensor, "bool", np.uint8([2]), False),
        Call(build_tensor, "qint8", np.uint8([2]), False),
        Call(build_tensor, "uint8", np.uint8([1, 2]), False, ((3,), (1,))),
        Call(build_tensor, "uint8", np.uint8([1, 2]), False, ((2,), (0,))),
        Call(build_tensor, "uint8", np.uint8([1, 2]), False, ((2, 1), (1, 1 << 60))),
        Call(build_tensor, "uint8", np.uint8([1, 2, 3, 4]), False, ((2, 2), (1, 1))),
        Call(build_sparse_tensor, "coo", (2,), [torch.tensor([[2]])], torch.ones(1), False),
        Call(build_sparse_tensor, "coo", (2,), [torch.tensor([[2]], device="meta")], torch.ones(1), False),
        Call(build_sparse_tensor, "csc", (2, 1), [torch.tensor([0, 1]), torch.tensor([2])], torch.ones(1), False),
        Call(build_sparse_tensor, "csr", (2, 99), [torch.tensor([0, 50, 1]), torch.tensor([0])], torch.ones(1), False),
        Call(build_nested, "float32", [range(9)], False),
        Call(build_nested, "float32", [GRID, GRID[0]], False),
        Call(build_jagged, GRID, torch.tensor([0, 9, 2]), 1, False),
        Call(build_jagged, GRID, torch.tensor([0, 3]), 1, False),
        Call(build_jagged, GRID, torch.tensor([-1, 2]), 1, False),
        Call(build_jagged, GRID, torch.tensor([0, 2]), 3, False),
    ],
)
def test_forged_tensors_are_refused(forged):
    with pytest.raises(CorruptDataError):
        round_trip(forged)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.eye(3).to_sparse(),
        torch.sparse_coo_tensor([[0, 1]], [1.0, 2.0], check_invariants=True),
        torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], check_invariants=True),
    ],
)
def test_a_sparse_tensor_is_coalesced_just_as_plain_pickle_gives_it(tensor):
    ours, plain = round_trip(tensor), pickle.loads(pickle.dumps(tensor))
    assert ours.is_coalesced() == plain.is_coalesced()
    assert torch.equal(ours._indices(), plain._indices())


class Tagged(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


def with_secret(secret):
    return torch.tensor([[1.0, secret, 2.0], [secret, secret, secret], [3.0, secret, 4.0]])


KINDS = {
    **{str(dtype): lambda grid, dtype=dtype: grid.to(dtype)[::2, ::2] for dtype in (torch.bfloat16, torch.complex128)},
    "transposed": lambda grid: grid.T[::2, ::2],
    "a row": lambda grid: grid[0, :1],
    "a parameter": lambda grid: torch.nn.Parameter(grid[::2, ::2]),
    "a subclass": lambda grid: grid[::2, ::2].as_subclass(Tagged),
    "a subclass of parameter": lambda grid: Weight(grid[::2, ::2]),
    "quantized": lambda grid: torch.quantize_per_tensor(grid, 1.0, 0, torch.quint8)[::2, ::2],
    "COO": lambda grid: torch.sparse_coo_tensor([[0, 1]], grid[0, ::2], check_invariants=True),
    "CSR": lambda grid: torch.sparse_csr_tensor([0, 1], [0], grid[0, :1], check_invariants=True),
    "CSC": lambda grid: torch.sparse_csc_tensor([0, 1], [0], grid[0, :1], check_invariants=True),
    "BSR": lambda grid: torch.sparse_bsr_tensor([0, 1], [0], grid[None, ::2, ::2], check_invariants=True),
    "by channel": lambda grid: torch.quantize_per_channel(grid, grid[:, 0], grid[:, 2].long(), 0, torch.qint8)[:1, :1],
    "nested": lambda grid: torch.nested.nested_tensor([grid[::2], grid[:1]]).chunk(3, -1)[0],
}


@pytest.mark.parametrize("in_code", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_view_carries_nothing_else_of_its_storage(kind, in_code):
    def sent(secret):
        tensor = KINDS[kind](with_secret(secret))
        return encoded((lambda: tensor) if in_code else {"x": tensor})

    planted = sent(83.0).data
    if kind in ("a subclass", "a subclass of parameter"):  # torch's pickle holds an address.
        assert np.float32(83).tobytes() not in planted
    else:
        assert planted == sent(7.0).data
    arrived = sent(83.0).decoded(trust_code=True)
    arrived, tensor = arrived() if in_code else arrived["x"], KINDS[kind](with_secret(83.0))
    expected = torch.nn.Parameter(tensor.data) if kind == "a subclass of parameter" else tensor  # As with pickle.
    assert (repr(arrived), type(arrived)) == (repr(expected), type(expected))


def test_tied_weights_travel_once_and_arrive_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 1000, bias=False)).bfloat16()
    model[1].weight = model[0].weight
    stream = encoded([model.state_dict(), model[0].weight[:2].detach(), model[0].weight.detach().T[:2]])
    assert len(stream.data) < 1.1 * model[0].weight.nbytes
    state, rows, columns = stream.decoded()
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr() != rows.data_ptr()
    assert torch.equal(state["1.weight"], model[0].weight)
    assert torch.equal(columns, model[0].weight.T[:2])


def test_a_subset_of_a_dataset_is_refused():
    with pytest.raises(FederationError, match="Subset holds the whole dataset"):
        encoded(torch.utils.data.Subset(torch.utils.data.TensorDataset(GRID), [0]))
