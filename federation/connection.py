"""`connect`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from federation.base import Federation
from federation.config import ConfigSource, load_config
from federation.errors import ConfigError
from federation.runtime.system import System

__all__ = ["Federation", "connect"]


def connect(config: ConfigSource | None = None, *, engine: Any = None, **overrides: Any) -> Federation:
    """Join a session. `config` is a party file's path or a mapping; `overrides` are its top-level keys.

    By default it is the file that the environment variable FEDBUS_CONFIG names. With a Spark session as `engine`,
    its executors receive large values.
    """
    return open_federation(config, overrides, engine, System())


def open_federation(config: ConfigSource | None, overrides: dict[str, Any], engine: Any, system: System) -> Federation:
    if config is None and not (config := os.environ.get("FEDBUS_CONFIG")):
        raise ConfigError("give connect() a party file, set FEDBUS_CONFIG to one, or start it with `fedbus run`")
    # The job may have changed its folder by the time that it reloads.
    read = partial(load_config, config if isinstance(config, Mapping) else os.path.abspath(config), **overrides)
    return Federation(load_config(config, **overrides), engine, system, read)
