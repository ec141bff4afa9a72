"""Each constructor, with one argument at a time swapped for what it least expects."""

import tracemalloc
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from federation import CorruptDataError, LimitError, UnsafePayloadError
from federation.codec.allowlist import BUILT_IN
from federation.codec.contents import EVERYTHING, Contents
from federation.codec.layout import StreamWriter
from federation.codec.libraries import memo
from federation.codec.pickling import _Pickler
from tests.codec import samples
from tests.codec.helpers import Call, Stream, encoded

VAST = 1 << 21
SURPRISES = [
    *(None, -1, VAST, "O", (VAST,), (VAST, VAST), np.dtype("O"), np.dtype(f"V{VAST}"), np.array([None]), np.void),
    # A few bytes each, until something walks over them.
    *(range(VAST), [range(VAST)], pd.RangeIndex(VAST), np.zeros((VAST, 0)), np.zeros(VAST, [])),
    *(pd.arrays.SparseArray(np.zeros(VAST), fill_value=0), sparse.coo_array((VAST, 1))),
]


@cache
def genuine_calls():
    """The arguments that the samples give each constructor: one set for each mix of types."""
    calls = {}

    class Recorder(_Pickler):
        reduce_first = None

        def reducer_override(self, obj):
            reduced = super().reducer_override(obj)
            if isinstance(reduced, tuple) and (reduced[0].__module__, reduced[0].__name__) in BUILT_IN:
                function, arguments = reduced[:2]
                variant = arguments[0] if function.__name__ == "build_dtype" else None
                calls[function, variant, *map(type, arguments[:1])] = arguments
            return reduced

    everything = [samples.PYTHON, samples.NUMPY, samples.PANDAS, samples.ARROW, samples.SCIPY]
    outer = memo.set({Contents: Contents(EVERYTHING)})
    Recorder(StreamWriter(Stream()), 5, buffer_callback=lambda _: None).dump(everything)
    memo.reset(outer)
    return [(key[0], arguments) for key, arguments in calls.items()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("surprise", SURPRISES, ids=lambda surprise: type(surprise).__name__)
def test_no_argument_crashes_a_constructor_or_makes_it_allocate(surprise):
    greedy = []
    for function, arguments in genuine_calls():
        for position in range(len(arguments)):
            stream = encoded(Call(function, *arguments[:position], surprise, *arguments[position + 1 :]), as_is=True)
            tracemalloc.start()
            try:
                with suppress(CorruptDataError, UnsafePayloadError, LimitError):
                    stream.decoded()
                if tracemalloc.get_traced_memory()[1] >= VAST:
                    greedy.append((function.__module__, function.__name__, position))
            finally:
                tracemalloc.stop()
    assert not greedy, "\n".join(map(str, greedy))
