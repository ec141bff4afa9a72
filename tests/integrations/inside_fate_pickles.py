"""The check of a peer's pickles. These import FATE, so `test_fate` runs them in its environment."""

import io
import os
import pickle
from collections import OrderedDict
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from fate.arch.dataframe.manager.block_manager import BlockType
from fate.arch.dataframe.manager.schema_manager import Schema
from fate.arch.federation.api import TableRemotePersistentUnpickler
from fate.arch.protocol.phe import paillier
from hypothesis import given, settings
from hypothesis import strategies as st

from federation import CorruptDataError, UnsafePayloadError
from federation.integrations.fate.names import uses_of
from federation.integrations.fate.pickles import _opcodes, check_pickle

NOTHING = frozenset()
NEW_ARRAY, ARRAY_ARGUMENTS, _ = np.empty(0).__reduce__()
LOAD_STORAGE = torch.storage._load_from_bytes
SAVED_STORAGE = torch.ones(2)._typed_storage().__reduce__()[1][0]
OTHER_PICKLE = pickle.dumps(os.getcwd)


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def text(string):
    return pickle.SHORT_BINUNICODE + bytes([len(string)]) + string.encode()


def name(module, attribute):
    return text(module) + text(attribute) + pickle.STACK_GLOBAL


def program(*opcodes):
    return b"\x80\x04" + b"".join(opcodes) + pickle.STOP


def frame(size):
    return pickle.FRAME + size.to_bytes(8, "little")


SCHEMA = name(Schema.__module__, "Schema")
HONEST = [
    [None, True, 1, -(1 << 70), 0.5, "é", b"b", (), (1,), (1, 2, 3, 4), {1: {2}}, frozenset([3]), slice(1, 2)],
    [list(range(40_000)), bytes(100_000), "the pickle has several frames"],
    [list(bytes(range(256)) * 400), tuple(range(256)) * 400, [75, 10, 46, 300, 75], {1: 2, 3: 4}],
    [np.ones((2, 3), ">f4").T, np.array(["text"]), np.array([True]), np.array([[1, "a"]], object)],
    [pd.Index(["a"]), pd.Series([0.5], index=["a"])],
    [torch.ones(300), torch.ones(70_000).long(), torch.ones(0).bool(), torch.Size([1]), torch.device("cpu")],
    [OrderedDict(a=torch.float32), BlockType.int32, Schema()],
]


@pytest.mark.parametrize("value", HONEST)
def test_what_fate_puts_in_rows_passes(value):
    check_pickle(data := pickle.dumps(value), NOTHING)
    assert list(map(type, pickle.loads(data))) == list(map(type, value))


def test_every_name_that_fate_lists_for_objects_is_known():
    listed = TableRemotePersistentUnpickler._TableRemotePersistentUnpickler__ALLOW_CLASSES
    assert [uses_of(module, each, NOTHING) for module, names in listed.items() for each in names]


REFUSED = {
    "a name from the memo": (program(text("os"), b"\x940", text("getcwd"), b"\x940h\0h\1\x93"), "os.getcwd"),
    "GLOBAL": (b"cos\ngetcwd\n.", "os.getcwd"),
    "INST": (b"(ios\ngetcwd\n.", "os.getcwd"),
    "EXT": (program(b"\x82\x01"), "EXT1"),
    "PUT": (program(b"Nq\x05"), "BINPUT"),
    "a name after small numbers": (program(b"(", b"KK" * 1001, name("os", "getcwd"), b"t"), "os.getcwd"),
    "a function among small numbers": ([1, 2, LOAD_STORAGE, 3], "_load_from_bytes"),
    "a persistent id": (program(b"NQ"), "BINPERSID"),
    "a dotted name": (program(name(Schema.__module__, "pd.read_pickle")), "pd.read_pickle"),
    "an attribute of a class": (program(name(Schema.__module__, "Schema.__class__")), "__class__"),
    "an imported class": (program(name("fate.arch.federation.api._serdes", "TypeVar")), "TypeVar"),
    "a function of FATE's": (program(name("fate.arch.protocol.phe.paillier", "keygen")), "keygen"),
    "a class that is not data": (program(name("fate.components.components.nn.loader", "Loader")), "Loader"),
    "a name that is not printable": (program(name("os", "the secret")), "malformed name"),
    "a constructor": (program(SCHEMA, b")R"), "Schema"),
    "a change to a class": (program(SCHEMA, b"}b"), "Schema"),
    "a second state": (program(SCHEMA, b")\x81}b}b"), "Schema"),
    "a call of an instance": (program(SCHEMA, b")\x81)R"), "Schema"),
    "filling an instance": (program(SCHEMA, b")\x81Na"), "Schema"),
    "a change to an enum's member": (Reduced(BlockType, ("int32",), {"a": 1}), "BlockType"),
    "a pickle for torch": (Reduced(LOAD_STORAGE, (OTHER_PICKLE,)), "_load_from_bytes"),
    "a name in a storage": (Reduced(LOAD_STORAGE, (SAVED_STORAGE.replace(b"FloatStorage", b"load"),)), "_load_from"),
    "a function in a dict": ({"method": LOAD_STORAGE}, "_load_from_bytes"),
    "a function in a tuple": ([((LOAD_STORAGE,),)], "_load_from_bytes"),
    "a function as an argument": (Reduced(slice, (LOAD_STORAGE,)), "_load_from_bytes"),
    "an array over bytes": (Reduced(np.ndarray, ((1,), "O", bytes(8))), "numpy.ndarray"),
    "an array that is not filled": (Reduced(NEW_ARRAY, (np.ndarray, (64,), b"b")), "_reconstruct"),
    "too few objects": (Reduced(NEW_ARRAY, ARRAY_ARGUMENTS, (1, (9,), np.dtype("O"), False, [1])), "_reconstruct"),
    "a false dtype": (Reduced(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0)), "numpy.dtype"),
}


@pytest.mark.parametrize(("value", "problem"), REFUSED.values(), ids=REFUSED)
def test_what_could_run_code_is_refused(value, problem):
    with pytest.raises(UnsafePayloadError, match=f"{problem}.*serialization.trust_code_from") as caught:
        check_pickle(value if type(value) is bytes else pickle.dumps(value), NOTHING)
    assert "secret" not in str(caught.value)


MALFORMED = {
    "empty": b"",
    "cut short": pickle.dumps("secret")[:-3],
    "bytes after the end": pickle.dumps(1) + OTHER_PICKLE,
    "a computed name": program(text("os"), name("builtins", "slice"), b"N\x85R\x93"),
    "an unknown memo entry": program(b"h\0"),
    "a frame that ends in an opcode": program(frame(3), text("secret")),
    "a frame that ends in a run of numbers": program(frame(6), b"(K\1K\2K\3t"),
    "a frame that ends in a lone number": program(frame(1), b"K\1"),
    "a run of numbers that is cut short": b"\x80\x04(K\1K\2K",
    "a number too many": program(b"K\1K\2"),
    "a frame in a frame": program(frame(11), frame(2), b"N"),
    "a frame past the end": program(frame(99), b"N"),
}


@pytest.mark.parametrize("data", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_pickle_is_corrupt(data):
    with pytest.raises(CorruptDataError, match="^the value's pickle is malformed$"):
        check_pickle(data, NOTHING)


def test_a_run_of_numbers_may_cross_the_end_of_a_frame():
    check_pickle(data := program(frame(5), b"(K\1K\2K\3t"), NOTHING)
    assert pickle.loads(data) == (1, 2, 3)


def test_a_ciphertext_is_not_followed_byte_by_byte():
    _, public_key, coder = paillier.keygen(1024)
    data = pickle.dumps(public_key.encrypt_encoded(coder.encode_tensor(torch.ones(100)), obfuscate=True))
    check_pickle(data, NOTHING)
    assert len(list(_opcodes(data))) < len(data) / 100


@pytest.mark.parametrize(
    ("value", "needed"), [(Fraction(1, 3), "fractions.Fraction"), (np.zeros(1, "i4,f8"), "numpy.dtype")]
)
def test_an_allowed_name_may_have_any_data(value, needed):
    with pytest.raises(UnsafePayloadError, match=needed):
        check_pickle(pickle.dumps(value), NOTHING)
    check_pickle(pickle.dumps(value), frozenset([needed]))


class Watched(pickle.Unpickler):
    def find_class(self, module, attribute):
        self.names.append((module, attribute))
        return slice


PIECES = [
    *(text(word) for word in ("builtins", "slice", "os", "getcwd")),
    *(name(*pair) for pair in [("builtins", "slice"), ("os", "getcwd")]),
    *(frame(size) for size in (0, 1, 2, 9, 12)),
    *(b"h\0", b"h\1", b"C\x01", b"C\x0d", b"K", b"KK", b"K\1K\2"),
    *(bytes([code]) for code in b"\x93\x94\x85\x86()01NRt]ae"),
]


@settings(max_examples=2000, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_the_unpickler_meets_no_name_that_the_check_did_not(pieces):
    try:
        check_pickle(data := program(*pieces), NOTHING)
    except (UnsafePayloadError, CorruptDataError):
        return
    for file in io.BytesIO(data), io.BufferedReader(io.BytesIO(data)):  # Without and with a look-ahead.
        unpickler = Watched(file)
        unpickler.names = []
        with suppress(TypeError):
            unpickler.load()
        assert set(unpickler.names) <= {("builtins", "slice")}
