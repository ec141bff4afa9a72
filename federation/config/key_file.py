"""The file that holds a party's private key.

Version 1 is one key. Version 2, which a rotation writes, is a heading and then one key on each line, oldest first.
"""

import re
from pathlib import Path

from federation.config.editing import create, rewrite
from federation.config.schema import Config
from federation.errors import ConfigError
from federation.wire.keyring import MOST_KEYS, Keyring, Successions
from federation.wire.keys import PrivateKey

_MAX_FILE_BYTES = 1 << 20
_VERSION_2 = "fedbus-private-2."
"""To the first release, this looks like a key of a newer version, so it says to upgrade."""
_HEADING = f"{_VERSION_2} Each line below is one key, and the newest is last.\n"
_WRAPPED_HEADING = re.compile(r"\s*".join(map(re.escape, "".join(_HEADING.split()))) + r"\s*")


def create_key_file(path: Path) -> PrivateKey:
    key = PrivateKey.generate()
    try:
        create(path, f"{key.reveal()}\n", is_secret=True)
    except OSError as error:
        raise ConfigError(f"cannot create {path}: {error.strerror}") from None
    return key


def rotate_key_file(path: Path) -> PrivateKey:
    earlier = _read(path)
    if len(_parse(earlier, path)) >= MOST_KEYS:
        raise ConfigError(f"{path} has {MOST_KEYS} keys; delete the lines of those that no party file lists")
    key = PrivateKey.generate()
    rewrite(path, f"{_HEADING}{earlier.rstrip()}\n{key.reveal()}\n".encode(errors="surrogateescape"))
    return key


def read_key_file(path: Path) -> PrivateKey:
    """The newest."""
    return read_all_keys(path)[-1]


def read_all_keys(path: Path) -> list[PrivateKey]:
    return _parse(_read(path), path)


def load_keys(config: Config, learnt: Successions | None = None) -> Keyring | None:
    """Only connecting needs the private key, so the party file can be read without it."""
    if config.private_key is None:
        return None
    own = read_all_keys(config.private_key)
    if config.public_keys[config.party] not in [key.public for key in own]:
        raise ConfigError(f"private_key: {config.private_key} does not match the public_key of {config.party}")
    return Keyring(config.party, own, config.public_keys, learnt)


def _parse(text: str, path: Path) -> list[PrivateKey]:
    lines = [line for line in text.splitlines() if not line.lstrip().startswith(("#", _VERSION_2))]
    # A key that an editor has wrapped goes on in the next line.
    texts = re.split(r"(?<=.)(?=fedbus-private-)", "".join("".join(lines).split()))
    try:
        if len(texts) > MOST_KEYS:
            raise ConfigError(f"a key file holds at most {MOST_KEYS} keys")
        return list(map(PrivateKey.parse, texts))
    except ConfigError as error:
        raise ConfigError(f"private_key: {path}: {error}") from None


def _read(path: Path) -> str:
    """Without the heading."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"private_key: cannot read {path}: {error.strerror}") from None
    if len(text) > _MAX_FILE_BYTES:
        raise ConfigError(f"private_key: {path} is larger than 1 MiB, so it is not a key file")
    return _WRAPPED_HEADING.sub("", text)
