"""bfloat16 and the other dtypes that ml_dtypes adds to numpy."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from ml_dtypes import bfloat16

from federation import CorruptDataError, Table, UnsafePayloadError, needs
from federation.codec.libraries.ml_dtypes import build_dtype
from federation.codec.libraries.numpy import build_scalar_type
from federation.sums.layout import Layout, take_apart
from tests.codec.helpers import Call, encoded, likeness, round_trip
from tests.wire.test_patches import share_sent, trained, weights

TYPES = [each for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)]


def described(array):
    return type(array), array.dtype, array.dtype.metadata, array.shape, array.tobytes()


@pytest.mark.parametrize("kind", TYPES)
def test_each_arrives_in_every_form(kind):
    grid, dtype = np.arange(1, 7).reshape(2, 3).astype(kind), np.dtype(kind)
    records = np.ones(2, [("a", "u1"), ("b", kind, 2), ("c", [("d", kind)])])
    value = [grid, grid.T, grid[:, ::2], grid[:0], grid[1, 1], grid[1, 1, ...], records, records[0]]
    value += [grid.view(dtype.newbyteorder()), grid.view(np.dtype(kind, metadata={"unit": "m"}))]
    assert list(map(described, round_trip(value))) == list(map(described, value))
    assert likeness(round_trip(value)) == likeness(value)
    assert round_trip([dtype, np.dtype((kind, 2))]) == [dtype, np.dtype((kind, 2))]
    assert round_trip(kind) is kind
    assert round_trip(np.array([(grid[0, 0], None)], [("a", kind), ("b", "O")]))["a"].dtype == dtype
    rows = round_trip(Table.from_pairs(list(enumerate([*grid, *grid, *grid]))))
    assert [described(row) for _, row in rows] == list(map(described, grid)) * 3
    assert (needs([value, kind]).allow, needs([value, kind]).code) == ([], [])


def test_the_same_bytes_under_other_dtypes_are_not_alike():
    assert len({likeness(np.zeros(4, np.uint8).view(kind)) for kind in TYPES}) == len(set(TYPES))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("kind", [kind for kind in TYPES if np.dtype(kind).itemsize == 1])
def test_every_byte_keeps_its_number_and_nothing_else(kind):
    array = np.arange(256, dtype=np.uint8).view(kind)
    bits = (ml_dtypes.iinfo if "int" in kind.__name__ else ml_dtypes.finfo)(kind).bits
    for received in round_trip(array), round_trip(array.view([("a", kind, 2)]))["a"].ravel():
        assert received.astype(np.float32).tobytes() == array.astype(np.float32).tobytes()
        assert np.unique(received.view(np.uint8)).tolist() == list(range(1 << bits))


def test_masked_arrays_and_frames():
    masked = round_trip(np.ma.array(np.array([1, 83], bfloat16), mask=[0, 1]))
    assert (masked.dtype, masked.data.tolist(), masked.mask.tolist()) == (bfloat16, [1, 0], [False, True])
    for width in 2, 200:
        assert described(round_trip(pd.DataFrame(grid := np.ones((2, width), bfloat16))).to_numpy()) == described(grid)


def test_a_round_of_training_is_a_small_patch():
    before, after = (bytes(encoded(each.astype(bfloat16)).data) for each in (weights(), trained(weights())))
    assert share_sent(after, before) < 0.25


@pytest.mark.parametrize("arguments", [("bfloat16", "S", None), (["bfloat16"], "<", None), ("bfloat16", "<", 1)])
def test_a_forged_dtype_is_refused(arguments):
    with pytest.raises(CorruptDataError):
        round_trip(Call(build_dtype, *arguments))


@pytest.mark.parametrize("name", ["float3_e1m1", "finfo"])
def test_a_dtype_that_this_release_lacks_is_named(name):
    with pytest.raises(UnsafePayloadError, match=f"ml_dtypes.{name}, which cannot be imported here"):
        round_trip(Call(build_dtype, name, "<", None))


def test_each_of_numpys_own_scalar_types_arrives():
    assert round_trip(kinds := [np.dtype(code).type for code in np.typecodes["All"]]) == kinds


class Callee(Call):
    def __call__(self):
        pass


@pytest.mark.parametrize("kind", [bfloat16, np.void, np.float32])
def test_a_scalar_type_can_be_called_only_if_it_is_allowed(kind):
    as_data = Callee(build_scalar_type, np.dtype(kind))
    assert round_trip(as_data) is kind
    with pytest.raises(CorruptDataError):
        round_trip(Call(as_data, 2))
    value, name = [kind, Call(kind, 2), kind], f"{kind.__module__}.{kind.__name__}"
    assert needs(value).allow == [name]
    with pytest.raises(UnsafePayloadError, match=f"{name}, which is not allowed"):
        round_trip(value)
    for policy in {"allow": {name}}, {"trust_code": True}:
        assert encoded(value, code=False).decoded(**policy) == [kind, kind(2), kind]


WITHOUT = """
import sys
sys.modules["ml_dtypes"] = None
from federation.sums.layout import Layout
from tests.codec.helpers import Stream
print(*(layout := Layout.decode(bytes.fromhex(sys.argv[1]))).leaves.values(), layout.digest.hex())
Stream(sys.stdin.buffer.read()).decoded()
"""


def test_without_the_library_a_receiver_names_it_and_an_arbiter_takes_float32():
    layout, _ = take_apart(array := np.ones(2, bfloat16))
    assert str(*Layout.decode(layout.encoded).leaves.values()) == "bfloat16 of shape (2,)"
    command = [sys.executable, "-c", WITHOUT, layout.encoded.hex()]
    done = subprocess.run(command, input=encoded(array).data, capture_output=True)
    assert done.stdout.decode() == f"float32 of shape (2,) {layout.digest.hex()}\n"
    assert b"UnsafePayloadError: the value needs ml_dtypes, which is not installed here" in done.stderr
