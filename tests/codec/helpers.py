from federation.codec.contents import Consent, Contents
from federation.codec.likeness import likeness_of
from federation.codec.policy import Policy
from federation.codec.values import decode, encode
from federation.tables.table import open_received


class Stream:
    def __init__(self, data=b""):
        self.data = bytearray(data)
        self.largest_write = 0

    def expect(self, size):
        pass

    def write(self, data):
        self.data += data
        self.largest_write = max(self.largest_write, len(data))

    @property
    def readable(self):
        return memoryview(self.data).toreadonly()

    @property
    def writable(self):
        return memoryview(self.data)

    def decoded(self, **policy):
        return decode(self, Policy(**policy), open_received)[0]


class Call:
    """Makes the receiver call a function, and then store `items` in the result."""

    def __init__(self, function, *arguments, items=()):
        self._reduced = function, arguments, None, None, iter(items)

    def __reduce__(self):
        return self._reduced


def encoded(value, *, code=True, as_is=False):
    stream = Stream()
    encode(value, stream, contents=Contents(Consent(code, as_is)))
    return stream


def likeness(value, *, as_is=False):
    found = likeness_of(value, Consent(True, as_is), len(encoded(value, as_is=as_is).data))
    assert len(found) == 8
    return found


def round_trip(value, *, as_is=False, **policy):
    return encoded(value, as_is=as_is).decoded(**policy)
