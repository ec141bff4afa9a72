import random
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from federation import LimitError
from federation.wire.compression import compress, decompress
from federation.wire.frames import Closing, Dtype, Header, Slice
from federation.wire.slicing import Slicer, StreamDigest, stride_for
from tests.wire.helpers import ATTEMPT, cut, frames_of

CAPACITY = 3840


@st.composite
def streams(draw):
    """Pieces of a stream whose size is near a multiple of the limit, part noise and part compressible."""
    size = max(0, draw(st.integers(0, 6)) * (CAPACITY - 64) + draw(st.integers(-200, 200)))
    noisy = draw(st.sampled_from([0, size // 2, size]))
    data = random.Random(size).randbytes(noisy) + bytes(size - noisy)
    edges = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=5))), size]
    return [data[start:stop] for start, stop in pairwise(edges)]


@given(streams())
def test_the_slices_are_the_stream_and_its_digest_can_be_worked_out_without_them(pieces):
    *frames, (closing, _) = frames_of(cut(pieces, CAPACITY))
    assert b"".join(decompress(payload, frame.size) for frame, payload in frames[1:]) == b"".join(pieces)
    stream = StreamDigest(stride_for(CAPACITY))
    stream.write(b"".join(pieces))
    assert stream.digest() == closing.digest


def test_no_parcel_exceeds_the_capacity_at_any_size_around_it():
    data = random.Random(0).randbytes(2 * CAPACITY + 100)
    for size in [*range(CAPACITY - 300, CAPACITY + 100), *range(2 * CAPACITY - 300, len(data))]:
        assert max(len(body) for body in cut([data[:size]], CAPACITY)) <= CAPACITY


def test_a_small_value_is_one_message():
    [body] = cut([b"small"], CAPACITY)
    assert frames_of([body])[0][0].dtype is Dtype.OBJECT


def test_a_large_value_is_a_header_its_slices_and_a_closing_frame():
    frames = [frame for frame, _ in frames_of(cut([random.Random(0).randbytes(2 * CAPACITY)], CAPACITY))]
    assert list(map(type, frames)) == [Header, Slice, Slice, Slice, Closing]
    assert frames[0].dtype is Dtype.SPLIT_OBJECT


def test_only_slices_that_shrink_are_compressed():
    stride = 62 << 10
    frames = frames_of(cut([bytes(stride), random.Random(0).randbytes(stride)], 1 << 16))
    zeros, noise = [len(payload) for frame, payload in frames if isinstance(frame, Slice)]
    assert zeros < 100
    assert noise == stride


def test_a_name_that_cannot_fit_a_message_is_refused():
    with pytest.raises(LimitError, match="max_message_size"):
        Slicer(Header(ATTEMPT, "n" * CAPACITY, "tag", Dtype.OBJECT), CAPACITY, print)


def test_a_compressed_slice_holds_no_more_memory_than_its_length():
    data = bytes(1 << 20)
    tracemalloc.start()
    try:
        kept = [compress(data) for _ in range(20)]
        assert tracemalloc.get_traced_memory()[0] < sum(map(len, kept)) + len(data)
    finally:
        tracemalloc.stop()
