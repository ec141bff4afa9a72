"""Constructors' names and arguments are wire format: what an earlier version wrote must still be read."""

import base64
import datetime as dt
import hashlib
import zlib
from collections import OrderedDict
from uuid import UUID

import numpy as np
import pandas as pd
from scipy import sparse

from federation import Party
from federation.codec.allowlist import BUILT_IN
from tests.codec.helpers import Stream
from tests.codec.test_classes import Update

GOLDEN = """
eNrVVMtq20AU1fjRuI9F2k1LVm03dTbqgyxaCMSQQhcCUwLdtBhxrRlbA7IkZkalhgbcRdwEZlErE/IF/Y/8gP+h+/5E70hyUkjqFNxNZ3GR7uPccx8z
k+bJ+7pTnJ5p60cDRpkAxZPYDRLKAjfifQGCM+mmYxUmsdH3+hmPqJ8I9GTUpzxQ5th0D8ye0QRMSPSt0iPLOEWLR6xJ6hYFxRQfMaMb9hNNu421n6Rm
rB3DbpdhKQg1RqNuDjMmFXq/wmOmFv+BQo2sqNlvP4hASiaNvvEurVA3vxi9cakQHksFcWBdb0qmfPwrvMONfUwRJVKaNzs/ylbI6d4z/XBJL+JslI7N
gjEIAZZxW9e3+Qvj1Q7M0amyfJf2E2IK8hxkIGBk+bTDJ/puqRIQD5nPY8o+WYPneMQjXQuMPlXYwho+LrK/LNpdZu92v6LsGd2+lkVZApKpMgfYm2Ei
eADRAvszf/4btt68HlNiNIiLCqkap7ZCvb57Af+6UIZP/8j/yAo7fNg3h0XqZYORAbeDWa/KSEapYLgftJxOIIU5xCbWplf1q1JtXak6n2lB4f4lCh8h
yuxutRT0I+aDvROeYzebuc6yQ5z/+aytGF9bMf5fdG8VjEnz5K2zeD89Aj3zN+/GnXI9ywtib0R9e7CFryGidMpdnxo3z3NnXmen+bw+aaA4a+XzhkNQ
dOzXxIozNDSd1uz4ewpcyBmZ5SRHVefDt52K1i/BdI8x
"""


def test_a_pinned_stream_is_read():
    stream = Stream(zlib.decompress(base64.b64decode(GOLDEN)))
    *plain, array, frame, matrix, table = stream.decoded(allow={"tests.codec.test_classes.Update"})
    assert plain == [OrderedDict(a=UUID(int=1)), dt.date(2027, 1, 2), Party("guest", 9999), Update(0.5)]
    np.testing.assert_array_equal(array, np.int16([0, 1]), strict=True)
    pd.testing.assert_frame_equal(frame, pd.DataFrame({0: pd.Categorical([7])}))
    assert (type(matrix), matrix.toarray().tolist()) == (sparse.csr_matrix, [[0, 2]])
    assert list(table) == [(1, np.float32(2))]


def test_no_name_changes_by_accident():
    """Update the digest when you add a name. Renaming or removing one breaks peers on other versions."""
    assert hashlib.sha256(repr(sorted(BUILT_IN)).encode()).hexdigest()[:16] == "76ab65ce47d23b91"
