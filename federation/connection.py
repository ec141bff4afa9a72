"""`connect`."""

import os
from typing import Any

from federation.base import Federation
from federation.config import Config, ConfigSource, load_config
from federation.errors import ConfigError

__all__ = ["Federation", "connect"]


def connect(config: ConfigSource | None = None, *, engine: Any = None, **overrides: Any) -> Federation:
    """Join a session. `config` is a party file's path or a mapping; `overrides` are its top-level keys.

    By default it is the file that the environment variable FEDBUS_CONFIG names. With a Spark session as `engine`,
    its executors receive large values.
    """
    return Federation(config_from(config, overrides), engine)


def config_from(config: ConfigSource | None, overrides: dict[str, Any]) -> Config:
    if config is None and not (config := os.environ.get("FEDBUS_CONFIG")):
        raise ConfigError("give connect() a party file, set FEDBUS_CONFIG to one, or start it with `fedbus run`")
    return load_config(config, **overrides)
