import pytest
from blake3 import blake3
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

from federation.protocol.receive.arrival import Arrival, RefusalError
from federation.protocol.rows import Received, ReceiveState
from federation.staging.values import checksum_of
from federation.wire.compression import decompress
from federation.wire.frames import Closing, Header, Slice
from federation.wire.statement import Proof
from tests.wire.helpers import ATTEMPT, cut, frames_of
from tests.wire.test_slicing import CAPACITY, streams

BLANK = Received("peer", ATTEMPT, ReceiveState.PARTIAL)


def add(arrival, frame, payload):
    if isinstance(frame, Header):
        arrival.add_header(frame)
    elif isinstance(frame, Closing):
        arrival.add_closing(frame, Proof())
    elif frame.position not in arrival.staged:
        data = decompress(payload, frame.size)
        arrival.add_slice(frame, blake3(data).digest(), crc32c(data))


@given(streams(), st.randoms(), st.booleans())
def test_any_order_any_duplication_and_any_restart_add_up_to_the_stream(pieces, chance, restarts):
    frames, stream = frames_of(cut(pieces, CAPACITY)), b"".join(pieces)
    arrivals = frames + chance.choices(frames, k=chance.randrange(10))
    chance.shuffle(arrivals)
    arrival, seen = Arrival(BLANK, 0), set()
    for frame, payload in arrivals:
        add(arrival, frame, payload)
        seen.add(frame)
        assert arrival.has_every_frame() == (len(seen) == len(frames))
        assert arrival.bytes_staged == sum(each.size for each in seen if isinstance(each, Slice))
        if restarts and chance.random() < 0.3:
            arrival = Arrival(arrival.row(), 0)
    if arrival.is_digest_checked():
        assert arrival.checksum == checksum_of(memoryview(stream), arrival.stride)
    else:
        assert restarts


def test_a_changed_slice_fails_the_digest():
    arrival = Arrival(BLANK, 0)
    for frame, payload in frames_of(cut([bytes(range(200)) * 5], 1024)):
        add(arrival, frame, memoryview(bytes(payload)[::-1]))
    with pytest.raises(RefusalError, match="digest"):
        arrival.is_digest_checked()


@pytest.mark.parametrize("order", [list, reversed])
def test_a_slice_beyond_the_closing_frame_is_refused(order):
    first, second = order([Slice(ATTEMPT, 2, 4, 4), Closing(ATTEMPT, 1, 8, 0, bytes(32))])
    add(arrival := Arrival(BLANK, 0), first, memoryview(b"data"))
    with pytest.raises(RefusalError, match="beyond its closing frame"):
        add(arrival, second, memoryview(b"data"))
