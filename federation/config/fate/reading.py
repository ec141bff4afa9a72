"""Reads FATE's files into sections that remember which of their settings were used."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from federation.config import values
from federation.config.sources import Node, literal, merge, read_file, read_mapping
from federation.errors import ConfigError

T = TypeVar("T")


class Section:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.entries = values.mapping_of(lambda item: item)(node)
        self._used: set[str] = set()

    def mark_used(self, key: str) -> None:
        self._used.add(key)

    def take(self, key: str, parse: values.Parser[T]) -> T | None:
        self.mark_used(key)
        return parse(self.entries[key]) if key in self.entries else None

    def require(self, key: str, parse: values.Parser[T]) -> T:
        if (value := self.take(key, parse)) is None:
            raise self.node.child(key).error("is required")
        return value

    def section(self, key: str) -> Section:
        return self.take(key, Section) or Section(self.node.child(key, {}))

    def overridden_by(self, other: Section) -> Section:
        return Section(replace(self.node, value=merge(self.node, other.node).value))

    def unused(self) -> Iterator[Node]:
        for key, node in self.entries.items():
            if key not in self._used:
                yield from Section(node).unused() if isinstance(node.value, dict) else [node]


def read(source: object, name: str) -> Section:
    """`source` is a path, or a mapping that errors call `name`."""
    if isinstance(source, Mapping):
        tree = read_mapping(source, name)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        tree = _read_json(path) if path.suffix.lower() == ".json" else read_file(path)
    else:
        raise ConfigError(f"{name} must be a mapping or a path, not {type(source).__name__}")
    return Section(_as_fate_means_it(tree))


def _read_json(path: Path) -> Node:
    """JSON is not quite YAML: it may be indented with tabs."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: line {error.lineno} is not valid JSON: {error.msg}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path}: is nested too deeply") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected a JSON object")
    return read_mapping(document, str(path))


def _as_fate_means_it(node: Node) -> Node:
    """An empty value is an absent one, and text stands for itself."""
    value: Any = node.value
    if isinstance(value, dict):
        value = {key: _as_fate_means_it(item) for key, item in value.items() if item.value not in (None, "")}
    elif isinstance(value, list):
        value = list(map(_as_fate_means_it, value))
    elif isinstance(value, str | os.PathLike):
        value = literal(os.fspath(value))
    return replace(node, value=value)
