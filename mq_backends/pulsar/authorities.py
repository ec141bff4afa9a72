"""The authorities that the system trusts, as the one file that pulsar-client takes."""

import os
import re
import ssl
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")  # OpenSSL looks at no other file of a folder.


def system_authorities() -> str | None:
    """OpenSSL trusts both a file and some folders. Mostly the file has all that they have."""
    paths = ssl.get_default_verify_paths()
    bundle, others = _read(Path(paths.cafile)) if paths.cafile else b"", []
    for folder in filter(None, os.environ.get(paths.openssl_capath_env, paths.openssl_capath).split(os.pathsep)):
        with suppress(OSError):
            files = sorted(file for file in Path(folder).iterdir() if _HASHED_NAME.fullmatch(file.name))
            others += [content for file in files if (content := _read(file)) not in bundle and _is_valid(file)]
    return f"/dev/fd/{_file_of((bundle, *others)).fileno()}" if others else paths.cafile


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes().strip()
    except OSError:
        return b""


def _is_valid(file: Path) -> bool:
    """One damaged certificate would make the client refuse them all."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except OSError:
        return False
    return True


@cache
def _file_of(parts: tuple[bytes, ...]) -> IO[bytes]:
    """It stays open, since the client reads it for each connection. It has no name, so a kill leaves nothing."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(b"\n".join([*parts, b""]))
    file.flush()
    return file
