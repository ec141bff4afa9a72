"""Takes up an interrupted run of release 0.2, which kept `Context.state` in a file beside a journal of no run.

`join` would remove that file with its folder, so it waits beside the folder until a checkpoint holds what it says.
After a crash at any step, the same steps go on.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from federation.config import Config
from federation.errors import CorruptDataError
from federation.integrations.flower.messages import Checkpoint, Record
from federation.protocol.rows import Received, ReceiveState, Row, SendState, Sent, run_in
from federation.staging.area import HeldArea, look_at, staging_folder
from federation.storage.disk import typed_errors
from federation.storage.store import StagedFile


class _OldState(msgspec.Struct):
    version: Literal[1]
    run_id: int
    """Zero at the server once its run has ended well."""
    state: list[Record]


def set_aside(config: Config, *, starts_over: bool) -> None:
    """The old run's values are void, since the server asks again. Those of another job are for `join` to judge."""
    folder, aside = staging_folder(config), StagedFile(str(_aside(config)), fsync=True)
    with closing(HeldArea(config)) as area, typed_errors(f"take up the Flower run in {folder}"):
        if (old := folder / "flower-state").exists():
            aside.at(str(old)).move_to(aside)
        if starts_over and _aside(config).exists():
            aside.remove()
            aside.sync_name()
        with suppress(CorruptDataError):  # `join` says what to do.
            rows = look_at(folder) or []
            if rows and not run_in(rows)[0] and not any(map(_is_left_by_another_job, rows)):
                area.destroy()


@contextmanager
def taking_over(config: Config) -> Iterator[Checkpoint | None]:
    """The file goes if the block ends well."""
    if not (path := _aside(config)).exists():
        yield None
        return
    try:
        with typed_errors(f"read {path}"):
            old = msgspec.msgpack.decode(path.read_bytes(), type=_OldState)
    except msgspec.DecodeError:
        raise CorruptDataError(f"{path} is damaged; delete it to go on without the app's state") from None
    yield Checkpoint(old.run_id, old.state)
    with typed_errors(f"remove {path}"):
        (aside := StagedFile(str(path), fsync=True)).remove()
        aside.sync_name()


def _aside(config: Config) -> Path:
    return config.state_dir / f"{staging_folder(config).name}.flower-state"


def _is_left_by_another_job(row: Row) -> bool:
    if not isinstance(row, Sent | Received) or row.label[1].startswith("flower."):
        return False
    return row.state is SendState.COMPLETE or row.state is ReceiveState.READY
