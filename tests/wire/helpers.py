from federation.wire.frames import Dtype, Header, decode_frames, encode_frame
from federation.wire.slicing import Slicer

ATTEMPT = bytes(range(16))


def cut(pieces, capacity, attempt=ATTEMPT):
    """The frames of a stream, as the bodies of the messages that carry them."""
    slices = []

    def keep(frame, payload):
        slices.append(encode_frame(frame, len(payload)) + payload)

    slicer = Slicer(Header(attempt, "name", "tag", Dtype.OBJECT), capacity, keep)
    for piece in pieces:
        slicer.write(piece)
    last, closing, is_whole = slicer.finish()
    if last:
        keep(*last)
    bodies = [encode_frame(slicer.header), *slices, encode_frame(closing, 64) + bytes(64)]
    return [b"".join(bodies)] if is_whole else bodies


def frames_of(bodies):
    return [pair for body in bodies for pair in decode_frames(body)]
