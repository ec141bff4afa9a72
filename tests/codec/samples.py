"""Values that must arrive with no configuration. The fuzzer starts from them too."""

import builtins
import datetime as dt
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from federation import Party

PARIS = ZoneInfo("Europe/Paris")

PYTHON = [
    *(None, True, -1, 1 << 5000, 2.5, 1j, "数据" * 200, b"r\xff\xff\xff\x7fb", bytearray(b"ab"), ...),
    *([1, [2]], (1, 2, 3, 4), {"a": {1}}, frozenset({1}), range(1, 9, 2), slice(1, None)),
    *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), defaultdict(None), deque([1, 2], 3)),
    *(dt.date(2027, 1, 2), dt.time(3, 4, tzinfo=dt.UTC), dt.timedelta(1, 2, 3)),
    dt.datetime(2027, 10, 31, 2, 30, tzinfo=PARIS, fold=1),
    dt.datetime(2027, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=8), "CST")),
    *(Decimal("1.50"), Fraction(1, 3), UUID(int=7), Party("guest", 9999)),
]
if frozendict := getattr(builtins, "frozendict", None):
    PYTHON += [frozendict(b=[1], a=2), {frozendict(a=1): 2}]

_WITH_OBJECTS = np.array([(1, "a", (1.5, 2)), (2, [3], (0, 1))], [("id", "i2"), ("any", "O"), ("xy", "f4", 2)])
NUMPY = [
    np.arange(6.0).reshape(2, 3),
    np.array([[1 << 100, None], [[1, 2], "a"]], dtype=object).T,
    np.array({"a": 1}),
    np.array([b"a", b"bc"]),
    np.array([5], "m8[25s]"),
    np.zeros(2, np.dtype([("a", "i1"), (("title", "b"), [("c", ">f8")])], align=True)),
    np.zeros(3, []),
    np.zeros(2, np.dtype("f4", metadata={"unit": "m"})),
    _WITH_OBJECTS,
    _WITH_OBJECTS[["any"]],
    np.rec.fromarrays([[1], [2.5]], names="a,b"),
    np.eye(2).view(np.matrix),
    np.ma.array([1, 2], mask=[0, 1], fill_value=7, hard_mask=True),
    np.ma.array([1, 2], mask=[0, 1], fill_value=-7) / 2,
    np.ma.array(np.int8([1, 2])),
    np.ma.array(["a", None], mask=[1, 0]),
    np.ma.array(np.zeros(2, "i4,f8"), mask=[(0, 1), (0, 0)]),
    np.ma.masked,
    *(np.float16(1.5), np.float64(2), np.longdouble(3), np.uint64(4), np.True_, np.complex64(1j)),
    *(np.str_(""), np.str_("数"), np.bytes_(b"a"), np.void(b"ab"), np.datetime64("2027-01"), _WITH_OBJECTS[0]),
    *(np.dtype(">i4"), np.dtype("O"), np.dtype("U"), np.dtype("M8"), np.dtype(("f4", (2, 3))), _WITH_OBJECTS.dtype),
    *(np.float32, np.bool_, np.str_, np.object_, np.datetime64),
]
if hasattr(np.dtypes, "StringDType"):
    NUMPY += [np.array(["a", "b" * 40], "T"), np.array(["a", None], np.dtypes.StringDType(na_object=None))]
if find_spec("ml_dtypes"):
    from ml_dtypes import bfloat16, float4_e2m1fn, int4

    NUMPY += [np.ones(2, bfloat16), np.ones(2, [("a", float4_e2m1fn), ("b", int4, 2)]), int4(-3), bfloat16]

_DAYS = pd.date_range("2027-03-27", periods=3, tz="Europe/Paris", name="day")
_COLUMNS = {
    "float": [1.5, None, 3],
    "text": ["a", None, "c"],
    "objects": pd.Series([1, "a", [None]], dtype=object),
    "text objects": pd.Series(["a", "b", "c"], dtype=object),
    "date objects": pd.Series([dt.datetime(2027, 1, 1)] * 3, dtype=object),
    "category": pd.Categorical(["a", None, "b"], ["b", "a"], ordered=True),
    "bins": pd.cut([1, 2, 3], 2),
    "zoned": _DAYS,
    "utc": _DAYS.tz_convert("UTC").as_unit("s"),
    "naive": _DAYS.tz_localize(None),
    "duration": pd.to_timedelta([1, None, 3], "s"),
    "period": pd.period_range("2027-01", periods=3, freq="M"),
    "interval": pd.interval_range(0, 3),
    "sparse": pd.arrays.SparseArray([0, 1, 0]),
    "blocks": pd.arrays.SparseArray([np.nan, 1, 2], kind="block"),
    **{name: pd.array([1, None, 0], name) for name in ("Int8", "UInt64", "Float32", "boolean", "int64[pyarrow]")},
    **{name: pd.array(["a", None, ""], name) for name in ("string[python]", "string[pyarrow]")},
    "lists": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
}
FRAME = pd.DataFrame(_COLUMNS)
FRAME.attrs["owner"] = "bank"
PANDAS = [
    FRAME,
    FRAME.iloc[:0],
    FRAME.iloc[::2].set_index(["category", "zoned", "text"]),
    pd.DataFrame(),
    pd.DataFrame(index=["a"]),
    pd.DataFrame(np.eye(2, 101, dtype="i1")),
    pd.DataFrame([[1, 2.5]], columns=["twice", "twice"]),
    pd.DataFrame([[1, 2]], columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])),
    *(column for _, column in FRAME.items()),
    *(pd.Index(column) for _, column in FRAME.drop(columns=["lists", "sparse", "blocks"]).items()),
    *(FRAME[name].array for name in ("float", "naive", "duration")),
    *(dtype for dtype in FRAME.dtypes if not isinstance(dtype, np.dtype)),
    pd.Series([1, 2, 3], _DAYS, name=("a", 1)),
    pd.bdate_range("2027-01-01", periods=3, freq="C", holidays=["2027-01-04"]),
    pd.timedelta_range(0, periods=3, freq="15min"),
    pd.RangeIndex(2, 20, 3, name="n"),
    pd.Index([(1, 2), (3, 4)], tupleize_cols=False),
    *(_DAYS[2], pd.Timestamp(1), pd.Timedelta(1), pd.Period("2027Q1"), pd.Interval(1, 2), pd.NA, pd.NaT),
    *(pd.DateOffset(months=2), pd.offsets.Week(weekday=1), pd.offsets.BusinessHour()),
]

_TABLE = pa.table({"a": [1, None], "b": pa.array(["x", "y"]).dictionary_encode(), "c": [[{"d": 1.5}], []]})
ARROW = [
    _TABLE.replace_schema_metadata({"owner": "bank"}),
    _TABLE.slice(0, 0),
    _TABLE.to_batches()[0],
    pa.array(["a", None, "c"]).slice(1),
    pa.array([], pa.int8()),
    pa.chunked_array([[1], [2, 3]]),
    pa.chunked_array([], pa.string()),
    *(pa.scalar(1.5), pa.scalar(None, pa.int8()), pa.scalar([1]), _TABLE.schema, pa.field("a", pa.int8(), False)),
    pa.timestamp("ms", "UTC"),
]

_DENSE = np.array([[0, 1.5, 0, 0], [2, 0, 0, 3]])
SCIPY = [
    *(
        getattr(sparse, f"{layout}_{flavour}")(dense)
        for layout in ("csr", "csc", "bsr", "coo", "dia", "dok", "lil")
        for flavour, dense in [("matrix", _DENSE), ("array", _DENSE), ("array", _DENSE * 0)]
    ),
    sparse.bsr_array(_DENSE, blocksize=(2, 2)),
    sparse.csr_array(_DENSE[0]),
]
