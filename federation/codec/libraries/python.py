"""The standard library's data, where its own pickle names a general constructor or sets state; and `Party`."""

import builtins
import re
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import PurePosixPath as PurePosixPath
from pathlib import PureWindowsPath as PureWindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from federation.codec.libraries import Reducer, require
from federation.codec.policy import not_allowed
from federation.errors import UnsafePayloadError
from federation.party import Party

_FACTORIES = {
    factory.__name__: factory
    for factory in (
        bool,
        bytes,
        complex,
        dict,
        float,
        frozenset,
        int,
        list,
        set,
        str,
        tuple,
        Counter,
        OrderedDict,
        deque,
    )
}
_FROZEN_DICT: Any = getattr(builtins, "frozendict", None)
ZONE_KEY = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)


def reducer_for(kind: type) -> Reducer | None:
    return _REDUCERS.get(kind)


def build_counter() -> Counter[Any]:
    return Counter()


def build_deque(limit: int | None) -> deque[Any]:
    return deque(maxlen=limit)


def _reduce_default_dict(mapping: defaultdict[Any, Any]) -> Any:
    # By name, since a pickle that held `list` itself could call it.
    names = (name for name, factory in _FACTORIES.items() if factory is mapping.default_factory)
    return build_default_dict, (next(names, mapping.default_factory),), None, None, iter(mapping.items())


def build_default_dict(factory: Any) -> defaultdict[Any, Any]:
    return defaultdict(_FACTORIES[factory] if type(factory) is str else factory)


def _reduce_ordered_dict(mapping: OrderedDict[Any, Any]) -> Any:
    if vars(mapping).keys() - {"_metadata"}:
        return NotImplemented
    return build_ordered_dict, (vars(mapping).get("_metadata"),), None, None, iter(mapping.items())


def build_ordered_dict(metadata: Any) -> OrderedDict[Any, Any]:
    """A torch state dict keeps its modules' versions in `_metadata`."""
    mapping: OrderedDict[Any, Any] = OrderedDict()
    if metadata is not None:
        vars(mapping)["_metadata"] = metadata
    return mapping


def build_frozen_dict(items: dict[Any, Any]) -> Any:
    require(type(items) is dict, "frozendict")
    if _FROZEN_DICT is None:
        raise UnsafePayloadError("the value holds a frozendict, which needs Python 3.15 here; have it sent as a dict")
    return _FROZEN_DICT(items)


def build_fraction(numerator: int, denominator: int) -> Fraction:
    require(type(numerator) is type(denominator) is int, "fraction")
    return Fraction(numerator, denominator)


def build_uuid(number: int) -> UUID:
    require(type(number) is int, "UUID")
    return UUID(int=number)


def _reduce_zone(zone: ZoneInfo) -> Any:
    return (build_zone, (zone.key,)) if zone.key else NotImplemented


def build_zone(key: str) -> ZoneInfo:
    require(ZONE_KEY.fullmatch(key), "time zone")
    return ZoneInfo(key)


def empty_namespace() -> SimpleNamespace:
    return SimpleNamespace()


def set_namespace(namespace: SimpleNamespace, attributes: dict[str, Any]) -> None:
    """Libraries act on attributes such as `__array_interface__`, which holds a pointer."""
    require(type(attributes) is dict and all(type(name) is str for name in attributes), "namespace")
    if any(name.startswith("_") for name in attributes):
        raise not_allowed("types", "SimpleNamespace")
    vars(namespace).update(attributes)


def build_party(role: str, party_id: str) -> Party:
    require(type(role) is type(party_id) is str, "party")
    return Party(role, party_id)


_REDUCERS: dict[type, Reducer] = {
    Counter: lambda counter: (build_counter, (), None, None, iter(counter.items())),
    deque: lambda items: (build_deque, (items.maxlen,), None, iter(items)),
    defaultdict: _reduce_default_dict,
    OrderedDict: _reduce_ordered_dict,
    _FROZEN_DICT: lambda mapping: (build_frozen_dict, (dict(mapping),)),
    Fraction: lambda fraction: (build_fraction, (int(fraction.numerator), int(fraction.denominator))),
    UUID: lambda uuid: (build_uuid, (uuid.int,)),
    ZoneInfo: _reduce_zone,
    Party: lambda party: (build_party, (str(party.role), party.party_id)),
}
