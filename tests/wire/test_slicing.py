import random
from itertools import pairwise

import msgspec
import pytest
from federation.wire.reassembly import Reassembly, Snapshot
from hypothesis import given
from hypothesis import strategies as st

from federation import CorruptDataError, LimitError
from federation.wire.frames import Closing, Dtype, Header, Lane, Slice
from federation.wire.slicing import Slicer
from tests.wire.helpers import ATTEMPT, Memory, cut, frames_of

CAPACITY = 3840


@st.composite
def streams(draw):
    """Pieces of a stream whose size is near a multiple of the limit, part noise and part compressible."""
    size = max(0, draw(st.integers(0, 6)) * (CAPACITY - 64) + draw(st.integers(-200, 200)))
    noisy = draw(st.sampled_from([0, size // 2, size]))
    data = random.Random(size).randbytes(noisy) + bytes(size - noisy)
    edges = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=5))), size]
    return [data[start:stop] for start, stop in pairwise(edges)]


@given(streams(), st.randoms())
def test_any_order_any_duplication_and_any_restart_give_the_stream_back(pieces, chance):
    frames = frames_of(cut(pieces, CAPACITY))
    arrivals = frames + chance.choices(frames, k=chance.randrange(10))
    chance.shuffle(arrivals)
    storage, seen = Memory(), set()
    reassembly = Reassembly(storage)
    for frame, payload in arrivals:
        assert reassembly.add(frame, payload) == (frame not in seen)
        seen.add(frame)
        assert reassembly.is_complete() == (len(seen) == len(frames))
        if chance.random() < 0.3:
            saved = msgspec.msgpack.encode(reassembly.snapshot())
            reassembly = Reassembly(storage, msgspec.msgpack.decode(saved, type=Snapshot))
    assert storage.data == b"".join(pieces)


def test_no_parcel_exceeds_the_capacity_at_any_size_around_it():
    data = random.Random(0).randbytes(2 * CAPACITY + 100)
    for size in [*range(CAPACITY - 300, CAPACITY + 100), *range(2 * CAPACITY - 300, len(data))]:
        assert max(len(body) for _, body in cut([data[:size]], CAPACITY)) <= CAPACITY


def test_a_small_value_is_one_parcel_on_the_dtype_lane():
    [(parcel, _)] = cut([b"small"], CAPACITY)
    assert parcel.lane is Lane.DTYPE


def test_a_large_value_is_announced_on_the_dtype_lane_and_sliced_on_the_data_lane():
    parcels = cut([random.Random(0).randbytes(2 * CAPACITY)], CAPACITY)
    assert [parcel.lane for parcel, _ in parcels] == [Lane.DTYPE] + [Lane.DATA] * 4
    assert frames_of(parcels)[0][0].dtype is Dtype.SPLIT_OBJECT


def test_only_slices_that_shrink_are_compressed():
    stride = 62 << 10
    frames = frames_of(cut([bytes(stride), random.Random(0).randbytes(stride)], 1 << 16))
    zeros, noise = [len(payload) for frame, payload in frames if isinstance(frame, Slice)]
    assert zeros < 100
    assert noise == stride


def test_a_changed_slice_fails_the_digest():
    reassembly = Reassembly(Memory())
    for frame, payload in frames_of(cut([random.Random(0).randbytes(9000)], CAPACITY)):
        reassembly.add(frame, memoryview(bytes(payload)[::-1]))
    with pytest.raises(CorruptDataError, match="digest"):
        reassembly.is_complete()


@pytest.mark.parametrize("order", [list, reversed])
def test_a_slice_beyond_the_closing_frame_is_refused(order):
    first, second = order([Slice(ATTEMPT, 2, 4, 4), Closing(ATTEMPT, 1, 8, 0, bytes(32))])
    reassembly = Reassembly(Memory())
    reassembly.add(first, memoryview(b"data"))
    with pytest.raises(CorruptDataError, match="beyond its closing frame"):
        reassembly.add(second, memoryview(b"data"))


def test_a_name_that_cannot_fit_a_message_is_refused():
    with pytest.raises(LimitError, match="max_message_size"):
        Slicer(Header(ATTEMPT, "n" * CAPACITY, "tag", Dtype.OBJECT), CAPACITY, print)
