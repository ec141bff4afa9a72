"""The keys, shapes and dtypes of a value that is summed, apart from its numbers."""

import hashlib
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from federation.errors import CorruptDataError, EncodingError, LimitError

MOST_LEAVES = 65_536
"""Each takes some hundred bytes, however small it is."""
_DEEPEST = 100

_NARROW = "float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
_INTEGERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
REALS = dict.fromkeys(f"{_NARROW} float32 complex64".split(), "float32")
REALS |= {"float64": "float64", "complex128": "float64"} | {name: name for name in _INTEGERS.split()}
"""For each dtype that can be summed, numpy's for its numbers. A complex one is two of those."""
_ADDED = _NARROW.split()[1:]
"""numpy has these only with ml_dtypes."""

Key = str | int
Path = tuple[Key, ...]


class _Node(msgspec.Struct, array_like=True, frozen=True, tag=True):
    pass


class Array(_Node, frozen=True):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    library: Literal["numpy", "torch"]

    def __post_init__(self) -> None:
        if self.dtype not in REALS:
            raise ValueError

    @property
    def size(self) -> int:
        """In real numbers."""
        return math.prod(self.shape) * (2 if self.dtype.startswith("complex") else 1)

    @property
    def is_integer(self) -> bool:
        return not REALS[self.dtype].startswith("float")

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Number(_Node, frozen=True):
    """An int at one site may be a float at another."""

    def __str__(self) -> str:
        return "a number"


class _Items(_Node, frozen=True):
    kind: Literal["dict", "list", "tuple"]
    items: "list[tuple[Key, Node]]"


Leaf = Array | Number
Node = Array | Number | _Items | None
_decoder: msgspec.msgpack.Decoder[Node] = msgspec.msgpack.Decoder(Node)


class Layout:
    """Its leaves are in the order of their keys, so that a dict's own order does not matter."""

    def __init__(self, root: Node) -> None:
        self._root = root
        ends = list(_ends(root, ()))
        self.leaves = {path: _available(end) for path, end in ends if end is not None}
        self._described = {path: str(end or "empty") for path, end in ends}
        self.encoded = msgspec.msgpack.encode(root)
        self.digest = hashlib.sha256(msgspec.msgpack.encode([len(ends), *self._described.items()])).digest()

    @classmethod
    def decode(cls, encoded: bytes) -> "Layout":
        try:
            return cls(_decoder.decode(encoded))
        except (msgspec.DecodeError, RecursionError):
            raise CorruptDataError("its keys and shapes are malformed") from None

    def build(self, values: Sequence[Any]) -> Any:
        """With one for each leaf."""
        return _built(self._root, (), dict(zip(self.leaves, values, strict=True)))

    def difference_from(self, other: "Layout") -> str:
        for path in self._described | other._described:
            ours, theirs = (each._described.get(path, "missing") for each in (self, other))
            if ours != theirs:
                return f"{name_of(path)} is {ours} here, and {theirs} in the sum"
        return ""


def _available(leaf: Leaf) -> Leaf:
    """An arbiter needs no ml_dtypes. Without it, the mean stays in the float32 in which it is worked out."""
    if isinstance(leaf, Array) and leaf.library == "numpy" and leaf.dtype in _ADDED:
        try:
            import_module("ml_dtypes")  # From then on, numpy knows its dtypes by name.
        except ImportError:
            return Array(REALS[leaf.dtype], leaf.shape, leaf.library)
    return leaf


def take_apart(value: Any) -> tuple[Layout, list[Any]]:
    """With what each leaf holds."""
    found: dict[Path, Any] = {}
    try:
        layout = Layout(_described(value, (), found))
    except (OverflowError, UnicodeEncodeError):
        raise EncodingError("a key must be text, or a whole number of up to 64 bits") from None
    if not found:
        raise EncodingError("the value holds no array, tensor or number")
    return layout, [found[path] for path in layout.leaves]


def name_of(path: Path) -> str:
    return "the value" + "".join(f"[{key!r:.120}]" for key in path)


def _described(value: Any, path: Path, found: dict[Path, Any]) -> Node:
    if value is None:
        return None
    if isinstance(value, Mapping | list | tuple):
        if len(path) == _DEEPEST:
            raise LimitError(f"the value is nested more than {_DEEPEST} deep, or holds itself")
        pairs = ((_key(key), each) for key, each in value.items()) if isinstance(value, Mapping) else enumerate(value)
        items = [(key, _described(each, (*path, key), found)) for key, each in pairs]
        return _Items("dict" if isinstance(value, Mapping) else "list" if isinstance(value, list) else "tuple", items)
    if len(found) == MOST_LEAVES:
        raise LimitError(f"the value has more than {MOST_LEAVES:,} arrays and numbers; put its numbers in an array")
    leaf, found[path] = _leaf(value, path)
    return leaf


def _key(key: object) -> Key:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise EncodingError(f"a key must be text or a whole number, not {type(key).__name__}")


def _leaf(value: Any, path: Path) -> tuple[Leaf, Any]:
    what, torch = f"of type {type(value).__name__}", sys.modules.get("torch")
    if isinstance(value, int | np.integer | np.bool_):
        return Number(), int(value)
    if isinstance(value, float | np.floating) or (isinstance(value, np.generic) and value.dtype.name in _ADDED):
        return Number(), float(value)
    is_jax = (jax := sys.modules.get("jax")) and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if is_jax or (isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)):
        if (dtype := value.dtype.name) in REALS:
            return Array(dtype, value.shape, "numpy"), np.asarray(value)
        what = f"an array of {dtype}"
    if torch and isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested)
        if (dtype := str(value.dtype).removeprefix("torch.")) in REALS and is_dense:
            return Array(dtype, tuple(value.shape), "torch"), value.detach()
        what = f"a tensor of {dtype}" if is_dense else "a tensor that is not dense"
    raise EncodingError(
        f"{name_of(path)} is {what}; a sum takes numbers, numpy's and jax's arrays and torch's dense tensors"
    )


def _ends(node: Node, path: Path) -> Iterator[tuple[Path, Leaf | None]]:
    """None also stands for an empty container."""
    if isinstance(node, _Items) and node.items:
        for key, each in sorted(node.items, key=lambda item: (isinstance(item[0], str), item[0])):
            yield from _ends(each, (*path, key))
    else:
        yield path, None if isinstance(node, _Items) else node


def _built(node: Node, path: Path, values: Mapping[Path, Any]) -> Any:
    if not isinstance(node, _Items):
        return None if node is None else values[path]
    items = {key: _built(each, (*path, key), values) for key, each in node.items}
    return items if node.kind == "dict" else list(items.values()) if node.kind == "list" else tuple(items.values())
