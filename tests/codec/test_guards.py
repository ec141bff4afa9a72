"""What a hostile peer might send. Every payload is harmless even if it gets through."""

import copyreg
import os
import pickle
import sys
import tracemalloc
from contextlib import suppress

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from federation import CorruptDataError, LimitError, Table, UnsafePayloadError
from federation.codec.columns import read_schema
from federation.codec.instances import set_state
from federation.codec.layout import Manifest, Pickled, StreamWriter, read_manifest
from federation.codec.libraries import arrow, numpy, pandas, pandas_arrays, pandas_scalars, python, scipy
from federation.codec.opcodes import PickleFile, check_opcodes
from federation.codec.policy import Policy
from federation.codec.shipping import shipped
from federation.codec.unpickling import read_object
from tests.codec.helpers import Call, encoded, round_trip
from tests.codec.test_classes import Colour, Update

SECRET = "s3cret payload"


def load(data, **policy):
    return read_object(memoryview(data), [], Policy(**policy))


def named(module, name):
    return b"".join(b"\x8c" + bytes([len(text)]) + text.encode() for text in (module, name)) + pickle.STACK_GLOBAL


def buffer(data):
    return pickle.PickleBuffer(bytearray(data))


@pytest.mark.parametrize(
    "name",
    "builtins.eval builtins.getattr builtins.list builtins.bytearray numpy.ndarray numpy.dtype "  # noqa: SIM905
    "numpy._core.multiarray._reconstruct numpy._core.multiarray.scalar torch.storage._load_from_bytes "
    "cloudpickle.cloudpickle._make_function federation.codec.libraries.numpy.np".split(),
)
def test_general_constructors_are_refused(name):
    with pytest.raises(UnsafePayloadError, match=f"holds {name}, which is not allowed"):
        load(b"\x80\x05" + named(*name.rsplit(".", 1)) + b".")


def test_a_name_is_checked_before_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    for data in (named("planted", "Thing"), named("builtins", "range") + named("planted", "Thing")):
        with pytest.raises(UnsafePayloadError):
            load(data + b".", allow={"planted.Other"})
    with pytest.raises(UnsafePayloadError):
        round_trip(Call(shipped, "planted", "Thing", True, None))
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("module", "name"),
    [(numpy.__name__, "build_array.__globals__"), (Update.__module__, "Update.__init__"), ("os", "path.join")],
)
def test_dots_lead_nowhere_else(module, name):
    with pytest.raises(UnsafePayloadError):
        load(b"\x80\x05" + named(module, name) + b".", allow={f"{Update.__module__}.Update", "os.path.join"})


@pytest.mark.parametrize("has_name", [False, True])
def test_shipped_code_is_not_opened_for_an_allowed_name(tmp_path, has_name):
    code = pickle.dumps(Call(os.mkdir, str(tmp_path / "ran")))
    with pytest.raises(UnsafePayloadError):
        round_trip(Call(shipped, "__main__", "Absent", has_name, code), allow={"__main__.Absent"})
    assert not (tmp_path / "ran").exists()


def test_build_is_refused_before_anything_runs():
    planting = b"N}\x8c\x07plantedK\x01s\x86b."
    with pytest.raises(UnsafePayloadError, match="instruction"):
        load(b"\x80\x05" + named(numpy.__name__, "build_array") + planting)
    assert not hasattr(numpy.build_array, "planted")


@pytest.mark.parametrize("target", [Update, Colour.RED, numpy.build_array, np.dtype("V8"), np.zeros(1), np.ma.masked])
def test_state_is_set_only_on_instances_of_allowed_classes(target):
    allow = {f"{Update.__module__}.{name}" for name in ("Update", "Colour")}
    with pytest.raises(UnsafePayloadError):
        round_trip(Call(set_state, target, (None, {"planted": 1})), allow=allow)
    assert not hasattr(target, "planted")


def test_a_cached_extension_code_is_refused():
    copyreg.add_extension("os", "getcwd", 240)
    try:
        assert pickle.loads(b"\x82\xf0.") is os.getcwd
        with pytest.raises(UnsafePayloadError):
            load(b"\x82\xf0.")
    finally:
        copyreg.remove_extension("os", "getcwd", 240)


def test_a_frame_that_ends_inside_an_opcode_hides_nothing():
    hidden = b"Nr\x00\x00\x00\x00."
    inside = b"\x8c" + bytes([len(hidden)]) + hidden
    for size in range(len(inside)):
        with suppress(CorruptDataError):  # From 3.13.15 and 3.14.7 on, Python itself refuses it.
            assert load(b"\x80\x05\x95" + size.to_bytes(8, "little") + inside + b".") == hidden.decode()
    assert load(b"\x80\x05\x95" + len(inside).to_bytes(8, "little") + inside + b".") == hidden.decode()


def test_a_frame_that_ends_inside_large_bytes_runs_nothing_unchecked():
    size = 3 << 20
    frame = b"\x80\x05\x95" + (2 << 20).to_bytes(8, "little")
    data = memoryview(frame + b"B" + size.to_bytes(4, "little") + bytes(size) + b".")
    with pytest.raises((pickle.UnpicklingError, SystemError, ValueError), match="truncated|bad argument|non-bytes"):
        pickle.load(PickleFile(data, check_opcodes(data)))
    with pytest.raises(CorruptDataError):
        load(data)


@pytest.mark.parametrize(
    "data",
    [
        b"Nr" + (1 << 23).to_bytes(4, "little") + b".",
        *(code + (1 << 27).to_bytes(4, "little") + b"." for code in (b"B", b"X", b"\x8b")),
        *(code + (1 << 27).to_bytes(8, "little") + b"." for code in (b"\x8d", b"\x8e", b"\x95", b"\x96")),
    ],
)
def test_a_claimed_size_allocates_nothing(data):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptDataError):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["|O", np.dtype([("a", "O")]), np.dtype(("O", (1,)))])
def test_bytes_never_become_pointers(dtype):
    for forged in (Call(numpy.build_array, dtype, (1,), False, buffer(8)), Call(numpy.build_scalar, dtype, bytes(8))):
        with pytest.raises(UnsafePayloadError, match="pointers"):
            round_trip(forged)


def csr(indices, starts):
    return Call(scipy.build_compressed, "csr", True, (2, 2), np.ones(len(indices)), np.int32(indices), np.int32(starts))


def arrow_stream(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


TEXTS = pa.table({"a": ["abc", "defg"]})
FORGERIES = {
    "overlaid pointer": Call(
        numpy.build_struct_dtype, [("a", np.dtype("O"), 0, None), ("b", np.dtype("i8"), 0, None)], 8, False, None
    ),
    "dtype for a shape": Call(numpy.build_subarray_dtype, np.dtype("i8"), np.dtype("O"), None),
    "time unit of zero": Call(numpy.build_dtype, "<M8[0s]", None),
    "shape beyond the bytes": Call(numpy.build_array, "<f8", (1 << 20,), False, buffer(8)),
    "range for items": Call(numpy.build_object_array, "|O", (9,), False, range(9)),
    "column out of range": csr([2], [0, 1, 1]),
    "negative column": csr([-1], [0, 1, 1]),
    "row beyond an empty matrix": csr([], [0, 9, 0]),
    "rows out of order": csr([0], [1, 0, 1]),
    "coordinate": Call(scipy.build_coordinates, "coo", True, (1, 1), np.ones(1), (np.int32([0]), np.int32([1]))),
    "diagonal": Call(scipy.build_diagonals, True, (1, 1), np.ones((1, 1)), np.int64([1 << 32])),
    "category": Call(pandas_arrays.build_categorical, np.int8([1]), pd.CategoricalDtype(["a"])),
    "sparse position": Call(pandas_arrays.build_sparse, np.ones(1), np.int32([2]), 2, pd.SparseDtype(), "block"),
    "level": Call(pandas.build_multi_index, [pd.Index(["a"])], [np.int64([256])], [None]),
    "short column": Call(pandas.build_frame, pd.RangeIndex(9), pd.Index(["a"]), [np.ones(1)], {}, True),
    "zone as a path": Call(python.build_zone, "../UTC"),
    "pandas zone as a path": Call(pandas_scalars.build_timestamp, np.datetime64(0, "s"), "dateutil/UTC"),
    "fraction as text": Call(python.build_fraction, "1e9", None),
    "arrow offset": Call(
        arrow.build_table, buffer(arrow_stream(TEXTS).replace(np.int32([0, 3, 7]).data, np.int32([0, 9, 7]).data))
    ),
    "compressed arrow": Call(arrow.build_table, buffer(arrow_stream(TEXTS, compression="zstd"))),
    "store in a frame": Call(pandas.build_frame, pd.RangeIndex(9), pd.Index([]), [], {}, True, items=[("a", 0)]),
    "store through a slice": Call(numpy.build_object_array, "|O", (1,), False, [0], items=[(slice(1), range(1))]),
    "secret party": Call(python.build_party, SECRET + ":", SECRET),
    "secret dtype": Call(numpy.build_dtype, SECRET, None),
    "secret name": Call(shipped, SECRET, SECRET, True, None),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_forged_data_is_refused_without_quoting_it(name):
    with pytest.raises(CorruptDataError) as refusal:
        round_trip(FORGERIES[name], as_is=True)
    assert SECRET not in str(refusal.value)


def test_padding_is_limited():
    dtype = np.dtype({"names": ["a"], "formats": ["O"], "itemsize": 1 << 20})
    with pytest.raises(LimitError, match="padding"):
        round_trip(np.zeros(1, dtype))


def test_checked_indices_are_out_of_the_values_reach():
    indices = np.int32([1])
    forged = Call(scipy.build_compressed, "csr", True, (1, 2), np.ones(1), indices, np.int32([0, 1]))
    matrix, alias = round_trip([forged, indices])
    assert not np.shares_memory(matrix.indices, alias)


def test_a_buffer_serves_one_constructor():
    array = named(numpy.__name__, "build_array") + b"(\x8c\x03|u1K\x01\x85\x89h\x00tR"
    assert read_object(memoryview(b"\x97\x94" + array + b"."), [memoryview(bytearray(1))], Policy()) == [0]
    with pytest.raises(CorruptDataError):
        read_object(memoryview(b"\x97\x94" + array * 2 + b"."), [memoryview(bytearray(1))], Policy())


def with_manifest(stream, manifest):
    StreamWriter(stream).finish(manifest)
    return stream


def test_sections_may_not_overlap():
    stream = encoded([np.ones(1), np.ones(1)])
    root = read_manifest(stream.readable).root
    with pytest.raises(CorruptDataError, match="overlap"):
        with_manifest(stream, Manifest(Pickled(root.pickle, root.buffers[:1] * 2), [])).decoded()


def test_a_batch_may_not_claim_more_rows_than_the_limit():
    stream = encoded(Table.from_pairs([(1, 2)], 1))
    manifest = read_manifest(stream.readable)
    (table,) = manifest.tables
    forged = msgspec.structs.replace(table, partition_rows=[8193], batches=[(8193, table.batches[0][1])])
    with pytest.raises(CorruptDataError, match="manifest"):
        with_manifest(stream, Manifest(manifest.root, [forged])).decoded()


def test_a_compressed_dictionary_is_refused_by_itself():
    table = pa.table({"a": pa.array(["x"]).dictionary_encode()})
    schema, dictionary, _ = pa.ipc.MessageReader.open_stream(arrow_stream(table, compression="zstd"))
    with pytest.raises(CorruptDataError, match="compressed"):
        round_trip(Call(arrow.build_table, buffer(b"".join([schema.serialize(), dictionary.serialize()]))))


@pytest.mark.parametrize(
    "column", [{"NAME": [1]}, {"a": [{"NAME": 1}]}, {"a": pa.array([1], pa.timestamp("s", "NAME"))}]
)
def test_a_tables_names_must_be_text(column):
    with pytest.raises(CorruptDataError, match="malformed"):
        read_schema(memoryview(arrow_stream(pa.table(column)).replace(b"NAME", b"NA\xffE")))
