"""What arrives with no configuration."""

import pickle
import re
import subprocess
import sys
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from federation import Table
from federation.codec.allowlist import BUILT_IN
from tests.codec import samples
from tests.codec.helpers import encoded, round_trip


def as_row(value, **options):
    ((_, received),) = round_trip(Table.from_pairs([(0, value)]), **options)
    return received


@pytest.fixture(params=[round_trip, as_row])
def send(request):
    def checked(value, **options):
        received = request.param(value, **options)
        assert type(received) is type(value)
        return received

    return checked


@pytest.mark.parametrize("value", samples.PYTHON, ids=lambda value: type(value).__name__)
def test_python(send, value):
    received = send(value)
    assert received == value
    assert isinstance(value, int) or repr(received) == repr(value)


@pytest.mark.parametrize("value", samples.NUMPY)
def test_numpy(send, value):
    received = send(value)
    assert repr(received) == repr(value)
    if isinstance(value, np.ndarray) and value is not np.ma.masked:
        assert (received.dtype, received.dtype.metadata) == (value.dtype, value.dtype.metadata)
        assert received.flags.writeable


@pytest.mark.parametrize("value", samples.PANDAS)
def test_pandas(send, value):
    received = send(value, as_is=True)
    if isinstance(value, pd.DataFrame):
        pd.testing.assert_frame_equal(received, value, check_index_type=True, check_column_type=True)
        assert received.attrs == value.attrs
    elif isinstance(value, pd.Series):
        pd.testing.assert_series_equal(received, value, check_index_type=True)
    elif isinstance(value, pd.Index):
        pd.testing.assert_index_equal(received, value, exact=True)
        assert getattr(received, "freq", None) == getattr(value, "freq", None)
    elif isinstance(value, pd.api.extensions.ExtensionArray):
        pd.testing.assert_extension_array_equal(received, value)
    else:
        assert received is value or received == value


def test_a_frame_can_be_changed():
    received = round_trip(samples.FRAME.drop(columns=["sparse", "blocks", "lists", "objects"]), as_is=True)
    for position in range(received.shape[1]):
        received.iloc[0, position] = received.iloc[2, position]
    assert received.iloc[0].equals(received.iloc[2])


@pytest.mark.parametrize("value", samples.ARROW)
def test_arrow(send, value):
    received = send(value)
    assert received.equals(value)
    assert not hasattr(value, "schema") or received.schema.equals(value.schema, check_metadata=True)


@pytest.mark.parametrize("value", samples.SCIPY)
def test_scipy(send, value):
    np.testing.assert_array_equal(send(value).toarray(), value.toarray(), strict=True)


def test_cycles_survive():
    mapping, array = OrderedDict(), np.empty(1, object)
    mapping["self"], mapping["array"], mapping["range"], array[0] = mapping, array, range(3), mapping
    received = round_trip(mapping)
    assert received["self"] is received["array"][0] is received


def test_an_array_is_used_where_it_lies():
    stream = encoded([np.arange(100), pickle.PickleBuffer(b"more")])
    array, buffer = stream.decoded()
    assert np.shares_memory(array, np.frombuffer(stream.data, np.uint8))
    assert buffer == b"more"


def test_every_constructor_is_on_the_allow_list_and_exists():
    for module in {module for module, _ in BUILT_IN if module.startswith("federation")}:
        # From the source, since no environment has all the libraries.
        defined = re.findall(r"^def (build_\w+)", Path(find_spec(module).origin).read_text(), re.MULTILINE)
        assert set(defined) == {name for owner, name in BUILT_IN if owner == module}


def test_libraries_are_imported_only_on_use():
    script = (
        "import sys, numpy, datetime; from tests.codec.helpers import round_trip;"
        "round_trip([numpy.eye(2), range(3), numpy.float32, datetime.date.today()]);"
        "assert not {'jax', 'ml_dtypes', 'pandas', 'pyarrow', 'pydantic', 'scipy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", ["i1", "i8", "f2"])
@pytest.mark.parametrize("change", [lambda array: array, lambda array: array / 2, lambda array: array.astype("i2")])
@pytest.mark.parametrize("fill_value", [None, -7])
def test_a_masked_array_fills_as_it_did(dtype, change, fill_value):
    array = change(np.ma.masked_array([1, 2], [0, 1], dtype, fill_value=fill_value))
    with np.errstate(over="ignore"):
        assert round_trip(array).filled().tolist() == array.filled().tolist()
