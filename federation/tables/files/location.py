"""Paths on any of pyarrow's file systems."""

from __future__ import annotations

import io
import os
import posixpath
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from federation.errors import ConfigError

AnyPath = str | os.PathLike[str]
FolderValues = dict[str, str | None]
"""What folders such as `year=2024` say of a file's rows. Only those below the path that was given count."""

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"^[._]|^~\$|\.lineidx(\.8b)?$")
"""Hidden files, markers such as Spark's `_SUCCESS`, Excel's lock files, and TSV indexes."""


@dataclass(frozen=True)
class Location:
    system: fs.FileSystem
    path: str

    @classmethod
    def of(cls, path: AnyPath) -> Location:
        text = os.fspath(path)
        if "://" not in text:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        try:
            system, inner = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError, ValueError, ImportError):  # Their text may quote a password.
            raise ConfigError(f"pyarrow.fs cannot open this {text.partition('://')[0]}:// URI") from None
        return cls(system, inner.rstrip("/"))

    def __str__(self) -> str:
        return self.path

    def at(self, path: str) -> Location:
        return Location(self.system, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    @property
    def is_file(self) -> bool:
        return bool(self.system.get_file_info(self.path).is_file)

    @property
    def is_folder(self) -> bool:
        return bool(self.system.get_file_info(self.path).type == fs.FileType.Directory)

    def version(self) -> tuple[int | None, int | None]:
        info = self.system.get_file_info(self.path)
        return info.size, info.mtime_ns

    def children(self) -> list[Location]:
        found = self.system.get_file_info(fs.FileSelector(self.path)) if self.is_folder else []
        return [self.at(info.path) for info in found]

    def open(self) -> IO[bytes]:
        if self.is_local:
            return open(self.path, "rb")
        return io.BufferedReader(self.system.open_input_file(self.path), 1 << 20)

    def draft(self) -> Location:
        """A name beside this one that readers skip."""
        return self.at(posixpath.join(posixpath.dirname(self.path), f".{secrets.token_hex(8)}.tmp"))

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        """The file takes its name only once the block ends well."""
        draft = self.draft()
        try:
            with self.system.open_output_stream(draft.path, compression=None, buffer_size=1 << 20) as file:
                yield file
            self.system.move(draft.path, self.path)
        except BaseException:
            with suppress(OSError):
                self.system.delete_file(draft.path)
            raise


def find_files(paths: AnyPath | Iterable[AnyPath]) -> list[tuple[Location, FolderValues]]:
    """Sorted, and each once."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = {file.path: (file, values) for each in given for file, values in _expand(os.fspath(each))}
    if not found:
        raise ConfigError("Table.read needs at least one path")
    return [found[path] for path in sorted(found)]


def _expand(text: str) -> list[tuple[Location, FolderValues]]:
    if not text:
        raise ConfigError("Table.read was given an empty path")
    location = Location.of(text)
    if location.is_file or location.is_folder:  # A real name may hold commas and brackets.
        root, matches = location, [location]
    elif "," in text:
        return [file for pattern in text.split(",") for file in _expand(pattern.strip())]
    else:
        root, matches = _root_of(location), _glob(location)
    is_deep = "**" in location.path.removeprefix(root.path).split("/")
    if not (files := [file for match in matches for file in _files_in(match, is_deep)]):
        raise ConfigError(f"{location}: no such file, or no data files there")
    return [(file, _folder_values(file.path.removeprefix(root.path))) for file in files]


def _root_of(pattern: Location) -> Location:
    """Its part before the first wildcard."""
    while _WILDCARD.search(pattern.path) and not pattern.is_folder:
        pattern = pattern.at(posixpath.dirname(pattern.path))
    return pattern


def _glob(pattern: Location) -> list[Location]:
    if pattern.is_folder or not _WILDCARD.search(pattern.path):
        return [pattern] if pattern.is_file or pattern.is_folder else []
    parent, name = posixpath.split(pattern.path)
    folders = _glob(pattern.at(parent))
    if name == "**":
        return [each for folder in folders for each in _folders_from(folder)]
    children = (child for folder in folders for child in _data_in(folder))
    return [child for child in children if fnmatchcase(posixpath.basename(child.path), name)]


def _folders_from(location: Location) -> list[Location]:
    if not location.is_folder:
        return []
    return [location, *(folder for child in _data_in(location) for folder in _folders_from(child))]


def _data_in(folder: Location) -> list[Location]:
    return [child for child in folder.children() if not _NOT_DATA.search(posixpath.basename(child.path))]


def _files_in(location: Location, is_deep: bool) -> list[Location]:
    if not location.is_folder:
        return [location]
    children = _data_in(location)
    if not is_deep and any(child.is_folder and "=" not in posixpath.basename(child.path) for child in children):
        raise ConfigError(
            f"{location} has subfolders that are not partitions such as year=2024; "
            f"to read their files too, give a glob such as {location}/**"
        )
    return [file for child in children for file in _files_in(child, is_deep)]


def _folder_values(relative_path: str) -> FolderValues:
    folders = (name.partition("=") for name in relative_path.split("/")[:-1])
    return {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, sign, text in folders if key and sign}
