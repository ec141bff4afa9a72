"""Only what a value shows may leave.

A search finds a secret only if it is long enough to recognise. So most tests here also hide two different secrets in
the same place, and compare the two encodings: whatever lets one bit through makes them differ.
"""

from collections import deque

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from federation import Table
from federation.codec.values import encode
from tests.codec.arrow_data import LEAVES, NESTINGS, array_of, shapes, with_nulls
from tests.codec.helpers import Stream, encoded, round_trip

SECRET = b"S3CR3T!!"
SECRET_NUMBER = int.from_bytes(SECRET, "little")
IDS = [f"patient-number-{number:05}" for number in range(10_000)]

CARRIERS = {
    "array": lambda array: array,
    "chunks": lambda array: pa.chunked_array([array[:1], array[1:]]),
    "batch": lambda array: pa.record_batch({"x": array}),
    "nested table": lambda array: {"deep": [deque([pa.table({"x": array})])]},
    "table": lambda array: Table.from_arrow(pa.table({"x": array})),
    "closure": lambda array: lambda: array,
}


def assert_hides(make, secrets):
    one, other = (bytes(encoded(make(secret)).data) for secret in secrets)
    assert SECRET not in one
    assert one == other


def hidden_among(shape, rows, before, after, secret):
    """`rows` has a number for each row that shows, and None for each null."""
    numbers = [*[secret] * before, *(secret if row is None else row for row in rows), *[secret] * after]
    array = array_of(shape, numbers)
    if None in rows:
        array = with_nulls(array, [False] * before + [row is None for row in rows] + [False] * after)
    return array.slice(before, len(rows))


def check_arrow(shape, rows, before, after, carrier):
    arrays = [hidden_among(shape, rows, before, after, secret) for secret in (83, 94)]
    assert_hides(CARRIERS[carrier], arrays)
    assert b"<83>" not in encoded(CARRIERS[carrier](arrays[0])).data
    arrived = round_trip(arrays[0])
    assert (arrived.type, arrived.to_pylist()) == (arrays[0].type, arrays[0].to_pylist())


@pytest.mark.parametrize("shape", [*LEAVES, *((nesting, pa.string_view()) for nesting in NESTINGS)], ids=str)
def test_no_arrow_type_carries_what_was_sliced_away_or_lies_under_a_null(shape):
    for carrier in CARRIERS:
        check_arrow(shape, [1, None, 5, 14, None, 2, 4], 3, 9, carrier)
    check_arrow(shape, [1, 5, 4], 0, 1, "array")
    check_arrow(shape, [], 2, 2, "array")


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    shapes(),
    st.lists(st.none() | st.integers(1, 50), max_size=20),
    st.integers(0, 17),
    st.integers(0, 17),
    st.sampled_from(list(CARRIERS)),
)
def test_nor_does_any_nesting_of_them(shape, rows, before, after, carrier):
    check_arrow(shape, rows, before, after, carrier)


def test_a_scalar_of_a_dictionary_carries_only_itself():
    assert IDS[8].encode() not in encoded(pa.array(IDS).dictionary_encode()[7]).data


def buffers_written(value):
    """The address of each run of bytes that the encoder is handed."""
    addresses = set()

    class Addresses(Stream):
        def write(self, data):
            addresses.add(pa.py_buffer(data).address)

    encode(value, Addresses())
    return addresses


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.int64(), pa.list_(pa.int64())], ids=str)
def test_clean_data_is_not_copied(kind):
    values = {pa.int64(): range(999), pa.list_(pa.int64()): [[1, 2]] * 999}.get(kind, IDS[:999])
    array = pa.array([None, *values], kind)
    assert array.buffers()[-1].address in buffers_written(Table.from_arrow({"x": array}))


def padded_dtypes():
    return st.lists(st.sampled_from(["?", "i1", ">i2", "f4", "c16", "S3", "U2", "M8[s]", "3i2", "g", "G"]), min_size=1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(padded_dtypes(), st.booleans(), st.sampled_from([np.ndarray, np.recarray, np.ma.MaskedArray, "row", "subclass"]))
def test_a_view_of_some_fields_carries_neither_the_others_nor_padding(codes, is_aligned, carrier):
    fields = [entry for number, code in enumerate(codes) for entry in ((f"f{number}", code), (f"hidden{number}", "S8"))]
    dtype, shown = np.dtype(fields, align=is_aligned), [name for name, _ in fields[::2]]

    def make(secret):
        array = np.frombuffer(bytearray(secret * dtype.itemsize * 4), dtype)[:4][shown]
        for name in shown:
            array[name] = np.ones(1, array[name].dtype.base)
        return array[1] if carrier == "row" else array[::2].view(Subclass if carrier == "subclass" else carrier)

    assert_hides(make, [SECRET, b"another!"])
    assert np.array_equal(round_trip(make(SECRET), trust_code=True), make(SECRET))


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble, np.dtype(np.longdouble).newbyteorder()], ids=str)
def test_long_doubles_arrive_whole(dtype):
    array = (np.arange(1, 4, dtype=np.longdouble) / 3).astype(dtype)
    assert np.array_equal(round_trip(array), array)
    assert round_trip(array[0]) == array[0]


def masked(dtype, secret):
    array = pd.array(np.array([1, secret, 0]).astype(pd.api.types.pandas_dtype(dtype).numpy_dtype), dtype)
    array[1] = pd.NA
    return array


def diagonals(secret):
    return sparse.dia_array((np.array([[secret, 1, 2, secret], [3, 4, secret, secret]]), [1, -1]), shape=(3, 3))


def compressed(secret):
    matrix = sparse.csr_array(np.array([[1, 0], [2, secret + 1]]))
    matrix.indptr[-1] -= 1
    return matrix


def by_two_levels(secret):
    return pd.DataFrame({"x": range(3)}, pd.MultiIndex.from_arrays([[5, 1, secret], ["b", "a", f"z{secret}"]]))


VALUES = {
    **{
        dtype: lambda secret, dtype=dtype: pd.DataFrame({"age": masked(dtype, secret)})
        for dtype in ("Int8", "Int64", "UInt32", "Float32", "Float64", "boolean")
    },
    **{
        f"a slice of {dtype}": lambda secret, dtype=dtype: pd.DataFrame(
            {"x": pd.Series([secret % 997, 1, 2, secret % 991]).astype(dtype)}
        ).iloc[1:3]
        for dtype in ("int64", "Int64", "str", "string[pyarrow]", "object", "M8[ns]", "m8[ns]", "int64[pyarrow]")
    },
    "some of the columns": lambda secret: pd.DataFrame(np.array([[1, secret], [2, secret]])).iloc[:, :1],
    "some rows of a MultiIndex": lambda secret: by_two_levels(secret).iloc[:2],
}
OBJECTS = {
    "some columns of a MultiIndex": lambda secret: by_two_levels(secret).T.iloc[:, :2],
    "a sparse column": lambda secret: pd.Series([1, 0, secret], dtype="Sparse[int64]").iloc[:2],
    "periods": lambda secret: pd.arrays.PeriodArray(np.array([1, secret]), pd.PeriodDtype("s"))[:1],
    "intervals": lambda secret: pd.arrays.IntervalArray.from_breaks([-2, -1, secret])[:1],
    "every other number": lambda secret: np.array([1, secret, 2, secret])[::2],
    "a corner": lambda secret: np.array([[1, secret], [2, secret], [secret, secret]], order="F")[:2, :1],
    "diagonals": diagonals,
    "a compressed matrix": compressed,
}


@pytest.mark.parametrize("carry", [lambda value: [{"x": value}], lambda value: lambda: value], ids=["object", "code"])
@pytest.mark.parametrize("name", VALUES | OBJECTS)
def test_pandas_numpy_and_scipy_carry_only_what_they_show(name, carry):
    make = (VALUES | OBJECTS)[name]
    assert_hides(lambda secret: carry(make(secret)), [SECRET_NUMBER, 0])
    arrived = round_trip(carry(value := make(SECRET_NUMBER)), trust_code=True)
    arrived = arrived() if callable(arrived) else arrived[0]["x"]
    assert repr(arrived) == repr(value)
    assert not sparse.issparse(value) or (arrived.toarray() == value.toarray()).all()


@pytest.mark.parametrize("name", VALUES)
def test_so_does_a_frame_as_a_table(name):
    assert_hides(lambda secret: Table.from_arrow(VALUES[name](secret)), [SECRET_NUMBER, 0])


def test_a_categorical_and_a_masked_array_keep_what_their_own_api_shows():
    arrived = round_trip([pd.Categorical(IDS)[:5], np.ma.MaskedArray([1, 2], [False, True])])
    assert (list(arrived[0].categories), list(arrived[1].data)) == (IDS, [1, 2])
