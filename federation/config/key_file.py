"""The file that holds a party's private key. After a rotation it has several, one on each line and oldest first."""

import os
import re
from pathlib import Path

from federation.config.editing import rewrite
from federation.config.schema import Config
from federation.errors import ConfigError
from federation.wire.keyring import MOST_KEYS, Keyring, Successions
from federation.wire.keys import PrivateKey


def create_key_file(path: Path) -> PrivateKey:
    key = PrivateKey.generate()
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(key.reveal(), file=file)
    except OSError as error:
        raise ConfigError(f"cannot create {path}: {error.strerror}") from None
    return key


def rotate_key_file(path: Path) -> PrivateKey:
    if len(keys := read_all_keys(path)) >= MOST_KEYS:
        raise ConfigError(f"{path} has {MOST_KEYS} keys; delete the lines of those that no party file lists")
    keys.append(PrivateKey.generate())
    rewrite(path, path.read_bytes().rstrip() + f"\n{keys[-1].reveal()}\n".encode())
    return keys[-1]


def read_key_file(path: Path) -> PrivateKey:
    """The newest."""
    return read_all_keys(path)[-1]


def read_all_keys(path: Path) -> list[PrivateKey]:
    try:
        text = path.read_text("utf-8-sig", errors="replace")
        text = re.sub(r"(?m)^\s*#.*", "", text).strip()
        return list(map(PrivateKey.parse, re.split(r"\s+(?=fedbus-private-)", text)))
    except OSError as error:
        raise ConfigError(f"private_key: cannot read {path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"private_key: {path}: {error}") from None


def load_keys(config: Config, learnt: Successions | None = None) -> Keyring | None:
    """Only connecting needs the private key, so the party file can be read without it."""
    if config.private_key is None:
        return None
    own = read_all_keys(config.private_key)
    if config.public_keys[config.party] not in [key.public for key in own]:
        raise ConfigError(f"private_key: {config.private_key} does not match the public_key of {config.party}")
    return Keyring(config.party, own, config.public_keys, learnt)
