"""Faults to plant in the product, each of which the simulation must find. `--plant NAME` puts one in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any
from unittest.mock import ANY, patch

from msgspec.structs import replace

from federation.protocol.peers.presence import Peer
from federation.protocol.peers.runs import Runs
from federation.protocol.receive import space
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.receive.losses import Losses
from federation.protocol.rows import Acquaintance, ReceiveState, SendState
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.sending import Sending
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Window
from federation.protocol.waits.fetching import Fetch
from federation.runs import entering
from federation.runtime.dialogue import Dialogue
from federation.runtime.endpoint import Endpoint
from federation.runtime.reader import Reader
from federation.staging import area, values
from federation.staging.checkpoints import Checkpoints
from federation.staging.marks import ALL_SYNCED
from federation.staging.syncing import Syncs
from federation.sums.fixed_point import Scale
from federation.wire.envelope import Envelopes
from federation.wire.frames import Small

Plant = Callable[[], AbstractContextManager[Any]]


def _giving(owner: object, name: str, result: object = None) -> Plant:
    """The function does nothing but give that result."""
    return partial(patch.object, owner, name, lambda *_, **__: result)


def _around(owner: object, name: str, wrapper: Callable[..., object]) -> Plant:
    """The wrapper gets the real function first."""
    real = getattr(owner, name)
    return partial(patch.object, owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))


def _park_in_silence(park: Any, outbox: Any, peer: Peer, *reasons: str) -> None:
    park(outbox, peer, *reasons)
    for row, _ in outbox.parked.pop(peer.name, ()):
        outbox._ledger.drop(row)


def _unpark_only_at_a_start(unpark: Any, outbox: Outbox, peer: Peer, **options: bool) -> None:
    if options or all(row.state is SendState.CANCELLED for row, _ in outbox.parked.get(peer.name, ())):
        unpark(outbox, peer, **options)


def _supersede_early(blockers: Any, sending: Any, send: Any, size: int) -> object:
    for peer in send.peers if send.supersedes else ():
        if not sending._windows[peer].has_room(size):
            sending._outbox.supersede(peer, send.name, send.tag, send.serial)
    return blockers(sending, send, size)


def _raise_at_once(lack_of_room_for: Any, *arguments: object) -> None:
    if error := lack_of_room_for(*arguments):
        raise error


def _expire_late_values(trim: Any, staging: Any) -> None:
    trim(staging)
    if staging._staging.keep_for is not None:
        staging._release_all(list(staging._expendable[ReceiveState.LATE]))


def _keep_fetched_values() -> ExitStack:
    both = ExitStack()
    both.enter_context(_giving(space.Space, "make_way")())
    both.enter_context(patch.object(space, "_AMPLE_BYTES", -(1 << 62)))
    return both


def _log_each_reload(reload: Any, endpoint: Endpoint, config: Any) -> None:
    reload(endpoint, config)
    endpoint.driver.change_members(config, endpoint.driver.keyring)


def _read_all_as_ours(start: Any, reader: Reader, driver: Any, envelopes: Any, *rest: object) -> None:
    def unwrap(*arguments: object, real: Any = envelopes.unwrap) -> object:
        message = real(*arguments)
        has_values = any(isinstance(frame, Small) for frame, _ in message.frames)
        return replace(message, run=driver.run) if has_values else message

    envelopes.unwrap = unwrap
    start(reader, driver, envelopes, *rest)


def _take_from_any_run() -> ExitStack:
    """A value's signature names its run too."""
    both = ExitStack()
    both.enter_context(_around(Reader, "__init__", _read_all_as_ours)())
    both.enter_context(_giving(Reader, "_check_signature")())
    return both


def _trim_unsaved_values(start: Any, *arguments: object, keeps_unsaved: bool) -> None:
    start(*arguments, keeps_unsaved=False)


def _remove_before_writing(write: Any, checkpoints: Checkpoints, *arguments: object, syncs: bool) -> object:
    checkpoints.keep_only(None)
    return write(checkpoints, *arguments, syncs=syncs)


def _forget_finished_runs() -> ExitStack:
    both = ExitStack()
    both.enter_context(_giving(entering, "last_finished_run", "")())
    both.enter_context(_giving(Runs, "_admits", True)())
    return both


PLANTS: dict[str, Plant] = {
    "trusts its disk": _giving(values, "checksum_of", ANY),
    "acknowledges unsynced values": _giving(Syncs, "sync"),
    "trusts rows after a power cut": _giving(area, "corrections", {}),
    "takes a torn journal for damage": _giving(area, "read_marks", ALL_SYNCED),
    "never asks what it has lost": _giving(Losses, "inquire"),
    "keeps no newest value": _giving(StandingValues, "begin"),
    "tells a returning member nothing": _around(Outbox, "park", _park_in_silence),
    "sends a returning member nothing": _around(Outbox, "unpark", _unpark_only_at_a_start),
    "supersedes before egress": _around(Sending, "blockers", _supersede_early),
    "forgets a goodbye": _around(Peer, "restore", lambda real, peer, _, **job: real(peer, Acquaintance.MET, **job)),
    "fails a gather that has enough": _around(Fetch, "_lack_of_room_for", _raise_at_once),
    "floods the broker": _giving(Window, "_withdraw"),
    "keeps fetched values on a full disk": _keep_fetched_values,
    "keeps a killed sender's room": _giving(Arrivals, "_make_way", False),
    "keeps what its sender has lost": _giving(Losses, "tick"),
    "expires a straggler's value": _around(space.Space, "trim", _expire_late_values),
    "leaves files after a failure": _giving(values.Values, "remove_again"),
    "hides its new key": _giving(Envelopes, "preamble", []),
    "logs each reload": _around(Endpoint, "reload", _log_each_reload),
}
PLANTS_IN_RUNS: dict[str, Plant] = {
    "takes values of other runs": _take_from_any_run,
    "syncs no checkpoint": _around(Checkpoints, "write", lambda real, *arguments, syncs: real(*arguments, syncs=False)),
    "removes the last checkpoint first": _around(Checkpoints, "write", _remove_before_writing),
    "trims values before a save": _around(space.Space, "__init__", _trim_unsaved_values),
    "releases nothing at a save": _giving(space.Space, "on_saved"),
    "forgets which run it has finished": _forget_finished_runs,
    "leaves a finished run's files": _giving(area.StagingArea, "destroy"),
}
PLANTS_IN_SUMS: dict[str, Plant] = {
    "stores no masked total": _giving(Dialogue, "keep", False),
    "sums in steps that are too coarse": _giving(Scale, "suits", True),
}
