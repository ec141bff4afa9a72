"""Everyday ML values: complete refusals, presets, and what arrives with no setting."""

import functools
import re
import subprocess
import sys
from collections import deque
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
import yaml
from polars.testing import assert_frame_equal, assert_series_equal
from sklearn import compose, ensemble, linear_model, model_selection, neighbors, neural_network, preprocessing, svm
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators

import federation
from federation import CorruptDataError, FederationError, LimitError, Table, UnsafePayloadError
from federation.codec.instances import set_state
from federation.codec.nesting import CALL_LEVELS, MAX_DEPTH
from federation.codec.risks import risk_of
from tests.codec.helpers import Call, encoded, round_trip
from tests.codec.test_classes import Colour, Update
from tests.codec.test_guards import arrow_stream, load, named

X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=list("abc"))
Y = (X["a"] > 0).astype(int)
X["kind"] = pd.Categorical(np.arange(80) % 3)


def boosted_pipeline():
    columns = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["kind"]), remainder="passthrough")
    return make_pipeline(columns, ensemble.GradientBoostingClassifier(n_estimators=3))


MODELS = {
    "pipeline": ("sklearn", boosted_pipeline),
    "forest": ("sklearn", lambda: ensemble.RandomForestClassifier(3)),
    "histograms": ("sklearn", lambda: ensemble.HistGradientBoostingClassifier(max_iter=3)),
    "neighbours": ("sklearn", neighbors.KNeighborsClassifier),
    "svm": ("sklearn", svm.SVC),
    "network": ("sklearn", lambda: neural_network.MLPClassifier(3, tol=1)),
    "search": (
        "sklearn",
        lambda: model_selection.GridSearchCV(linear_model.SGDClassifier(), {"tol": [1]}, scoring="f1"),
    ),
    "xgboost": ("xgboost", lambda: xgboost.XGBClassifier(n_estimators=3, n_jobs=1, enable_categorical=True)),
    "lightgbm": ("lightgbm", lambda: lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1)),
}


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)  # A model with no `random_state` draws from numpy's global generator.


def refusal_of(value, **policy):
    with pytest.raises(UnsafePayloadError) as refusal:
        list(round_trip(value, **policy))
    return str(refusal.value)


def pasted(refusal):
    return set(yaml.safe_load(re.search(r"\[.*\]", refusal)[0]))


@pytest.mark.parametrize("name", MODELS)
def test_a_fitted_model_needs_one_preset_or_one_paste(name):
    library, make = MODELS[name]
    model = make().fit(X, Y)
    as_is = name in ("neighbours", "svm", "xgboost")  # They hold training data.
    refusal = refusal_of(model, as_is=as_is)
    assert f"preset:{library}" in refusal
    assert pasted(refusal) == set(federation.needs(model, as_is=as_is).allow)
    for allow in (pasted(refusal), {f"preset:{library}"}):
        np.testing.assert_array_equal(round_trip(model, allow=allow, as_is=as_is).predict(X), model.predict(X))


@pytest.mark.filterwarnings("ignore")
def test_no_fitted_model_carries_a_row_of_its_training_data():
    rows = np.abs(np.random.default_rng(0).normal(size=(30, 3)))
    refused, leaking = set(), set()
    for name, kind in all_estimators():
        if name.endswith(("CV", "DictionaryLearning", "SparsePCA", "TSNE")):  # These take seconds to fit.
            continue
        try:
            model = kind().fit(rows, np.arange(30) % 2)
        except (TypeError, ValueError, AttributeError):  # It needs arguments, or other data.
            continue
        try:
            content = encoded(model).data
        except FederationError as error:
            assert "holds rows of its training data" in str(error), name  # noqa: PT017
            refused.add(name)
        else:
            leaking |= {name for row in rows if row.tobytes() in content}
    # The centre of a cluster of one row is that row.
    assert leaking <= {"Birch", "BisectingKMeans", "KMeans", "MeanShift", "MiniBatchKMeans"}
    assert {"SVC", "KNeighborsClassifier", "GaussianProcessClassifier", "KernelDensity", "Isomap"} <= refused
    assert refused.isdisjoint({"LogisticRegression", "RandomForestClassifier", "KMeans", "PCA", "LinearSVC"})


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_a_booster_that_lists_unused_categories_is_refused(name):
    people = pd.DataFrame({"name": ["a", "b"] * 40 + ["secret"]}).astype("category").head(80)
    model = MODELS[name][1]().fit(people, Y)
    with pytest.raises(FederationError, match="every category.*as_is=True"):
        encoded(model)
    assert encoded(MODELS[name][1]().fit(people.apply(lambda column: column.cat.codes), Y)).data


def test_a_lightgbm_dataset_is_refused():
    with pytest.raises(FederationError, match="rows of its training data"):
        encoded(lightgbm.Dataset(X).subset([0, 1]))


class Hidden:
    def __reduce__(self):
        return make_hidden, (), {"a": 1}


def make_hidden():
    return Hidden()


def test_a_refusal_covers_every_row_and_classes_that_the_pickle_does_not_name():
    rows = [(0, Update(1.0)), *((key, key) for key in range(20_000)), (1, Colour.RED), (2, Hidden())]
    names = pasted(refusal_of(Table.from_pairs(rows)))
    assert {name.rpartition(".")[2] for name in names} == {"Update", "Colour", "Hidden", "make_hidden"}
    assert round_trip(Table.from_pairs(rows), allow=names).count() == len(list(round_trip(rows, allow=names)))
    assert pasted(refusal_of(rows, allow={f"{__name__}.Hidden"})) == names - {f"{__name__}.Hidden"}


def test_code_and_dangerous_names_are_set_apart():
    value = [Update(1.0), lambda: 1, eval]
    assert re.search(r"To allow builtins.eval is to trust.*only travel as code.*<lambda>", refusal_of(value))
    needs = federation.needs(value)
    assert (len(needs.allow), [name[-8:] for name in needs.code]) == (2, ["<lambda>"])
    assert federation.needs({"a": np.ones(3), "b": np.random.default_rng()}) == federation.Needs([], [])


@pytest.mark.parametrize(
    "forged",
    [
        Call(xgboost.Booster, None, None, "model.json"),
        Call(lightgbm.Booster, None, None, "model.txt"),
        functools.partial(np.mean, 1),
        Call(np.load, "file"),
    ],
    ids=["xgboost file", "lightgbm file", "partial", "load"],
)
def test_what_presets_leave_out(forged, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODELS["xgboost"][1]().fit(X, Y).get_booster().save_model("model.json")
    MODELS["lightgbm"][1]().fit(X, Y).booster_.save_model("model.txt")
    with pytest.raises((UnsafePayloadError, CorruptDataError)):
        round_trip(forged, allow={"preset:sklearn", "preset:xgboost", "preset:lightgbm"})


def test_one_preset_does_not_open_another():
    assert "preset:xgboost" in refusal_of(MODELS["xgboost"][1]().fit(X, Y), allow={"preset:sklearn"}, as_is=True)


def test_paths_and_namespaces():
    value = [PurePosixPath("/a/b"), PureWindowsPath("C:\\a"), SimpleNamespace(rate=0.1, inner=SimpleNamespace())]
    assert round_trip(value) == value
    assert "pathlib" in refusal_of(Path("a"))
    with_pointer = SimpleNamespace(__array_interface__={"data": (8, False)})
    assert "types.SimpleNamespace" in refusal_of(with_pointer)
    assert round_trip(with_pointer, allow={"types.SimpleNamespace"}) == with_pointer


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_generators_go_on_where_they_were(kind):
    generator = np.random.Generator(getattr(np.random, kind)([1, 2]))
    legacy = np.random.RandomState(3 if kind == "MT19937" else getattr(np.random, kind)(3))
    generator.integers(9, size=3, dtype=np.uint32), generator.spawn(1), legacy.normal()
    theirs, their_legacy = round_trip([generator, legacy])
    assert [theirs.random(), theirs.spawn(1)[0].random()] == [generator.random(), generator.spawn(1)[0].random()]
    assert their_legacy.normal(size=3).tolist() == legacy.normal(size=3).tolist()


@pytest.mark.parametrize("position", [-1, 625])
def test_a_generators_position_is_checked(position):
    state = np.random.MT19937(1).state
    state["state"]["pos"] = position
    with pytest.raises(CorruptDataError, match="random generator"):
        round_trip(Call(set_state, np.random.MT19937(1), state))


def test_polars_frames_and_series():
    frame = pl.DataFrame({"": [1, None], "text": ["a", None], "items": [[1.5], []], "parts": [{"a": 1}, None]})
    frame = frame.with_columns(
        kind=pl.col("text").cast(pl.Categorical),
        scale=pl.col("text").cast(pl.Enum(["b", "a"])),
        at=pl.col("").cast(pl.Datetime("ms", "Europe/Paris")),
        price=pl.col("").cast(pl.Decimal(9, 2)),
    )
    for each in (frame, frame.clear(), pl.DataFrame()):
        assert_frame_equal(round_trip(each, as_is=True), each)
    for series in frame:
        assert_series_equal(round_trip(series, as_is=series.name == "scale"), series)


def test_polars_data_that_arrow_cannot_check_needs_allowing():
    wide = pl.Series("id", [1 << 100, None], pl.Int128)
    assert "polars.series.series.Series" in refusal_of(wide)
    assert_series_equal(round_trip(wide, allow={"polars.series.series.Series"}), wide)
    field = pa.field("a", pa.binary(8), metadata={"ARROW:extension:name": "_POLARS_PYTHON_OBJECT"})
    forged = arrow_stream(pa.table([pa.array([{"a": bytes(8)}], pa.struct([field]))], ["outer"]))
    assert "DataFrame" in refusal_of(Call(set_state, pl.DataFrame(), forged))


DEEP = 200_000
NEW_DEQUE = b"h\x00N\x85R"
DEQUES = named("federation.codec.libraries.python", "build_deque") + b"\x940"
NESTINGS = {
    "tuple as a key": b"}N" + b"\x85" * DEEP + b"Ns",
    "marked tuples": b"(" * DEEP + b"t" * DEEP,
    "padded tuples": b"N" + b"K\x01K\x02\x87" * DEEP,
    "lists": b"]" * DEEP + b"a" * (DEEP - 1),
    "dicts": b"}N" * DEEP + b"N" + b"s" * DEEP,
    "through the memo": b"N\x94" + b"".join(b"0j" + at.to_bytes(4, "little") + b"\x85\x94" for at in range(DEEP)),
    "deques": DEQUES + NEW_DEQUE * DEEP + b"a" * (DEEP - 1),
    "deques from the top": DEQUES
    + NEW_DEQUE
    + b"\x94"
    + b"".join(b"j" + at.to_bytes(4, "little") + NEW_DEQUE + b"\x94a0" for at in range(1, DEEP)),
    "object arrays": named("federation.codec.libraries.numpy", "build_object_array")
    + b"\x94"
    + b"h\x00(\x8c\x02|OK\x01\x85\x89]" * 4000
    + b"N"
    + b"atR" * 4000,
    "slices": named("builtins", "slice") + b"\x94" + b"h\x00" * DEEP + b"N" + b"\x85R" * DEEP,
}


@pytest.mark.parametrize("name", NESTINGS)
def test_deep_nesting_is_refused(name):
    with pytest.raises(LimitError, match="nested more than 10,000 deep"):
        load(b"\x80\x05" + NESTINGS[name] + b".")


def test_the_deepest_that_passes_can_be_hashed_and_freed():
    """In a process of its own, which a failure would end."""
    script = f"""
from tests.codec.test_guards import load, named
assert len(load(b"}}N" + b"\\x85" * {MAX_DEPTH - 1} + b"Ns.")) == 1
array = named("federation.codec.libraries.numpy", "build_object_array") + b"\\x94"
levels = {MAX_DEPTH // (CALL_LEVELS + 2) - 1}
load(array + b"h\\x00(\\x8c\\x02|OK\\x01\\x85\\x89]" * levels + b"N" + b"atR" * levels + b".")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_wide_and_circular_values_are_not_taken_for_deep():
    parent = {"children": []}
    parent["children"] += [{"parent": parent, "at": (at, (at, str(at))), "own": deque([at])} for at in range(15_000)]
    received = round_trip(parent)
    assert received["children"][-1]["parent"] is received
    assert received["children"][-1]["at"] == (14_999, (14_999, "14999"))


def test_a_sender_is_told_of_deep_nesting_too():
    with pytest.raises(TypeError, match="nested too deeply"):
        encoded(functools.reduce(lambda inner, _: [inner], range(DEEP), []))


@pytest.mark.parametrize("name", ["builtins.eval", "posix.system", "pickle.loads", "numpy.ndarray", "_io.open"])
def test_entries_that_give_everything_away(name):
    assert risk_of(name)
    assert not risk_of(f"mypackage.{name}")
