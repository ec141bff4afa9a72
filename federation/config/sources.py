"""Reads party files and mappings into one tree, in which each value remembers where it was written."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from federation.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
_MAX_EXPANDED_BYTES, _BYTES_PER_VALUE = 2 * MAX_FILE_BYTES, 16
_MAX_DEPTH = 64
_LONGEST_KEY_SHOWN, _LONGEST_PROBLEM_SHOWN = 200, 1000
BASE = "_base_"
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")
_SYNTAX_ADVICE = {
    r"'\t'": "use spaces, not tabs",
    "but got '{'": "inside {} or [], put quotes around a value that holds ${VAR}",
    "mapping values are not allowed": "check the indentation, and write a party with no space, as in guest:9999",
}


@dataclass(frozen=True)
class Node:
    value: Any
    """A scalar, a list of nodes, or a dict of nodes."""
    origin: str
    folder: Path
    """What a relative path in this value is relative to."""
    key: str = ""

    def error(self, problem: str) -> ConfigError:
        if len(problem) > _LONGEST_PROBLEM_SHOWN:
            problem = f"{problem[:_LONGEST_PROBLEM_SHOWN]}..."
        return ConfigError(": ".join(filter(None, [self.origin, self.key, problem])))

    def child(self, key: str, value: Any = None) -> Node:
        return replace(self, value=value, key=f"{self.key}.{key}".strip(".")[:_LONGEST_KEY_SHOWN])

    def text(self) -> str:
        """The scalar as text, with `${VAR}` filled in. `$${VAR}` stands for itself."""
        if self.value is None or isinstance(self.value, list | dict):
            raise self.error("expected a single value")
        template = str(self.value)
        login = range(template.find("://"), template.rfind("@")) if "://" in template else range(0)

        def fill(match: re.Match[str]) -> str:
            escaped, variable = match.groups()
            if escaped:
                return match[0][1:]
            if variable not in os.environ:
                raise self.error(f"the environment variable {variable} is not set")
            # Inside a URL's login, a password's @ or / must not end the login.
            return quote(os.environ[variable], safe=":") if match.start() in login else os.environ[variable]

        return _VARIABLE.sub(fill, template)


def literal(text: str) -> str:
    """What to write so that `Node.text` gives back exactly this."""
    return re.sub(r"\$\{\w+\}", r"$\g<0>", text)


def read_file(path: Path, children: tuple[Path, ...] = ()) -> Node:
    if os.path.realpath(path) in map(os.path.realpath, children):
        raise ConfigError(f"{path}: {BASE} forms a cycle: {' -> '.join(map(str, (*children, path)))}")
    if len(children) > _MAX_DEPTH:
        raise ConfigError(f"{children[0]}: {BASE} leads through more than {_MAX_DEPTH} files")
    root = Node({}, str(path), path.absolute().parent)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        named_by = f" (the {BASE} of {children[-1]})" if children else ""
        raise root.error(f"cannot be read{named_by}: {error.strerror}") from None
    return _with_base(read_content(content, root), (*children, path))


def read_content(content: bytes, root: Node) -> Node:
    if len(content) > MAX_FILE_BYTES:
        raise root.error("a party file holds at most 1 MiB")
    try:
        try:
            _refuse_if_crowded(content, root, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
        except yaml.YAMLError:  # libyaml is the faster, but refuses some files that PyYAML reads.
            _refuse_if_crowded(content, root, yaml.SafeLoader)
        document = _compose(content)
        if document and _expanded_bytes(document, {}) > _MAX_EXPANDED_BYTES:
            raise root.error("is too large once its aliases (*name) are written out")
        return _from_yaml(document, root) if document else root
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "".join(f"; {advice}" for sign, advice in _SYNTAX_ADVICE.items() if sign in str(error.problem))
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint = "; the file holds no-break spaces, as from a web page, which must become plain ones"
        raise root.error(f"line {line} is not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise root.error("is not text; save it as UTF-8") from None
    except RecursionError:
        raise root.error("an alias (*name) holds itself, or aliases are nested too deeply") from None


def read_mapping(mapping: Mapping[str, Any], origin: str) -> Node:
    root = Node(None, origin, Path.cwd())
    try:
        return _with_base(_from_python(mapping, root), ())
    except RecursionError:
        raise root.error("is nested too deeply, or holds itself") from None


def merge(parent: Node, child: Node) -> Node:
    """Mappings merge; the child's scalars and lists replace the parent's."""
    if not (isinstance(parent.value, dict) and isinstance(child.value, dict)):
        return child
    merged = dict(parent.value)
    for key, node in child.value.items():
        merged[key] = merge(merged[key], node) if key in merged else node
    return replace(child, value=merged)


def _with_base(tree: Node, children: tuple[Path, ...]) -> Node:
    if not isinstance(tree.value, dict):
        raise tree.error("expected keys and values, such as `session: my-job`")
    base = tree.value.pop(BASE, None)
    if base is None:
        return tree
    return merge(read_file(base.folder / os.path.expanduser(base.text()), children), tree)


@lru_cache(4)
def _compose(content: bytes) -> yaml.Node | None:
    """It takes most of the time of a `reload`, which seldom finds a file changed."""
    document: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    return document


def _refuse_if_crowded(content: bytes, root: Node, loader: Any) -> None:
    """Before any of it is built, which takes far more time and memory."""
    size = depth = 0
    for event in yaml.parse(content, loader):
        if isinstance(event, yaml.NodeEvent):
            size += _BYTES_PER_VALUE + len(getattr(event, "value", ""))
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if size > _MAX_EXPANDED_BYTES:
            raise root.error("holds too many values; a party file has room for about 100,000 short ones")
        if depth > _MAX_DEPTH:
            raise root.error(f"is nested too deeply; a party file has at most {_MAX_DEPTH} levels")


def _expanded_bytes(element: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """An alias is the same element again, so each is measured once, however often it is repeated."""
    if element not in known:
        if isinstance(element, yaml.ScalarNode):
            content = len(element.value)
        else:
            parts = chain.from_iterable(element.value) if isinstance(element, yaml.MappingNode) else element.value
            content = sum(_expanded_bytes(part, known) for part in parts)
        known[element] = _BYTES_PER_VALUE + content
    return known[element]


def _from_yaml(element: yaml.Node, place: Node) -> Node:
    """Scalars stay text, so that YAML does not read the id 0010 as eight."""
    if isinstance(element, yaml.SequenceNode):
        items = [_from_yaml(item, place.child(str(index))) for index, item in enumerate(element.value)]
        return replace(place, value=items)
    if isinstance(element, yaml.MappingNode):
        entries: dict[str, Node] = {}
        for key, item in element.value:
            name, line = key.value, key.start_mark.line + 1
            # Such a key is not repeated, since it may be a URL with its password.
            if not isinstance(name, str) or "://" in name:
                raise place.error(f"line {line} needs a key, a colon and a space before its value")
            if name in entries:
                raise place.child(name).error(f"is given twice; see line {line}")
            entries[name] = _from_yaml(item, place.child(name))
        return replace(place, value=entries)
    return replace(place, value=None if element.tag.endswith(":null") else element.value)


def _from_python(value: Any, place: Node) -> Node:
    if isinstance(value, Mapping):
        value = {str(key): _from_python(item, place.child(str(key))) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [_from_python(item, place.child(str(index))) for index, item in enumerate(value)]
    return replace(place, value=value)
