import io
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from federation.cli.raw import as_value
from federation.codec.contents import Consent
from federation.codec.likeness import holds_set, likeness_of
from federation.codec.values import decode_own, encode
from federation.files import Files
from federation.tables import Table
from tests.codec import samples
from tests.codec.helpers import Stream, encoded, likeness

GRID = np.random.default_rng(0).random((700, 400))


@dataclass
class Box:
    content: Any


class Tags(set):
    pass


class Options(dict):
    pass


class Key:
    pass


def restored(value):
    encode(value, stream := Stream(), is_own=True)
    return decode_own(stream.writable)


SCRIPT = """
from dataclasses import dataclass
from enum import Enum
from federation.codec.contents import Consent
from federation.codec.likeness import likeness_of

@dataclass(frozen=True)
class Box:
    content: object

class Tags(set): ...
class Colour(Enum): RED, BLUE = 1, 2

words = {f"word {number}" for number in range(50)}
print(list(words))
for value in (
    words, Tags(words), Box([frozenset(words)]), {*words, 1, None, *Colour}, dict.fromkeys(words, 1),
    {Box(word): {word, 2.5} for word in words}, {frozenset({word, "a"}) for word in words},
):
    print(*(likeness_of(value, Consent(code), 1000).hex() for code in (False, True)))
"""


def test_sets_and_a_scripts_classes_are_alike_under_any_hash_seed():
    def run(seed):
        options = {"env": os.environ | {"PYTHONHASHSEED": seed}, "cwd": Path(__file__).parents[2], "text": True}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], **options).splitlines()

    (order, *first), (other_order, *second) = run("1"), run("2")
    assert order != other_order
    assert first == second
    assert len(set(first)) == 7
    assert all(len(line) == 33 for line in first)


@pytest.mark.parametrize("kind", [dict, Counter, Options, lambda items: defaultdict(list, items)])
@pytest.mark.parametrize("keys", [list("abcdef"), [3, 1, 2, 0], [1, "a", None, (2, 3), 2.5], [Key(), Key(), Key()]])
def test_a_dicts_order_does_not_count(kind, keys):
    pairs = [(key, number) for number, key in enumerate(keys)]
    orders = [pairs, pairs[::-1], random.Random(0).sample(pairs, len(pairs))]
    assert len({likeness(Box(kind(dict(order)))) for order in orders}) == 1


@pytest.mark.parametrize("make", [lambda: "-".join("abc"), lambda: [1, {2}], lambda: np.dtype("i2,f4"), GRID.copy])
def test_one_object_twice_is_like_two_equal_ones(make):
    assert likeness([make()] * 2) == likeness([make(), make()])


@pytest.mark.parametrize("group", ["PYTHON", "NUMPY", "PANDAS", "ARROW", "SCIPY"])
def test_a_checkpoint_is_like_its_original(group):
    for value in getattr(samples, group):
        before = encoded(value, as_is=True).data
        assert likeness(Box(restored(value)), as_is=True) == likeness(Box(value), as_is=True), repr(value)
        assert encoded(value, as_is=True).data == before


@pytest.mark.parametrize("array", [GRID, GRID[:3, :4], GRID[:3, :4].astype(object), GRID[:3, :4].astype("f4,O")])
def test_an_arrays_layout_does_not_count(array):
    layouts = array.copy("C"), array.copy("F"), array.repeat(2, 1)[:, ::2], array[::-1].copy()[::-1]
    assert len({likeness(Box(each)) for each in layouts}) == 1


@pytest.mark.parametrize("width", [3, 150])
def test_a_frames_blocks_do_not_count(width):
    whole = pd.DataFrame(GRID[:5, :width], columns=[f"c{number}" for number in range(width)])
    pieces = pd.concat([column.copy() for _, column in whole.items()], axis=1)
    assert likeness(whole) == likeness(pieces) == likeness(whole.copy())


def test_strides_and_ties_of_tensors_do_not_count():
    tensor = pytest.importorskip("torch").from_numpy(GRID)
    tied = likeness([tensor, tensor.detach()])
    assert tied == likeness([tensor.clone(), tensor.T.contiguous().T]) == likeness(restored([tensor, tensor]))
    assert tied != likeness([tensor, tensor + 1])


def test_values_that_differ_are_told_apart():
    changed = GRID.copy()
    changed[350, 7] += 1e-9
    values = [
        *(None, 0, 1, 1.0, True, "1", b"1", bytearray(b"1"), [], (), {}, set(), frozenset(), Tags(), Options()),
        *([1, 2], [2, 1], (1, 2), {1, 2}, {1: 2}, {2: 1}, [[1], 2], [1, [2]], [[1, 2]], Tags({1, 2}), {1, 2.5}),
        *({"a": 1, "b": 2}, {"a": 2, "b": 1}, {"a": 1, 0: 2}, {"a": 2, 0: 1}, Counter(a=1, b=2), Options(a=1, b=2)),
        *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), defaultdict(int), defaultdict(list), Box(1), Box(2), Box, Key),
        *(GRID, changed, GRID.T, GRID.reshape(400, 700), GRID.view("i8"), np.zeros(3), np.zeros(4), min, max),
        *(pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]}), lambda: 1, lambda: 2),
    ]
    assert len(set(map(likeness, values))) == len(values)


@pytest.mark.parametrize(
    "hiding",
    [
        lambda secret: np.ma.array(["a", secret], mask=[0, 1]),
        lambda secret: pd.Series(pd.Categorical(["a"], ["a", secret])),
        lambda secret: pd.MultiIndex.from_tuples([("a", 1), (secret, 2)])[:1],
    ],
)
def test_hidden_data_counts_only_if_it_is_sent(hiding):
    assert likeness(hiding("x")) == likeness(hiding("y"))
    assert likeness(hiding("x"), as_is=True) != likeness(hiding("y"), as_is=True)


def test_tables_and_files_have_none_and_are_not_read(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    pipe = io.BytesIO(b"content")
    for value in (Table.from_pairs([(1, 2)]), Files(tmp_path), as_value(pipe)):
        assert likeness_of(Box([value]), Consent(True, True), 1000) == b""
        assert not holds_set(value)
        assert holds_set([{1}, value])
    assert pipe.tell() == 0


def test_what_cannot_be_worked_out_has_none():
    cycle, deep = Box(None), []
    cycle.content = {"self": cycle}
    for _ in range(10_000):
        deep = [deep]
    for value in (cycle, deep, threading.Lock(), ["x" * 100_000] * 100_000):
        assert likeness_of(value, Consent(), 300_000) == b""
        assert not holds_set(value)


def test_shared_structure_is_walked_once():
    value = [1]
    for _ in range(100):
        value = [value, value]
    assert likeness(value) == likeness(restored(value))


@pytest.mark.parametrize("view", [lambda array: array, np.transpose, lambda array: array[:, ::2], np.ndarray.tobytes])
def test_a_large_buffer_is_not_copied(view):
    value = view(np.ones((2048, 1024)))
    tracemalloc.start()
    try:
        assert likeness_of(value, Consent(), 16 << 20)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_set_is_found_anywhere():
    for value in (set(), Tags(), {frozenset(): 1}, Box({"a": [{1}]}), np.array([{1}]), pd.Series([{1}])):
        assert holds_set(value)
        assert holds_set([threading.Lock(), value, threading.Lock()])
    assert not any(map(holds_set, (1, set, {"a": [1]}, Box(GRID), samples.FRAME)))


@pytest.mark.parametrize("cut", [1, 70_001])
def test_arrow_chunks_are_no_difference(cut):
    frame = pd.DataFrame({"id": pd.array([f"p{n}" if n % 7 else None for n in range(100_000)], "string[pyarrow]")})
    table = pa.table(frame)
    for whole, parts in [
        (frame, pd.concat([frame[:cut], frame[cut:]], ignore_index=True)),
        (table, pa.concat_tables([table[:cut], table[cut:]])),
    ]:
        same, other, shorter = (likeness_of(each, Consent(), 1 << 20) for each in (whole, parts, whole[:-1]))
        assert same == other != shorter
