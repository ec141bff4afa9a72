"""What torch calls to learn a process's rank, and to make a group."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist

from federation.config import Config, load_config
from federation.errors import ConfigError
from federation.integrations.torch.group import BACKEND, Group
from federation.integrations.torch.world import World


class _NoStore(dist.Store):  # type: ignore[misc]
    """torch insists on a store, and the backend needs none. A local one would make its users hang."""

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError(
            'init_method="fedbus://" gives no key-value store, which other backends and TORCH_DIST_INIT_BARRIER need'
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


_no_store = cache(_NoStore)
"""torch does not keep the Python object alive."""


def find_rank(url: str, **_: Any) -> Iterator[tuple[Any, int, int]]:
    """torch puts the `rank` and `world_size` that the script gave into the URL."""
    parts, config = urlsplit(url), _party_file()
    if parts.netloc or parts.path:
        raise ConfigError('init_method must be just "fedbus://"; FEDBUS_CONFIG names the party file')
    given, rank, size = dict(parse_qsl(parts.query)), config.everyone.index(config.party), len(config.everyone)
    _check_place(config, int(given.get("rank", rank)), int(given.get("world_size", size)))
    yield _no_store(), rank, size


def new_group(options: Any, _: object) -> Group:
    seconds = options.timeout.total_seconds()
    if ranks := list(options.global_ranks_in_group):
        if not isinstance(default := dist.group.WORLD, Group):
            raise NotImplementedError(f"new_group can use {BACKEND!r} only if init_process_group has")
        return Group(default.world, ranks, seconds)
    _check_place(config := _party_file(), options.group_rank, options.group_size)
    _announce(options.group_rank, options.group_size)
    timeouts = replace(config.timeouts, join=min(config.timeouts.join, seconds))
    return Group(World(replace(config, timeouts=timeouts)), None, seconds)


def _announce(rank: int, size: int) -> None:
    """As `torchrun` would. Without these, libraries such as accelerate ignore the group, and each site trains alone."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    for name, value in {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        os.environ.setdefault(name, value)


def _party_file() -> Config:
    if not (path := os.environ.get("FEDBUS_CONFIG")):
        raise ConfigError("set FEDBUS_CONFIG to this rank's party file, or start the script with `fedbus run`")
    return load_config(path)


def _check_place(config: Config, rank: int, size: int) -> None:
    if (rank, size) != (place := (config.everyone.index(config.party), len(config.everyone))):
        raise ConfigError(
            f"the script takes itself for rank {rank} of {size}, but the party file makes {config.party} rank "
            f'{place[0]} of {place[1]}; give init_method="fedbus://", and neither rank nor world_size'
        )
