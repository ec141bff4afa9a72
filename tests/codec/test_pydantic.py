"""Generic models, whose classes pydantic makes as they are needed."""

import dataclasses
import datetime as dt
import typing
from functools import partial
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, TypeVar

import numpy as np
import polars as pl
import pytest
from pydantic import BaseModel, Field, PositiveInt

from federation import CorruptDataError, Table, UnsafePayloadError, needs
from federation.codec.libraries.generics import build_alias
from federation.codec.libraries.pydantic import build_model
from tests.codec.helpers import Call, encoded, likeness, round_trip

T = TypeVar("T")


class Reply(BaseModel, Generic[T]):
    content: T


class Score(BaseModel):
    loss: float


class Count(Reply[int]):
    pass


REPLY, SCORE = f"{__name__}.Reply", f"{__name__}.Score"


@pytest.mark.parametrize(
    ("argument", "content", "names"),
    [
        *((argument, 1, [REPLY]) for argument in (int, Any, int | None, Literal[1, "a"])),
        (None, None, [REPLY]),
        (dt.date, dt.date(2027, 1, 2), [REPLY]),
        (dict[str, list[float]], {"a": [1.5]}, [REPLY]),
        (tuple[int, ...], (1, 2), [REPLY]),
        (tuple[()], (), [REPLY]),
        (Reply[str], {"content": "a"}, [REPLY]),
        (list[Score], [{"loss": 1}], [REPLY, SCORE]),
        (list[Score], [], [REPLY, SCORE]),
    ],
)
def test_a_generic_model_arrives_once_its_classes_are_allowed(argument, content, names):
    reply = Reply[argument](content=content)
    assert (needs(reply).allow, needs(reply).code) == (names, [])
    with pytest.raises(UnsafePayloadError, match=f"holds {names[-1]}, which is not allowed"):
        round_trip(reply, allow=set(names[:-1]))
    for policy in {"allow": set(names)}, {"trust_code": True}:
        received, kind, rows = encoded([reply, type(reply), Table.from_pairs({1: reply})], code=False).decoded(**policy)
        assert (received, type(received), kind, list(rows)) == (reply, type(reply), type(reply), [(1, reply)])
        assert likeness(received) == likeness(reply)


def test_the_older_spellings_are_kept():
    older = [typing.List, typing.List[int], typing.Dict[str, list[int]], typing.Tuple[()], typing.Tuple[int, ...]]  # noqa: UP006
    kinds = [Reply[each] for each in (*older, typing.Counter[str], typing.Optional[typing.Sequence[int]])]  # noqa: UP045
    assert round_trip(kinds, allow={REPLY}) == kinds


class Holder(BaseModel, Generic[T], arbitrary_types_allowed=True):
    content: T


@pytest.mark.parametrize(
    "content",
    [SimpleNamespace(), PurePosixPath(), pl.DataFrame(), pl.Series(), np.random.default_rng(), np.random.PCG64()],
    ids=type,
)
def test_an_argument_is_never_a_stand_in(content):
    holder, name = Holder[type(content)](content=content), f"{__name__}.Holder"
    assert needs(holder).allow == [name]
    assert type(round_trip(holder, allow={name})) is type(holder)


def test_a_preset_does_not_let_in_a_checked_class_as_an_argument():
    with pytest.raises(UnsafePayloadError, match=r"functools\.partial, which is not allowed"):
        round_trip(Holder[partial], allow={f"{__name__}.Holder", "preset:sklearn"})


def test_a_subclass_has_a_name_of_its_own():
    assert needs(Count(content=1)).allow == [f"{__name__}.Count"]
    with pytest.raises(UnsafePayloadError, match="Count"):
        round_trip(Count(content=1), allow={REPLY})


@pytest.mark.parametrize("argument", [Annotated[int, Field(gt=0)], PositiveInt])
def test_an_argument_that_may_hold_anything_needs_trust(argument):
    found = needs(reply := Reply[argument](content=1))
    assert (found.code, "_operator.getitem" in found.allow) == (["_operator.getitem"], False)
    with pytest.raises(UnsafePayloadError, match="getitem, which can only travel as code"):
        round_trip(reply, allow=set(found.allow))
    assert round_trip(reply, trust_code=True) == reply


@pytest.mark.parametrize(
    "forged",
    [
        Call(build_model, Reply, ("1 / 0",)),
        Call(build_model, Reply, (("list", ("1 / 0",)),)),
        Call(build_model, Reply, (("Union", ("int", "1 / 0")),)),
        Call(build_model, Reply, (("Literal", (range(3),)),)),
        Call(build_model, Reply, (("typing.List", ("1 / 0",)),)),
        Call(build_model, Reply, (("numpy.random._pickle.__generator_ctor", None),)),
        Call(build_model, {(int,): 1}, (("int", None),)),
    ],
)
def test_nothing_of_a_peers_is_evaluated(forged):
    with pytest.raises(CorruptDataError, match="malformed generic model"):
        round_trip(forged, allow={REPLY, "builtins.int"})


def test_any_other_class_with_arguments_in_its_name_needs_trust(monkeypatch):
    """As those of pydantic 1 have."""
    monkeypatch.setitem(globals(), "Box[int, str]", kind := type("Box[int, str]", (), {}))
    assert (needs(kind()).allow, needs(kind()).code) == ([], [f"{__name__}.Box[int, str]"])
    with pytest.raises(UnsafePayloadError, match=r"Box\[int, str\], which can only travel as code"):
        round_trip(kind())
    assert type(round_trip(kind(), trust_code=True)) is kind


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


@pytest.mark.parametrize("argument", [int, dict[str, float | None], Box[list[Box[str]]]])
def test_a_plain_generic_class_needs_only_its_own_entry(argument):
    box, name = Box[argument](1), f"{__name__}.Box"
    assert needs(box).allow == [name]
    received = round_trip(box, allow={name})
    assert (received, received.__orig_class__) == (box, Box[argument])
    with pytest.raises(CorruptDataError, match="malformed generic model"):
        round_trip(Call(build_alias, Box, ("1 / 0",)), allow={name})
