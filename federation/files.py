"""A file or a folder as a value. It travels as a listing, and a table of `(place in the listing, bytes)`."""

import errno
import hashlib
import os
import stat
import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

from federation.codec.contents import FileSummary
from federation.codec.layout import PairsEntry, StreamWriter
from federation.codec.libraries import require
from federation.codec.rows import Pair, write_pairs
from federation.errors import ConfigError, LimitError
from federation.tables import Table
from federation.tables.pairs import PairSource
from federation.tables.source import Partitioner, RowRange

_CHUNK_BYTES = 1 << 20
_MAX_DEPTH = 100


class Files:
    """A file, or a folder with all that is in it. It is read while it is sent, so it may be larger than memory."""

    def __init__(self, path: str | os.PathLike[str], *, follow_links: bool = False) -> None:
        """A link that leads out of the folder is refused, unless `follow_links` says to send what it leads to."""
        self._content: _Local | _Received = _Local(Path(path).absolute(), follow_links)
        self._content.listed()

    @property
    def is_folder(self) -> bool:
        return self._content.is_folder

    @property
    def names(self) -> list[str]:
        """The files' paths within the folder, or the one file's name."""
        return [name for name in self._content.listed()[0] if not name.endswith("/")]

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the file, or the folder's content, into `folder`. Returns the file's path, or the folder's.

        It follows no link inside `folder`, and puts nothing in place until all is written.
        """
        (listing, chunks), target = self._content.listed(), Path(folder)
        for name in listing:
            _check_place(target / name, name.endswith("/"), overwrite)
        target.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".fedbus-", dir=target, ignore_cleanup_errors=True)
        with temporary as scratch, ExitStack() as undo:
            _write(Path(scratch), listing, chunks)
            for name in listing:
                is_new = not os.path.lexists(path := target / name)
                if name.endswith("/"):
                    path.mkdir(exist_ok=True)
                else:
                    Path(scratch, name).replace(path)
                if is_new:  # It would be in the way of the next try.
                    undo.callback(path.rmdir if name.endswith("/") else path.unlink)
            undo.pop_all()
        return target if self.is_folder else target / listing[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return build_files, (self.is_folder, *self._content.listed())

    def __repr__(self) -> str:
        return f"<Files: a {'folder' if self.is_folder else 'file'}>"

    def _bytes(self) -> Iterator[bytes]:
        """Of all its files."""
        return map(itemgetter(1), _checked(*self._content.listed()))


def build_files(is_folder: bool, listing: list[str], chunks: Table) -> Files:
    """A folder's name ends in a slash, and comes before what is in it."""
    require(type(is_folder) is bool and type(listing) is list and type(chunks) is Table, "folder")
    known = {""}
    for name in listing:
        require(type(name) is str and "\0" not in name and name.count("/") <= _MAX_DEPTH, "file name")
        parent, slash, last = name.removesuffix("/").rpartition("/")
        require(last not in ("", ".", "..") and parent + slash in known and _can_be_encoded(last), "file name")
        require(not {parent + slash + last, f"{parent}{slash}{last}/"} & known, "folder")
        known.add(name)
    require(is_folder or (len(listing) == 1 and "/" not in listing[0]), "file")
    files = Files.__new__(Files)
    files._content = _Received(is_folder, tuple(listing), chunks)
    return files


class _Received:
    def __init__(self, is_folder: bool, listing: tuple[str, ...], chunks: Table) -> None:
        self.is_folder, self._listing, self._chunks = is_folder, listing, chunks

    def listed(self) -> tuple[list[str], Table]:
        return list(self._listing), Table(_ReceivedChunks(self._listing, self._chunks), partitions=1)


class _Local:
    def __init__(self, path: Path, follow_links: bool) -> None:
        self._path, self._follow_links = path, follow_links
        self.is_folder = stat.S_ISDIR(path.stat().st_mode)

    def listed(self) -> tuple[list[str], Table]:
        """As it is now."""
        root = self._path.resolve()
        paths = dict(self._walk(root, "", [root])) if self.is_folder else {self._path.name: _regular(self._path)}
        files = {place: path for place, (name, path) in enumerate(paths.items()) if not name.endswith("/")}
        return list(paths), Table(_Chunks(files), partitions=1)

    def _walk(self, folder: Path, prefix: str, outer: list[Path]) -> Iterator[tuple[str, Path]]:
        for path in sorted(folder.iterdir()):
            real = Path(os.path.realpath(path, strict=True))
            if not (self._follow_links or real.is_relative_to(outer[0])):
                problem = f"{path} is a link that leads out of the folder"
                raise ConfigError(f"{problem}; to send what it leads to, give follow_links=True")
            if not real.is_dir():
                yield prefix + path.name, _regular(path)
            elif real in outer:
                raise ConfigError(f"{path} is a link to a folder that holds it")
            elif len(outer) > _MAX_DEPTH:
                raise LimitError(f"{self._path} has folders more than {_MAX_DEPTH} deep")
            else:
                yield f"{prefix}{path.name}/", path
                yield from self._walk(path, f"{prefix}{path.name}/", [*outer, real])


class FileChunks(PairSource):
    """Rows of bytes that are read from files. Each file's hash is noted for the audit log."""

    @abstractmethod
    def read(self, summaries: list[FileSummary]) -> Iterator[Pair]: ...

    def columns(self) -> None:
        return None

    def rows(self, span: RowRange) -> Iterator[Pair]:
        return islice(self.read([]), *span)

    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> PairsEntry:
        stream.contents.has_files = True
        batches = write_pairs(islice(self.read(stream.contents.files), *span), stream)
        return PairsEntry(partitioner(sum(rows for rows, _ in batches)), batches)


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK_BYTES), b"")


def summed(chunks: Iterator[bytes], summaries: list[FileSummary]) -> Iterator[bytes]:
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        yield chunk
    summaries.append(FileSummary(size, digest.hexdigest()))


class _Chunks(FileChunks):
    def __init__(self, files: dict[int, Path]) -> None:
        self._files = files

    def count(self) -> int:
        return sum(-(-path.stat().st_size // _CHUNK_BYTES) for path in self._files.values())

    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> PairsEntry:
        stream.expect(sum(path.stat().st_size for path in self._files.values()))
        return super().write_to(stream, span, partitioner)

    def read(self, summaries: list[FileSummary]) -> Iterator[Pair]:
        for place, path in self._files.items():
            with path.open("rb") as file:
                for chunk in summed(chunks_of(file), summaries):
                    yield place, chunk


class _ReceivedChunks(FileChunks):
    def __init__(self, listing: tuple[str, ...], chunks: Table) -> None:
        self._listing, self._chunks = list(listing), chunks

    def count(self) -> int:
        return self._chunks.count()

    def rows(self, span: RowRange) -> Iterator[Pair]:
        return islice(self._chunks, *span)

    def read(self, summaries: list[FileSummary]) -> Iterator[Pair]:
        for place, rows in groupby(_checked(self._listing, self._chunks), itemgetter(0)):
            yield from ((place, chunk) for chunk in summed(map(itemgetter(1), rows), summaries))


def _regular(path: Path) -> Path:
    if not path.is_file():
        raise ConfigError(f"{path} is neither a regular file nor a folder")
    return path


def _can_be_encoded(name: str) -> bool:
    """Some surrogates stand for the bytes of a name that is not UTF-8. Those must not spell a slash or another name."""
    try:
        return name.encode(errors="surrogateescape").decode(errors="surrogateescape") == name
    except UnicodeError:
        return False


def _check_place(path: Path, is_folder: bool, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if stat.S_ISDIR(path.lstat().st_mode) != is_folder:
        problem = "A file or link is in the way of a folder" if is_folder else "A folder is in the way of a file"
        raise FileExistsError(errno.EEXIST, problem, str(path))
    if not (is_folder or overwrite):
        raise FileExistsError(errno.EEXIST, "File exists; to replace it, give overwrite=True", str(path))


def _write(folder: Path, listing: list[str], chunks: Table) -> None:
    for name in listing:
        if name.endswith("/"):
            (folder / name).mkdir()
        else:
            (folder / name).touch(exist_ok=False)  # On some disks, names that differ in case are the same.
    for place, rows in groupby(_checked(listing, chunks), itemgetter(0)):
        with (folder / listing[place]).open("ab") as file:
            file.writelines(map(itemgetter(1), rows))


def _checked(listing: list[str], chunks: Table) -> Iterator[tuple[int, bytes]]:
    for row in chunks:
        require(type(row) is tuple and type(row[0]) is int and type(row[1]) is bytes, "file")
        require(0 <= row[0] < len(listing) and not listing[row[0]].endswith("/"), "file")
        yield row
