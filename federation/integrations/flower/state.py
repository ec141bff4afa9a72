"""`Context.state`, kept beside the party's staged values so that it outlasts a restart and goes with them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import msgspec

from federation.config import Config
from federation.errors import CorruptDataError
from federation.integrations.flower.messages import Record
from federation.staging.area import staging_folder
from federation.staging.disk import typed_errors


class Saved(msgspec.Struct):
    version: Literal[1] = 1
    run_id: int = 0
    """Zero before the first run, and at the server once a run has ended well."""
    state: list[Record] = []
    next_serial: int = 0
    """The server's: no request has this tag or a later one."""
    answered: list[str] = []
    """A client's: the tags of its latest replies, whose requests `resume` would give it again."""


class StateFile:
    def __init__(self, config: Config) -> None:
        self._path, self._fsync = staging_folder(config) / "flower-state", config.staging.fsync is not False

    def read(self) -> Saved:
        with typed_errors(f"read {self._path}"):
            try:
                return msgspec.msgpack.decode(self._path.read_bytes(), type=Saved)
            except FileNotFoundError:
                return Saved()
            except msgspec.DecodeError:
                raise CorruptDataError(f"{self._path} is damaged, or from a newer fedbus") from None

    def write(self, saved: Saved) -> None:
        with self.writing(saved):
            pass

    @contextmanager
    def writing(self, saved: Saved) -> Iterator[None]:
        """It is written before the block, and takes effect if the block ends well."""
        draft = self._path.with_suffix(".new")
        try:
            with typed_errors(f"write {draft}"), draft.open("wb") as file:
                file.write(msgspec.msgpack.encode(saved))
                if self._fsync:
                    file.flush()
                    os.fsync(file.fileno())
            yield
            with typed_errors(f"write {self._path}"):
                draft.replace(self._path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise
