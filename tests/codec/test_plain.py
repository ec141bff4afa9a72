"""The quick way for small values of Python's own types must agree with the general one."""

import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from federation import FederationError
from federation.codec.layout import FileSink, ending_of
from federation.codec.plain import NOT_PLAIN, decode_plain, encode_plain
from federation.codec.policy import Policy
from federation.codec.unpickling import read_object
from federation.codec.values import encode

LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    LEAVES | st.frozensets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


def stream_of(value):
    encode(value, FileSink(file := io.BytesIO()))
    return file.getvalue()


@given(VALUES)
def test_it_writes_the_same_stream_and_reads_it_back(value):
    assert (stream := encode_plain(value, 1 << 20)) == stream_of(value)
    assert decode_plain(stream) == value or pickle.STACK_GLOBAL in stream


class Watched:
    def __reduce__(self):
        raise AssertionError("its code ran")


@pytest.mark.parametrize(
    "value",
    [[Watched()], {"a": np.ones(1)}, OrderedDict(), [len], [pickle.PickleBuffer(b"x")], bytes(101), [0] * 10**6],
)
def test_any_other_value_is_left_untouched_to_the_general_way(value):
    assert encode_plain(value, 100) is None


@pytest.mark.parametrize("value", [np.ones(1), [OrderedDict()], 1j])
def test_a_stream_that_names_anything_is_left_to_the_general_way(value):
    assert decode_plain(stream_of(value)) is NOT_PLAIN


@pytest.mark.parametrize(
    "data", [b"cos\ngetpid\n)R.", b"(ios\ngetpid\n.", b"\x80\x05\x82\x01.", b"\x80\x05]r\xff\xff\xff\x7f."]
)
def test_opcodes_that_the_general_way_refuses_are_not_run(data):
    assert decode_plain(data + ending_of(((0, len(data)), ()), ())) is NOT_PLAIN


@given(VALUES, st.data())
def test_a_changed_pickle_gives_what_the_general_way_gives_or_is_left_to_it(value, data):
    changed = bytearray(pickle.dumps(value, 5))
    changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(st.integers(0, 255))
    if (quick := decode_plain(bytes(changed) + ending_of(((0, len(changed)), ()), ()))) is not NOT_PLAIN:
        try:
            assert repr(quick) == repr(read_object(memoryview(changed), [], Policy()))
        except FederationError as error:
            pytest.fail(f"only the general way refuses it: {error}")
